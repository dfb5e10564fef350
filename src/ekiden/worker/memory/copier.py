"""Pulls peers' pages into this worker's arena."""

import logging
from collections import Counter
from collections.abc import Hashable
from threading import Lock

import msgspec

from ekiden.worker.bell import Bell
from ekiden.worker.memory import nixl_agent
from ekiden.worker.memory.arena import Arena
from ekiden.worker.memory.lane import Lane, Read
from ekiden.worker.memory.links import Link, MappedLink, NixlLink, TcpLink
from ekiden.worker.memory.movers import compile_copies
from ekiden.worker.memory.spans import ALIGNMENT, SIZE, Pairs, Ranges, Spans, expand, fits
from ekiden.worker.memory.wire import Source

logger = logging.getLogger(__name__)


class Copier:
    """For one thread, which no method but `close` ever blocks. Each owner is read by a thread of its own.

    A read either fails or brings bytes that the owner's live arena held. Copies are not ordered with anyone's steps:
    the owner's pages must be fully written, and no step in flight may touch ours.
    """

    def __init__(self, arena: Arena, backend: str) -> None:
        self.bytes_by_transport: Counter[str] = Counter()  # by `Link.transport`, of the good reads
        self._arena = arena
        self._best: type[Link] = TcpLink if backend == "TCP" or arena.descriptor is None else MappedLink
        if backend in nixl_agent.BACKENDS:
            nixl_agent.load_nixl()
            self._best = NixlLink
        compile_copies(arena)
        self._lanes: dict[Lane, tuple[str, bytes]] = {}  # each with its owner's id and source
        self._unreported: dict[Hashable, dict[Read, Lane | None]] = {}  # by ticket
        self._lock = Lock()  # keeps the bell ringing exactly while reads are done
        self._done: list[Read] = []
        self._bell = Bell()

    def read(
        self, ticket: Hashable, owner_id: str, host: str, source: bytes, pairs: Pairs, ranges: Ranges | None = None
    ) -> None:
        """Queue a copy of (their page, our page) pairs. Reads may share a ticket; each is reported.

        With `ranges`, of (offset in their page, offset in ours, size), only those bytes of each page are written, and
        their pages may differ in size from ours.
        """
        read, lanes = Read(ticket), self._unreported.setdefault(ticket, {})
        try:
            decoded = msgspec.msgpack.decode(source, type=Source)
            read.spans = self._spans(decoded, pairs, ranges)
            lanes[read] = self._assign(read, (owner_id, source), host, decoded)
        except (ValueError, msgspec.DecodeError, OSError, RuntimeError) as error:
            logger.warning("cannot read KV pages from worker %s: %s", owner_id, str(error))
            lanes[read] = None
            self._report(read)

    def abort(self, ticket: Hashable) -> None:
        """The read is still reported, as failed. Its pages are not ours to reuse until then."""
        for read, lane in self._unreported.get(ticket, {}).items():
            if lane:
                lane.abort(read)

    def finished(self) -> list[tuple[Hashable, bool]]:
        """The reads of which no more bytes can land, each once, with whether all of them did."""
        with self._lock:
            done, self._done = self._done, []
            if done:
                self._bell.clear()
        results = []
        for read in done:
            del self._unreported[read.ticket][read]
            if not self._unreported[read.ticket]:
                del self._unreported[read.ticket]
            transport = None if read.aborted else read.transport
            if transport:
                self.bytes_by_transport[transport] += int(read.spans[:, SIZE].sum())
            results.append((read.ticket, transport is not None))
        return results

    def fileno(self) -> int:
        """Readable while `finished` has something."""
        return self._bell.fileno()

    def forget(self, owner_id: str) -> None:
        """Fail the owner's unfinished reads, and drop its mapping or connection."""
        for lane, (lane_owner_id, _) in self._lanes.items():
            if lane_owner_id == owner_id:
                lane.end()

    def close(self) -> None:
        """Returns when no byte can land any more."""
        for lane in self._lanes:
            lane.end()
        for lane in self._lanes:
            lane.thread.join()
        self._lanes.clear()
        self.finished()
        self._bell.close()

    def _assign(self, read: Read, key: tuple[str, bytes], host: str, source: Source) -> Lane:
        for lane, owner in self._lanes.items():
            if owner == key and lane.take(read):
                return lane
        self._lanes = {lane: owner for lane, owner in self._lanes.items() if lane.thread.is_alive()}
        lane = Lane(self._arena, host, source, self._best, self._report)
        lane.take(read)
        lane.thread.start()
        self._lanes[lane] = key
        return lane

    def _spans(self, source: Source, pairs: Pairs, ranges: Ranges | None) -> Spans:
        their_pages, our_pages = source.pages, self._arena.pages
        their_bytes, our_bytes = source.page_bytes, self._arena.page_bytes
        if ranges is None:
            if their_bytes != our_bytes:
                raise ValueError(f"its pages take {their_bytes} bytes and ours {our_bytes}")
            ranges = [(0, 0, our_bytes)]
        if not all(fits(theirs, size, their_bytes) and fits(ours, size, our_bytes) for theirs, ours, size in ranges):
            raise ValueError(f"a range is empty, leaves its page, or is not aligned to {ALIGNMENT} bytes")
        if not all(0 <= theirs < their_pages and 0 <= ours < our_pages for theirs, ours in pairs):
            raise ValueError("a page is out of range")
        return expand(pairs, ranges, their_bytes, our_bytes)

    def _report(self, read: Read) -> None:
        with self._lock:
            if not self._done:
                self._bell.ring()
            self._done.append(read)
