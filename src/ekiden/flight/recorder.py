"""Writes a flight record. An event is a store to mapped memory, so the system keeps it even after SIGKILL."""

import fcntl
import logging
import mmap
import os
import time
from contextlib import ExitStack, suppress
from itertools import count
from pathlib import Path
from tempfile import mkstemp

import msgspec

from ekiden.flight import runs
from ekiden.flight.format import ENDING_BYTES, EVENT, HEADER_BYTES, MAGIC, PREFIX, SUFFIX, VERSION, Header, Kind

logger = logging.getLogger(__name__)


class Recorder:
    """Records into memory alone until `open` succeeds. Any thread may write."""

    def __init__(self, process: str, slots: int) -> None:
        self._header = Header(
            process=process, pid=os.getpid(), started_ns=time.monotonic_ns(), started_unix_ns=time.time_ns()
        )
        self._slots, self._numbers = slots, count(1)
        self._ring = mmap.mmap(-1, HEADER_BYTES + slots * EVENT.size)
        self._ended = False
        self.path: Path | None = None
        # Positioned at the record's ending, for writers that cannot run Python.
        self.ending_fd: int | None = None
        self.describe()

    def open(self) -> None:
        run = runs.this_run()
        try:
            run.parent.mkdir(0o700, parents=True, exist_ok=True)
            runs.prune(run.parent)  # first, as it may make room
            run.mkdir(0o700, exist_ok=True)
            self._move_to_file(run)
        except OSError as error:
            logger.warning(
                "this %s keeps no flight record (%s); %s names another folder",
                *(self._header.process, error, runs.ROOT_VARIABLE),
            )

    def describe(self, **fields: str | int) -> None:
        """Set fields of the header, which the ring never overwrites."""
        self._header = msgspec.structs.replace(self._header, **fields)
        header = PREFIX.pack(MAGIC, VERSION, self._slots) + msgspec.json.encode(self._header)
        self._ring[:HEADER_BYTES] = header.ljust(HEADER_BYTES, b"\0")

    def note(self, kind: Kind, name: str = "", a: int = 0, b: int = 0, c: int = 0, d: int = 0, step: int = 0) -> None:
        number = next(self._numbers)
        offset = HEADER_BYTES + number % self._slots * EVENT.size
        EVENT.pack_into(self._ring, offset, number, time.monotonic_ns(), kind, step, a, b, c, d, name.encode(), number)

    def end(self, how: str, stacks: str = "") -> None:
        """The first cause stands: a worker that fails is then also dismissed."""
        if self._ended:
            return
        self._ended = True
        self.note(Kind.ENDED)
        if self.ending_fd is not None:
            with suppress(OSError):
                os.write(self.ending_fd, f"{how}\n{stacks}".encode(errors="replace"))

    def close(self) -> None:
        self._ring.close()
        if self.ending_fd is not None:
            os.close(self.ending_fd)
            self.ending_fd = None

    def _move_to_file(self, run: Path) -> None:
        fd, path = mkstemp(SUFFIX, f"{self._header.process}-{self._header.pid}-", run)
        with ExitStack() as on_failure:
            on_failure.callback(os.close, fd)
            on_failure.callback(os.unlink, path)
            fcntl.flock(fd, fcntl.LOCK_EX)
            # Every byte is written, since a store to a hole in a file on a full disk is a SIGBUS.
            with open(fd, "wb", closefd=False) as file:
                file.write(self._ring[:] + bytes(ENDING_BYTES))
            os.lseek(fd, len(self._ring), os.SEEK_SET)
            self._ring = mmap.mmap(fd, len(self._ring))
            on_failure.pop_all()
        self.path, self.ending_fd = Path(path), fd
