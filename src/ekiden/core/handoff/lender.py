"""The owner's side of a handoff.

A lease is a sequence that is scheduled like any other, samples nothing, and keeps its pages until it is released.
The owner promises nothing while the reader copies. It only answers afterwards whether it kept the pages all along.
"""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count

from ekiden.core.handoff.messages import Abandon, Action, Ask, Id, Identity, Offer, Release, TellReader, Verdict, Warn
from ekiden.core.intake import Intake
from ekiden.core.messages import Scored
from ekiden.core.scheduler import Scheduler
from ekiden.core.sequence import Sequence, State

# How long an impatient ask may wait for admission.
IMPATIENCE_SEC = 0.5
# How often a lease says that it lives. A reader that has gone is noticed when this cannot be sent.
SIGN_OF_LIFE_SEC = 1.0
# Ended fetches to remember, so that a repeated message repeats no work. Forgetting one is safe.
REMEMBERED_FETCHES = 4096


@dataclass(slots=True)
class Lease:
    id: Id
    ask: Ask
    sequence: Sequence
    blocks: int
    pages: int  # that it needs
    next_block: int  # the first not yet offered
    spoke_sec: float
    offered_sec: float = 0.0  # when pages were last offered
    scores: list[Scored] = field(default_factory=list)  # not yet offered


