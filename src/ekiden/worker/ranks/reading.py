"""Copying an offer's pages: each rank reads its own part of them, from the owner's ranks that have it."""

import logging
from collections import Counter
from collections.abc import Iterator
from functools import lru_cache
from typing import cast
from urllib.parse import urlsplit

import msgspec
from msgspec import Struct

from ekiden.core.errors import StartupError
from ekiden.core.handoff.messages import AbortRead, StartRead, Ticket
from ekiden.core.ranks.ranges import Range, page_ranges
from ekiden.core.ranks.split import Split, shard_of
from ekiden.core.spec import ModelSpec
from ekiden.worker.bell import wait_readable
from ekiden.worker.memory.copier import Copier
from ekiden.worker.ranks.orders import Forget, Line, ReadEnded, ReadOrder

logger = logging.getLogger(__name__)


class PoolSource(Struct):
    """An offer's `source`."""

    split: Split
    pool: int
    sources: list[bytes]  # of `split.ranks_of(pool)`


class RankReader:
    """One rank's reads. Each is reported once, however many copies it takes."""

    def __init__(self, copier: Copier, spec: ModelSpec, split: Split, rank: int, slab_bytes: int) -> None:
        self.copier, self._spec, self._slab_bytes = copier, spec, slab_bytes
        self._split, self._shard = split, shard_of(spec, split, rank)
        self._copies: Counter[Ticket] = Counter()
        self._failed: set[Ticket] = set()
        self._ranges = lru_cache(maxsize=1024)(self._find_ranges)

    def obey(self, order: ReadOrder) -> list[ReadEnded]:
        """Returns the read if it has ended already."""
        match order:
            case AbortRead(ticket):
                self.copier.abort(ticket)
            case Forget(owner_id):
                self.copier.forget(owner_id)
            case StartRead(ticket, owner):
                try:
                    copies = list(self._plan(order))
                    host = urlsplit(owner.address).hostname if owner.address.startswith("tcp://") else None
                except (msgspec.DecodeError, StartupError, LookupError, ArithmeticError, ValueError) as error:
                    logger.warning("cannot read KV pages from worker %s: %s", owner.id, str(error))
                    return [ReadEnded(ticket, False)]
                if not copies:
                    return [ReadEnded(ticket, True)]  # a stage may have no layer of these groups
                self._copies[ticket] = len(copies)
                for source, pairs, ranges in copies:
                    self.copier.read(ticket, owner.id, host or "127.0.0.1", source, pairs, ranges)
        return []

    def finished(self) -> Iterator[ReadEnded]:
        for ticket, succeeded in cast(list[tuple[Ticket, bool]], self.copier.finished()):
            self._copies[ticket] -= 1
            if not succeeded:
                self._failed.add(ticket)
            if not self._copies[ticket]:
                del self._copies[ticket]
                yield ReadEnded(ticket, ticket not in self._failed)
                self._failed.discard(ticket)

    def _plan(self, read: StartRead) -> Iterator[tuple[bytes, list[tuple[int, int]], list[Range] | None]]:
        owner = msgspec.msgpack.decode(read.source, type=PoolSource)
        if owner.split.ranks == self._split.ranks == 1:
            yield owner.sources[0], read.pairs, None  # whole, with whatever a drafter keeps there
            return
        for group in set(read.groups):
            pairs = [pair for pair, its_group in zip(read.pairs, read.groups, strict=True) if its_group == group]
            for index, ranges in self._ranges(owner.split, owner.pool, group).items():
                yield owner.sources[index], pairs, ranges

    def _find_ranges(self, split: Split, pool: int, group: int) -> dict[int, list[Range]]:
        owners = [shard_of(self._spec, split, rank) for rank in split.ranks_of(pool)]
        return page_ranges(self._spec, owners, self._shard, group, self._slab_bytes)


class Readers:
    """All ranks' readers, as rank 0's loop sees them."""

    def __init__(self, own: RankReader, lines: list[Line], split: Split) -> None:
        self._own, self._lines, self._split = own, lines, split
        self._ended_at_once: list[ReadEnded] = []

    def descriptors(self) -> list[int]:
        return [self._own.copier.fileno(), *(line.fileno() for line in self._lines)]

    def order(self, order: ReadOrder) -> None:
        split = self._split
        # A pool mints the fetch numbers that leave its own number over.
        ranks = range(split.ranks) if isinstance(order, Forget) else split.ranks_of(order.ticket[0][1] % split.pools)
        for rank in ranks:
            if rank:
                self._lines[rank - 1].send(order)
            else:
                self._ended_at_once += self._own.obey(order)

    def finished(self, ready: dict[object, int]) -> Iterator[tuple[int, ReadEnded]]:
        """Each with its rank."""
        while self._ended_at_once:
            yield 0, self._ended_at_once.pop()
        if self._own.copier.fileno() in ready:
            yield from ((0, ended) for ended in self._own.finished())
        for rank, line in enumerate(self._lines, 1):
            while line.fileno() in ready and wait_readable([line.fileno()], 0):
                yield rank, cast(ReadEnded, line.receive())
