"""The disk tier: a file for each page, in a folder that one worker of one user has to itself.

A file is a header and the page's bytes. The header is `MAGIC`, the file's name as 32 bytes, and the page's CRC-32 in
little-endian order. The name is a hash of the page's key and of all that gives its bytes their meaning.
"""

import fcntl
import logging
import os
import re
import stat
import struct
import zlib
from collections import OrderedDict
from contextlib import suppress
from hashlib import sha256
from itertools import count
from pathlib import Path

from ekiden.core.errors import StartupError

logger = logging.getLogger(__name__)

MAGIC = b"ekidnkv1"  # ends in the format's version
_HEADER = struct.Struct("<8s32sI")
_NAME = re.compile("[0-9a-f]{64}")
_PARTIAL = "partial"


class Disk:
    """`read` and `write` are for other threads, with one writer at a time. The index is the loop's."""

    def __init__(self, path: str, size_bytes: int, page_bytes: int, meaning: bytes) -> None:
        self._limit, self._file_bytes, self._meaning = size_bytes, _HEADER.size + page_bytes, meaning
        if size_bytes < self._file_bytes:
            raise StartupError(f"disk_cache_size gives this worker {size_bytes:,} bytes; a page takes {page_bytes:,}")
        try:
            self._folder = _claim_folder(Path(path).expanduser())
            found = [(entry.name, entry.stat()) for entry in os.scandir(self._folder) if _NAME.fullmatch(entry.name)]
        except OSError as error:
            raise StartupError(f"disk_cache_path {path!r} cannot be used: {error}") from None
        # By name, least recently used first. Other models' files age out like any others.
        self._sizes = OrderedDict((name, info.st_size) for name, info in sorted(found, key=lambda x: x[1].st_mtime_ns))
        self._used, self._warned = sum(self._sizes.values()), False
        self._remove([*self._make_room(0), _PARTIAL])

    def __contains__(self, key: bytes) -> bool:
        return self._name(key) in self._sizes

    def touch(self, key: bytes) -> bool:
        if found := (name := self._name(key)) in self._sizes:
            self._sizes.move_to_end(name)
        return found

    def reserve(self, key: bytes) -> list[str]:
        """Enter a page that is about to be written. Returns the files that make way for it."""
        evicted = self._make_room(self._file_bytes)
        self._sizes[self._name(key)] = self._file_bytes
        self._used += self._file_bytes
        return evicted

    def forget(self, key: bytes) -> None:
        self._used -= self._sizes.pop(self._name(key), 0)

    def write(self, key: bytes, page: memoryview, evicted: list[str]) -> bool:
        # No fsync: after a power cut the checksum tells.
        self._remove(evicted)
        try:
            with open(_PARTIAL, "wb", opener=self._open) as file:
                file.writelines([self._header(key, page), page])
            os.replace(_PARTIAL, self._name(key), src_dir_fd=self._folder, dst_dir_fd=self._folder)
        except OSError as error:
            if not self._warned:
                logger.warning("pages that cannot be written to the disk tier are left out of it: %s", error)
            self._warned = True
            self._remove([_PARTIAL])
            return False
        return True

    def read(self, key: bytes, page: memoryview) -> bool:
        """A file that is not exactly what was written is removed."""
        name = self._name(key)
        with suppress(OSError), open(name, "rb", opener=self._open) as file:
            header = file.read(_HEADER.size)
            if file.readinto(page) == len(page) and not file.read(1) and header == self._header(key, page):
                with suppress(OSError):
                    os.utime(file.fileno())  # the order of use outlasts a restart
                return True
        self._remove([name])
        return False

    def close(self) -> None:
        os.close(self._folder)

    def _open(self, name: str, flags: int) -> int:
        return os.open(name, flags, 0o600, dir_fd=self._folder)

    def _name(self, key: bytes) -> str:
        return sha256(self._meaning + key).hexdigest()

    def _header(self, key: bytes, page: memoryview) -> bytes:
        return _HEADER.pack(MAGIC, bytes.fromhex(self._name(key)), zlib.crc32(page))

    def _make_room(self, size_bytes: int) -> list[str]:
        evicted = []
        while self._used + size_bytes > self._limit:
            name, size = self._sizes.popitem(last=False)
            self._used -= size
            evicted.append(name)
        return evicted

    def _remove(self, names: list[str]) -> None:
        for name in names:
            with suppress(OSError):
                os.unlink(name, dir_fd=self._folder)


def _claim_folder(path: Path) -> int:
    """The first numbered folder that no running worker has. Its descriptor locks it, and outlasts a change of path."""
    ours = path / f"ekiden-{os.getuid()}"
    ours.mkdir(mode=0o700, parents=True, exist_ok=True)
    info = ours.lstat()
    if not stat.S_ISDIR(info.st_mode) or info.st_uid != os.getuid() or info.st_mode & 0o077:
        raise PermissionError(f"{ours} must be a folder of this user that no one else can open")
    numbers = count()
    while True:
        folder = ours / str(next(numbers))
        folder.mkdir(mode=0o700, exist_ok=True)
        lock = os.open(folder, os.O_RDONLY)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return lock
        except BlockingIOError:
            os.close(lock)