class Lender:
    def __init__(
        self,
        identity: Identity,
        timeout_sec: float,
        intake: Intake,
        scheduler: Scheduler,
        room: Callable[[], int],
        actions: list[Action],
    ) -> None:
        """`room` gives the pages that would fit beside this worker's own fetches."""
        self.leases: dict[Id, Lease] = {}  # by fetch
        self._identity, self._timeout_sec, self._intake = identity, timeout_sec, intake
        self._scheduler, self._room, self._actions = scheduler, room, actions
        self._block_size = scheduler.cache.block_size
        self._counter = count(identity.pool, identity.pools)
        self._ended: OrderedDict[Id, Id | None] = OrderedDict()  # by fetch: its lease, if that held to its release

    def knows(self, fetch: Id) -> bool:
        return fetch in self.leases or fetch in self._ended

    def on_ask(self, client: bytes, ask: Ask, now_sec: float) -> None:
        if self.knows(ask.fetch):
            return
        if refusal := self._refusal(ask):
            self._remember(ask.fetch, None)
            self._actions.append(TellReader(client, refusal))
            return
        sequence = self._intake.make_sequence(client, ask.request, now_sec)
        sequence.lent_for = ask.fetch
        blocks, pages = len(sequence.tokens) // self._block_size, self._scheduler.pages_needed(sequence)
        self.leases[ask.fetch] = Lease(self._mint(), ask, sequence, blocks, pages, ask.first_block, now_sec)
        self._scheduler.add(sequence)

    def on_release(self, client: bytes, release: Release, now_sec: float) -> None:
        lease = self.leases.get(release.fetch)
        held = release.lease == (lease.id if lease else self._ended.get(release.fetch))
        if lease and held:
            self._end(lease, now_sec, held=True)
        reason = "" if held else "the lease is unknown"
        self._actions.append(TellReader(client, Verdict(release.fetch, release.lease, held, reason)))

    def on_abandon(self, abandon: Abandon, now_sec: float) -> None:
        if lease := self.leases.get(abandon.fetch):
            self._end(lease, now_sec, held=False)
        elif abandon.fetch not in self._ended:
            self._remember(abandon.fetch, None)

    def on_progress(self, sequence: Sequence, scores: list[Scored], now_sec: float) -> None:
        """The sequence was admitted, or all ranks have finished a step of it."""
        if sequence.lent_for and (lease := self.leases.get(sequence.lent_for)):
            lease.scores += scores
            if sequence.computed // self._block_size > lease.next_block:
                self._offer(lease, sequence.computed // self._block_size, now_sec)

    def on_stopping(self, sequence: Sequence) -> None:
        """The scheduler is about to take the sequence's pages."""
        if sequence.lent_for and (lease := self.leases.pop(sequence.lent_for, None)):
            self._remember(lease.ask.fetch, None)
            self._deny(lease, "the owner needed the pages")

    def drop(self, gone: Callable[[Lease], bool], reason: str, now_sec: float) -> None:
        for lease in [lease for lease in self.leases.values() if gone(lease)]:
            self._revoke(lease, reason, now_sec)

    def tick(self, now_sec: float) -> None:
        if not self.leases:  # `room` walks every fetch, and a generation worker has many
            return
        offered = (lease for lease in self.leases.values() if lease.next_block == lease.blocks)
        # A reader that let one lease expire would pin the pool again with its next ones.
        if silent := {lease.ask.fetch[0] for lease in offered if now_sec - lease.offered_sec > self._timeout_sec}:
            self.drop(lambda lease: lease.ask.fetch[0] in silent, "the lease expired", now_sec)
        room, sign_sec = self._room(), min(self._timeout_sec / 4, SIGN_OF_LIFE_SEC)
        for lease in list(self.leases.values()):
            waiting = lease.sequence.state is State.WAITING
            if waiting and lease.pages > room:
                self._revoke(lease, "it does not fit beside the owner's own fetches", now_sec)
            elif waiting and not lease.ask.patient and now_sec - lease.sequence.arrived_sec > IMPATIENCE_SEC:
                self._revoke(lease, "the owner is busy", now_sec)
            elif now_sec - lease.spoke_sec > sign_sec:
                self._offer(lease, lease.next_block, now_sec)

    def _refusal(self, ask: Ask) -> Verdict | None:
        if ask.owner != self._identity.id:
            return Verdict(ask.fetch, None, False, "another worker now has this address")
        ours = self._identity.likeness
        for name in sorted(ours.keys() | ask.likeness.keys()):
            if ours.get(name) != ask.likeness.get(name):
                reason = f"{name} differs: {ours.get(name)!r} on {ask.owner}, {ask.likeness.get(name)!r} on the reader"
                self._actions.append(Warn(f"no pages are lent to worker {ask.fetch[0]!r}: {reason}"))
                return Verdict(ask.fetch, None, False, reason, unlike=True)
        blocks, spare = divmod(len(ask.request.tokens), self._block_size)
        whole = spare == 1 and 0 <= ask.first_block < blocks and ask.request.prompt_len == len(ask.request.tokens)
        problem = self._intake.find_problem(ask.request)
        if problem or not whole or ask.request.sampling.max_tokens or ask.request.fetch:
            return Verdict(ask.fetch, None, False, problem or "the ask is malformed")
        return None

    def _mint(self) -> Id:
        return self._identity.id, next(self._counter)

    def _offer(self, lease: Lease, end_block: int, now_sec: float) -> None:
        sequence, blocks, scores = lease.sequence, range(lease.next_block, end_block), []
        if blocks:
            scores, lease.scores, lease.offered_sec = lease.scores, [], now_sec
        pages = [sequence.runs[group][block] for group, block in self._scheduler.cache.cells(blocks, lease.blocks)]
        source, reused = self._identity.source, sequence.cached_tokens
        offer = Offer(lease.ask.fetch, lease.id, blocks.start, blocks.stop, pages, source, reused, scores)
        self._actions.append(TellReader(sequence.client, offer))
        lease.next_block, lease.spoke_sec = end_block, now_sec

    def _revoke(self, lease: Lease, reason: str, now_sec: float) -> None:
        self._end(lease, now_sec, held=False)
        self._deny(lease, reason)

    def _deny(self, lease: Lease, reason: str) -> None:
        """Only a courtesy, which spares the reader a wait: its release would get the same answer."""
        self._actions.append(TellReader(lease.sequence.client, Verdict(lease.ask.fetch, lease.id, False, reason)))

    def _end(self, lease: Lease, now_sec: float, held: bool) -> None:
        del self.leases[lease.ask.fetch]
        self._remember(lease.ask.fetch, lease.id if held else None)
        self._scheduler.end(lease.sequence, now_sec)

    def _remember(self, fetch: Id, held_lease: Id | None) -> None:
        self._ended[fetch] = held_lease
        if len(self._ended) > REMEMBERED_FETCHES:
            self._ended.popitem(last=False)
