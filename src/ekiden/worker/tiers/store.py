"""The two tiers as one store. Threads only copy; all bookkeeping is the loop's.

Every page passes through a slot of host memory. With no host tier, there are just enough slots to feed the disk.
"""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from queue import SimpleQueue
from threading import Lock
from typing import Any

from torch import Tensor

from ekiden.core.errors import StartupError
from ekiden.core.handoff.messages import Id
from ekiden.core.tiers import Entry
from ekiden.worker.bell import Bell
from ekiden.worker.tiers.disk import Disk
from ekiden.worker.tiers.host import HostPages, Slots

STAGING_BYTES, LEAST_STAGING_SLOTS = 128 << 20, 4
MOST_SAVES = 64
# Checksums are slower than a good disk, so several threads read.
READERS = 4


@dataclass
class Load:
    pinned: list[int]
    parts: list[Future[list[bytes]]] = field(default_factory=list)  # each gives the keys that it found damaged
    aborted: bool = False
    writing: Lock = field(default_factory=Lock)  # held while its pages are written


class TierStore:
    def __init__(self, pool: Tensor, host_bytes: int, disk: Disk | None) -> None:
        pages, page_bytes = pool.shape
        staging = min(max(STAGING_BYTES // page_bytes, LEAST_STAGING_SLOTS), pages) if disk else 0
        slots = max(host_bytes // page_bytes, staging)
        if not slots:
            raise StartupError(f"host_cache_size gives this worker {host_bytes:,} bytes; a page takes {page_bytes:,}")
        # A disk takes all, so that a restart finds it. Of host memory, at most half repeats what the pool still has.
        self.horizon = pages if disk else min(max(slots // 2, 1), pages)
        self._disk, self._most_writes = disk, max(slots // 2, staging)
        self._slots, self._host = Slots(slots), HostPages(slots + (READERS if disk else 0), pool)
        self._reader_slots: SimpleQueue[int] = SimpleQueue()
        for slot in range(slots, slots + READERS):
            self._reader_slots.put(slot)
        self.bell = Bell()  # rung when a copy has ended
        self._copier, self._writer, self._readers = (
            ThreadPoolExecutor(threads, "ekiden-tier") for threads in (2, 1, READERS)
        )
        self._saves: deque[tuple[Future[None], list[Entry]]] = deque()
        self._unsettled: dict[bytes, int] = {}
        self._writes: deque[tuple[Future[bool], bytes, int]] = deque()
        self._loads: dict[Id, Load] = {}
        # The reads of aborted loads. While one hangs, the disk is not asked.
        self._abandoned: list[Future[list[bytes]]] = []

    @property
    def has_disk(self) -> bool:
        return self._disk is not None

    @property
    def writing(self) -> bool:
        return bool(self._writes)

    def __contains__(self, key: bytes) -> bool:
        return key in self._slots.by_key or (self._disk is not None and not self._abandoned and key in self._disk)

    def touch(self, key: bytes) -> bool:
        if in_memory := key in self._slots.by_key:
            self._slots.by_key.move_to_end(key)
        return (self._disk is not None and self._disk.touch(key)) or in_memory

    def room(self) -> int:
        return min(self._slots.unpinned, MOST_SAVES - len(self._unsettled))

    def save(self, entries: list[Entry]) -> None:
        self._unsettled |= {key: self._slots.take() for key, _ in entries}
        pairs = [(self._unsettled[key], page) for key, page in entries]
        self._saves.append((self._start(self._copier, self._host.copy_out, pairs), entries))

    def saved(self) -> Iterator[Entry]:
        while self._disk and self._writes and self._writes[0][0].done():
            write, key, slot = self._writes.popleft()
            self._slots.unpin(slot)
            if not write.result():
                self._disk.forget(key)
        while self._saves and self._saves[0][0].done():
            save, entries = self._saves.popleft()
            save.result()
            yield from entries

    def settle(self, key: bytes, keep: bool) -> None:
        slot = self._unsettled.pop(key)
        if not keep:
            self._slots.give_back(slot)
            return
        self._slots.by_key[key] = slot
        if self._disk and len(self._writes) < self._most_writes:
            write = self._start(self._writer, self._disk.write, key, self._host.view(slot), self._disk.reserve(key))
            self._writes.append((write, key, slot))
        else:
            self._slots.unpin(slot)

    def load(self, ticket: Id, entries: list[Entry]) -> None:
        known = self._slots.by_key
        in_memory = [(self._slots.pin(known[key]), page) for key, page in entries if key in known]
        on_disk = [(key, page) for key, page in entries if key not in known]
        load = self._loads[ticket] = Load([slot for slot, _ in in_memory])
        load.parts.append(self._start(self._copier, self._fill, load, in_memory))
        for first in range(min(READERS, len(on_disk))):
            load.parts.append(self._start(self._readers, self._read, load, on_disk[first::READERS]))
        for key, _ in reversed(entries):
            self.touch(key)

    def abort(self, ticket: Id) -> None:
        if not self._loads[ticket].aborted:
            self._loads[ticket].aborted = True
            self.bell.ring()

    def loaded(self) -> Iterator[tuple[Id, bool]]:
        self._abandoned = [part for part in self._abandoned if not part.done()]
        for ticket, load in list(self._loads.items()):
            running = [part for part in load.parts if not part.done()]
            if running and (not load.aborted or load.writing.locked()):
                continue
            damaged = [key for part in load.parts if part not in running for key in part.result()]
            self._abandoned += [part for part in load.parts[1:] if part in running]
            while self._disk and damaged:
                self._disk.forget(damaged.pop())
                load.aborted = True
            for slot in self._loads.pop(ticket).pinned:
                self._slots.unpin(slot)
            yield ticket, not load.aborted

    def close(self) -> None:
        for threads in (self._copier, self._writer, self._readers):
            threads.shutdown()
        self.bell.close()
        self._host.close()
        if self._disk:
            self._disk.close()

    def _start[T](self, threads: ThreadPoolExecutor, work: Callable[..., T], *args: Any) -> Future[T]:
        future = threads.submit(work, *args)
        future.add_done_callback(lambda _: self.bell.ring())
        return future

    def _fill(self, load: Load, pairs: list[tuple[int, int]]) -> list[bytes]:
        with load.writing:
            if not load.aborted:
                self._host.copy_in(pairs)
        return []

    def _read(self, load: Load, entries: list[Entry]) -> list[bytes]:
        """Goes on past a damaged file, so that one miss finds them all."""
        assert self._disk
        slot, damaged = self._reader_slots.get(), []
        for key, page in entries:
            if load.aborted:
                break
            if self._disk.read(key, self._host.view(slot)):
                self._fill(load, [(slot, page)])
            else:
                damaged.append(key)
        self._reader_slots.put(slot)
        return damaged
