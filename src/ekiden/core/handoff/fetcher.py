"""The reader's side of a handoff.

    phase        event                                        next
    COPYING      every rank has read every block              CHECKING, having sent the release
    CHECKING     "held", for this fetch's lease               done: the pages are published
    either       any error, denial, deadline or cancellation  STOPPING
    STOPPING     every rank's reads have ended                done: a miss, and the sequence computes
    STOPPING     the deadline                                 QUARANTINED: the sequence goes on without the pages
    QUARANTINED  every rank's reads have ended                done: the pages are free
    QUARANTINED  the deadline, or too many such pages         the worker exits

Nothing leads back, so a late "held" changes nothing.
"""

from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import count

from ekiden.core.handoff.messages import (
    Abandon,
    AbortRead,
    Action,
    Ask,
    Exit,
    Id,
    Identity,
    Offer,
    Release,
    StartRead,
    TellOwner,
    Ticket,
    Verdict,
    Warn,
)
from ekiden.core.kv_cache import Cell
from ekiden.core.messages import Peer, Sampling, Scored, Stats, Submit
from ekiden.core.scheduler import Scheduler
from ekiden.core.sequence import Sequence, State

# How long a peer is left alone after it timed out or could not be read.
AVOID_SEC = 30.0
# How long a fetch that only saves work waits for its first answer.
IMPATIENT_TIMEOUT_SEC = 2.0
# How long ranks get to confirm that an aborted read has stopped.
STOP_SEC = 5.0
MAX_QUARANTINED_SHARE = 0.25


class Phase(Enum):
    COPYING = auto()
    CHECKING = auto()
    STOPPING = auto()
    QUARANTINED = auto()


@dataclass(slots=True)
class Fetch:
    id: Id
    owner: Peer
    sequence: Sequence
    blocks: range
    targets: dict[Cell, int]  # our private pages
    awaited: set[int]  # blocks not yet offered
    deadline_sec: float
    phase: Phase = Phase.COPYING
    lease: Id | None = None
    reads: set[tuple[Ticket, int]] = field(default_factory=set)  # with each rank that has not reported
    scores: dict[int, list[Scored]] = field(default_factory=dict)  # by each offer's first block
    reused_tokens: int = 0
    offered_sec: float = 0.0

    @property
    def live(self) -> bool:
        return self.phase in (Phase.COPYING, Phase.CHECKING)

    @property
    def pinned_pages(self) -> int:
        return len(self.targets if self.phase is Phase.QUARANTINED else self.sequence.pages)


