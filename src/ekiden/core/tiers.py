"""Which pages go to host memory or disk, and which come back.

Idle pages are saved as they near eviction, so a tier adds to the pool rather than mirroring it. As in a handoff, a
copy pins nothing and is checked afterwards: it counts only if its page kept its block throughout.
"""

from collections.abc import Iterable
from itertools import count
from typing import NamedTuple, Protocol

from ekiden.core.handoff.messages import Id
from ekiden.core.kv_cache import Cell
from ekiden.core.messages import Stats
from ekiden.core.pages import Block, chain_digest
from ekiden.core.scheduler import Scheduler
from ekiden.core.sequence import Sequence, State

# How long a request waits for its pages before it computes them.
LOAD_TIMEOUT_SEC = 10.0

Entry = tuple[bytes, int]  # a key, and a page of the pool


class Store(Protocol):
    """Pages by key, outside the pool. No call blocks, and every copy is reported exactly once."""

    # How many of the pool's next pages to be evicted are worth having already.
    horizon: int

    def __contains__(self, key: bytes) -> bool: ...

    def touch(self, key: bytes) -> bool:
        """Count the key as just used, and say whether it is stored."""

    def room(self) -> int:
        """How many saves can start now."""

    def save(self, entries: list[Entry]) -> None: ...

    def saved(self) -> Iterable[Entry]:
        """The saves that have stopped reading their page. Each is answered by `settle`."""

    def settle(self, key: bytes, keep: bool) -> None: ...

    def load(self, ticket: Id, entries: list[Entry]) -> None: ...

    def abort(self, ticket: Id) -> None:
        """End a load promptly, even if a disk hangs."""

    def loaded(self) -> Iterable[tuple[Id, bool]]:
        """The loads that can write no more, and whether each got all of its pages."""


class Load(NamedTuple):
    sequence: Sequence
    end: int  # in blocks
    deadline_sec: float
    in_pool: dict[Cell, Block]  # what the store lacks and the pool had; it is looked for again at the end


class Tiers:
    def __init__(self, store: Store, scheduler: Scheduler, stats: Stats) -> None:
        self.loads: dict[Id, Load] = {}
        self._store, self._scheduler, self._stats = store, scheduler, stats
        self._cache, self._pool = scheduler.cache, scheduler.cache.pool
        self._saving: set[bytes] = set()
        self._wanted = 0  # pages that an admission is waiting to evict
        self._counter = count()

    @property
    def busy(self) -> bool:
        return bool(self.loads or self._saving or self._behind())

    def may_evict(self, sequence: Sequence, pages: int) -> bool:
        """Whether that many can be taken with no loss. An admission waits for copies, but never for a disk."""
        if pages <= self._pool.spare or not (self._saving or self._store.room()):
            return True
        self._wanted = pages
        # Or the saves that make room for the sequence would push its own prefix out of the store.
        self._cache.longest_prefix(sequence, 0, lambda block: self._store.touch(_key(block)) or self._in_pool(block))
        return False

    def on_admitted(self, sequence: Sequence, now_sec: float) -> None:
        # A window's pages are evicted before the others of their blocks, so a prefix may lie partly in each place.
        cache, store = self._cache, self._store
        end = cache.longest_prefix(
            sequence, sequence.sealed, lambda block: _key(block) in store or self._in_pool(block)
        )
        if end == sequence.sealed or not (targets := cache.fill_targets(sequence, end)):
            return
        entries, in_pool = [], {}
        for cell, page in targets.items():
            if (key := _key(block := cache.block(sequence, *cell))) in store:
                entries.append((key, page))
            elif self._in_pool(block):
                self._pool.touch(block)
                in_pool[cell] = block
            else:  # evicted just now, for a target
                return
        sequence.filled_by = ticket = "", next(self._counter)
        self.loads[ticket] = Load(sequence, end, now_sec + LOAD_TIMEOUT_SEC, in_pool)
        store.load(ticket, entries)

    def on_stopping(self, sequence: Sequence) -> None:
        if sequence.filled_by and sequence.filled_by in self.loads:
            self._store.abort(sequence.filled_by)

    def finish_copies(self, now_sec: float) -> list[Sequence]:
        """Returns the running sequences whose load has ended, well or not."""
        for key, page in self._store.saved():
            if unchanged := self._pool.saving.get(page) == key:
                del self._pool.saving[page]
            self._store.settle(key, keep=unchanged)
            self._saving.remove(key)
        ended = [self._end_load(ticket, whole) for ticket, whole in self._store.loaded()]
        for ticket, load in self.loads.items():
            if load.deadline_sec < now_sec:
                self._store.abort(ticket)
        return [sequence for sequence in ended if sequence.state is State.RUNNING]

    def start_saves(self) -> None:
        pool, room, entries = self._pool, self._store.room(), list[Entry]()
        while self._behind() and len(entries) < room:
            page, block = pool.next_unsaved()
            key = _key(block)
            if self._cache.is_whole(block) and key not in self._saving and not self._store.touch(key):
                self._saving.add(key)
                pool.saving[page] = key
                entries.append((key, page))
        self._wanted = 0
        if entries:
            self._store.save(entries)

    def _in_pool(self, block: Block) -> bool:
        return block in self._pool.published

    def _behind(self) -> bool:
        pool = self._pool
        return bool(pool.unsaved) and pool.available - len(pool.unsaved) < max(self._store.horizon, self._wanted)

    def _end_load(self, ticket: Id, whole: bool) -> Sequence:
        sequence, end, _, in_pool = self.loads.pop(ticket)
        sequence.filled_by = None
        if whole and sequence.state is State.RUNNING and all(map(self._in_pool, in_pool.values())):
            start = sequence.computed
            self._cache.filled(sequence, end, in_pool)
            self._stats.reloaded_tokens += sequence.computed - start
            self._scheduler.count_reuse(sequence, start)
        self._scheduler.settle(sequence)
        return sequence


def _key(block: Block) -> bytes:
    return chain_digest(block.parent, block.tokens + block.group.to_bytes(2))
