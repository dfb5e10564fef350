"""What this process has now: threads, processes, descriptors and shared memory."""

import os
import re
import threading
from collections.abc import Hashable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path

import psutil

_SHARED_FOLDER = "/dev/shm"
# Linux's names for the four ways to map memory that no file on a disk backs.
_SHARED_MAPPING = re.compile(rb"^(\w+)-\w+ ...s \S+ \S+ (\d+) +(/(?:memfd:|dev/shm/|dev/zero|SYSV).*)", re.MULTILINE)


class Kind(StrEnum):
    THREAD = "thread"
    NATIVE_THREAD = "native thread"
    PROCESS = "process"
    DESCRIPTOR = "descriptor"
    MAPPING = "shared mapping"
    SHARED_FILE = "shared memory"


@dataclass(frozen=True)
class Resource:
    kind: Kind
    handle: Hashable  # the `Thread`, or a thread's or process's id, a descriptor, an address or a name
    inode: int = 0  # tells apart two that had one handle in turn
    label: str = field(default="", compare=False)
    parent: "Resource | None" = field(default=None, compare=False)

    def __str__(self) -> str:
        if self.kind is Kind.PROCESS and isinstance(self.handle, int):
            with suppress(psutil.Error):
                command = " ".join(psutil.Process(self.handle).cmdline())
                return f"process {self.handle} ({command[:200] or 'ended, but not waited for'})"
        return f"{self.kind} {self.label or self.handle}"


class Census:
    def __init__(self) -> None:
        # A variable for the environment: it tells a descendant whose parent has gone from a stranger.
        self.mark = f"EKIDEN_TESTED_BY_{os.getpid()}"
        self._known: dict[int, Resource | None] = {}  # every process on the machine; None for a stranger

    def take(self) -> list[Resource]:
        return [*_threads(), *self._processes(), *_descriptors(), *_shared_memory()]

    def _processes(self) -> Iterator[Resource]:
        self._known = {pid: self._identify(pid) for pid in psutil.pids()}
        return filter(None, self._known.values())

    def _identify(self, pid: int) -> Resource | None:
        if pid in self._known:
            return self._known[pid]
        if pid > 1 and pid != os.getpid():
            with suppress(psutil.Error, OSError):
                process = psutil.Process(pid)
                parent = self._identify(process.ppid())
                if parent or process.ppid() == os.getpid() or self.mark in process.environ():
                    return Resource(Kind.PROCESS, pid, parent=parent)
        return None


def _threads() -> Iterator[Resource]:
    # A dummy stands for a native thread that once ran Python, and may outlive it.
    threads = [thread for thread in threading.enumerate() if not isinstance(thread, threading._DummyThread)]
    for thread in threads:
        yield Resource(Kind.THREAD, thread, label=repr(thread.name))
    for id in set(map(int, _list("/proc/self/task"))) - {thread.native_id for thread in threads}:
        with suppress(OSError):
            name = Path(f"/proc/self/task/{id}/comm").read_text(errors="replace").strip()
            yield Resource(Kind.NATIVE_THREAD, id, label=f"{id} ({name})")


def _descriptors() -> Iterator[Resource]:
    for descriptor in map(int, _list("/dev/fd")):
        if descriptor > 2:  # pytest swaps the standard streams
            with suppress(OSError):
                link = f"/dev/fd/{descriptor}"
                label = f"{descriptor} ({os.readlink(link)})" if os.path.islink(link) else ""
                yield Resource(Kind.DESCRIPTOR, descriptor, os.fstat(descriptor).st_ino, label)


def _shared_memory() -> Iterator[Resource]:
    with suppress(OSError):
        for address, inode, name in _SHARED_MAPPING.findall(Path("/proc/self/maps").read_bytes()):
            yield Resource(Kind.MAPPING, address, int(inode), os.fsdecode(name))
    for name in _list(_SHARED_FOLDER):
        yield Resource(Kind.SHARED_FILE, name, label=f"{_SHARED_FOLDER}/{name}")


def _list(folder: str) -> list[str]:
    """Empty on a system that lacks the folder."""
    return os.listdir(folder) if os.path.isdir(folder) else []