class Fetcher:
    def __init__(
        self, identity: Identity, timeout_sec: float, scheduler: Scheduler, stats: Stats, actions: list[Action]
    ) -> None:
        self.fetches: dict[Id, Fetch] = {}
        self._identity, self._timeout_sec, self._stats, self._actions = identity, timeout_sec, stats, actions
        self._scheduler, self._cache = scheduler, scheduler.cache
        self._counter = count(identity.pool, identity.pools)
        self._avoided: dict[str, float] = {}  # by peer: until when

    def room(self) -> int:
        """The most pages that a lease could get if no fetch ever ended: two workers may fetch from each other."""
        pinned = sum(fetch.pinned_pages for fetch in self.fetches.values())
        return self._cache.pool.size - pinned if len(self.fetches) < self._scheduler.slots else 0

    def on_admitted(self, sequence: Sequence, now_sec: float) -> None:
        """The sequence has its pages, and nothing on the device will touch those that it has yet to compute."""
        order, size, known = sequence.fetch_order, self._cache.block_size, len(sequence.tokens)
        if order is None or known - sequence.computed <= order.max_local_tokens:
            return
        # The last token is always computed here, for its logits.
        limit = known - 1 if order.max_tokens is None else min(known - 1, order.max_tokens)
        blocks = range(sequence.sealed, limit // size)
        if not blocks or order.peer.id == self._identity.id or self._avoided.get(order.peer.id, now_sec) > now_sec:
            return
        if not (targets := self._cache.fill_targets(sequence, blocks.stop)):
            return
        patient = order.max_tokens is None
        deadline_sec = now_sec + (self._timeout_sec if patient else min(self._timeout_sec, IMPATIENT_TIMEOUT_SEC))
        fetch = Fetch(self._mint(), order.peer, sequence, blocks, targets, set(blocks), deadline_sec)
        self.fetches[fetch.id], sequence.filled_by = fetch, fetch.id
        tokens = sequence.tokens[: blocks.stop * size + 1].tolist()
        sampling = Sampling(max_tokens=0, prompt_logprobs=sequence.sampling.prompt_logprobs)
        request = Submit(0, tokens, len(tokens), sampling, -sequence.order[0], sequence.cache_salt)
        ask = Ask(fetch.id, order.peer.id, self._identity.likeness, request, blocks.start, patient)
        self._actions.append(TellOwner(order.peer, ask))

    def on_offer(self, offer: Offer, now_sec: float) -> None:
        fetch = self._addressed(offer)
        if fetch is None or fetch.phase is not Phase.COPYING:
            return
        blocks = range(offer.first_block, offer.end_block)
        if not all(block in fetch.awaited for block in blocks):
            return
        cells = self._cache.cells(blocks, fetch.blocks.stop)
        if len(cells) != len(offer.pages):
            return
        fetch.lease, fetch.deadline_sec = offer.lease, now_sec + self._timeout_sec
        if blocks:
            fetch.awaited.difference_update(blocks)
            fetch.scores[blocks.start] = offer.prompt_scores
            fetch.reused_tokens, fetch.offered_sec = offer.reused_tokens, now_sec
        if cells:
            ticket = fetch.id, blocks.start
            fetch.reads.update((ticket, rank) for rank in range(self._identity.ranks))
            pairs = [(page, fetch.targets[cell]) for cell, page in zip(cells, offer.pages, strict=True)]
            self._actions.append(StartRead(ticket, fetch.owner, offer.source, pairs, [group for group, _ in cells]))
        self._check_if_copied(fetch, now_sec)

    def on_read_ended(self, ticket: Ticket, rank: int, succeeded: bool, now_sec: float) -> None:
        fetch = self.fetches[ticket[0]]
        fetch.reads.remove((ticket, rank))
        if not fetch.live:
            self._close_if_stopped(fetch)
        elif not succeeded:
            self._avoid(fetch, "its pages could not be read", now_sec, AVOID_SEC)
        else:
            self._check_if_copied(fetch, now_sec)

    def on_verdict(self, verdict: Verdict, now_sec: float) -> tuple[Sequence, list[Scored]] | None:
        """Returns the sequence that the verdict completed, if any, and its prompt's scores."""
        fetch = self._addressed(verdict)
        if fetch is None:
            return None
        if verdict.unlike:
            self._avoid(fetch, verdict.reason, now_sec, float("inf"))
        elif not verdict.held:
            self._miss(fetch, now_sec)
        elif fetch.phase is Phase.CHECKING:
            return fetch.sequence, self._publish(fetch, now_sec)
        return None

    def on_stopping(self, sequence: Sequence, now_sec: float) -> None:
        """The sequence is cancelled or preempted. It keeps its pages until the fetch has closed."""
        if sequence.filled_by and (fetch := self.fetches.get(sequence.filled_by)) and fetch.live:
            self._stop(fetch, now_sec)

    def on_peer_lost(self, peer_id: str, unreachable: bool, now_sec: float) -> None:
        for fetch in [fetch for fetch in self.fetches.values() if fetch.live and fetch.owner.id == peer_id]:
            if unreachable:
                self._avoid(fetch, "it cannot be reached", now_sec, AVOID_SEC)
            else:
                self._miss(fetch, now_sec)

    def tick(self, now_sec: float) -> None:
        self._avoided = {peer: until for peer, until in self._avoided.items() if until > now_sec}
        for fetch in [fetch for fetch in self.fetches.values() if fetch.deadline_sec < now_sec]:
            if fetch.live:
                self._avoid(fetch, "it was silent for too long", now_sec, AVOID_SEC)
            elif fetch.phase is Phase.STOPPING:
                self._quarantine(fetch, now_sec)
            else:
                self._actions.append(Exit("a transport never confirmed that a copy had stopped"))

    def _mint(self) -> Id:
        return self._identity.id, next(self._counter)

    def _addressed(self, message: Offer | Verdict) -> Fetch | None:
        """The live fetch that a message is for. A fetch is bound to the first lease that it hears of."""
        fetch = self.fetches.get(message.fetch)
        return fetch if fetch and fetch.live and fetch.lease in (None, message.lease) else None

    def _check_if_copied(self, fetch: Fetch, now_sec: float) -> None:
        if not fetch.reads and not fetch.awaited and fetch.lease:
            fetch.phase, fetch.deadline_sec = Phase.CHECKING, now_sec + self._timeout_sec
            self._actions.append(TellOwner(fetch.owner, Release(fetch.id, fetch.lease)))

    def _publish(self, fetch: Fetch, now_sec: float) -> list[Scored]:
        sequence, size = fetch.sequence, self._cache.block_size
        del self.fetches[fetch.id]
        sequence.filled_by = sequence.fetch_order = None
        self._cache.filled(sequence, fetch.blocks.stop)
        self._stats.fetched_tokens += len(fetch.blocks) * size
        if not sequence.resumed:  # or the owner may be reusing what it computed for this very request
            sequence.cached_tokens = max(sequence.cached_tokens, min(fetch.reused_tokens, sequence.prompt_len))
        sequence.transfer_sec = now_sec - fetch.offered_sec
        scores = [score for _, part in sorted(fetch.scores.items()) for score in part][: sequence.prompt_len - 1]
        sequence.scored = len(scores)
        return scores

    def _avoid(self, fetch: Fetch, reason: str, now_sec: float, for_sec: float) -> None:
        if fetch.owner.id not in self._avoided:
            self._actions.append(Warn(f"computing instead of fetching from worker {fetch.owner.id!r}: {reason}"))
        self._avoided[fetch.owner.id] = now_sec + for_sec
        self._miss(fetch, now_sec)

    def _miss(self, fetch: Fetch, now_sec: float) -> None:
        self._stats.missed_fetches += 1
        fetch.sequence.fetch_order = None
        self._stop(fetch, now_sec)

    def _stop(self, fetch: Fetch, now_sec: float) -> None:
        fetch.phase, fetch.deadline_sec = Phase.STOPPING, now_sec + STOP_SEC
        self._actions.append(TellOwner(fetch.owner, Abandon(fetch.id)))
        self._actions += map(AbortRead, sorted({ticket for ticket, _ in fetch.reads}))
        self._close_if_stopped(fetch)

    def _close_if_stopped(self, fetch: Fetch) -> None:
        if fetch.reads:
            return
        del self.fetches[fetch.id]
        if fetch.phase is Phase.QUARANTINED:
            for page in fetch.targets.values():
                self._cache.pool.release(page)
        else:
            self._hand_back(fetch.sequence)

    def _quarantine(self, fetch: Fetch, now_sec: float) -> None:
        fetch.phase, fetch.deadline_sec = Phase.QUARANTINED, now_sec + self._timeout_sec
        for page in fetch.targets.values():
            self._cache.pool.hold(page)
        if fetch.sequence.state is State.RUNNING:
            self._scheduler.preempt(fetch.sequence, now_sec)
        self._hand_back(fetch.sequence)
        pages = sum(len(fetch.targets) for fetch in self.fetches.values() if fetch.phase is Phase.QUARANTINED)
        if pages > MAX_QUARANTINED_SHARE * self._cache.pool.size:
            self._actions.append(Exit(f"{pages} pages are held by copies that a transport cannot stop"))

    def _hand_back(self, sequence: Sequence) -> None:
        sequence.filled_by = None
        self._scheduler.settle(sequence)
