"""A worker's decisions. Commands, messages of peers and results come in; plans, updates and actions go out."""

from collections import defaultdict, deque
from typing import Literal

from ekiden.core.config import Options
from ekiden.core.handoff.fetcher import Fetcher
from ekiden.core.handoff.lender import Lender
from ekiden.core.handoff.messages import (
    Abandon,
    Action,
    Ask,
    Identity,
    Offer,
    OwnerMessage,
    ReaderMessage,
    Release,
    Ticket,
    Verdict,
)
from ekiden.core.intake import Intake, Limits
from ekiden.core.kv_cache import KvCache
from ekiden.core.messages import CacheChanges, Cancel, Finished, PeerLost, Scored, Started, Stats, Submit, Update
from ekiden.core.plan import Plan, StepResult
from ekiden.core.scheduler import Scheduler, Step
from ekiden.core.sequence import Sequence, State
from ekiden.core.speculation import draft_length
from ekiden.core.speculation.speculator import Speculator
from ekiden.core.tiers import Store, Tiers

NOT_FINITE_MESSAGE = "the model gave NaN or infinite logits for this request; with float16, try bfloat16 or float32"

Message = Submit | Cancel | PeerLost | ReaderMessage | OwnerMessage


class Engine:
    def __init__(
        self,
        options: Options,
        limits: Limits,
        identity: Identity | None = None,
        store: Store | None = None,
        slots: range | None = None,
    ) -> None:
        """Without an identity it neither fetches nor lends."""
        self._stats, self._intake = Stats(), Intake(limits)
        self.cache = KvCache(options.kv_cache_config, limits.pages, limits.layout)
        self._scheduler = Scheduler(options, self.cache, self._stats, self, slots or range(options.max_batch_size))
        self._speculator = Speculator(options, self.cache) if draft_length(options.speculative_config) else None
        self._committed_sec, self._pipelined = 0.0, options.pipeline_parallel_size > 1
        self._sequences: dict[tuple[bytes, int], Sequence] = {}
        self._in_flight: deque[Step] = deque()
        self._updates: defaultdict[bytes, Update] = defaultdict(lambda: Update(self._stats))
        self._actions: list[Action] = []
        self._has_peers, identity = identity is not None, identity or Identity("", {}, b"")
        timeout_sec = options.cache_transceiver_config.kv_transfer_timeout_ms / 1000
        self.fetcher = Fetcher(identity, timeout_sec, self._scheduler, self._stats, self._actions)
        self.lender = Lender(identity, timeout_sec, self._intake, self._scheduler, self.fetcher.room, self._actions)
        self.tiers = None if store is None else Tiers(store, self._scheduler, self._stats)

    @property
    def has_deadlines(self) -> bool:
        """Whether `tick` is needed even if nothing happens."""
        return bool(self.fetcher.fetches or self.lender.leases or (self.tiers and self.tiers.busy))

    @property
    def idle(self) -> bool:
        return not (self._sequences or self._in_flight or self.has_deadlines)

    @property
    def awaits_drafts(self) -> bool:
        """Where each sequence goes on depends on how many of its drafts were right. A pipeline waits in any case."""
        return bool(self._in_flight and self._in_flight[-1].plan.drafts and not self._pipelined)

    def has_request(self, client: bytes, request_id: int) -> bool:
        return (client, request_id) in self._sequences

    def cached_tokens(self, request: Submit) -> int:
        if self._intake.find_problem(request):
            return 0
        return self.cache.cached_tokens(self._intake.make_sequence(b"", request, 0.0))

    def follow_cache(self) -> tuple[int, list[int]]:
        return self.cache.follow()

    def take_cache_changes(self) -> CacheChanges | None:
        return self.cache.take_changes()

    def on_read_ended(self, ticket: Ticket, rank: int, succeeded: bool, now_sec: float) -> None:
        self.fetcher.on_read_ended(ticket, rank, succeeded, now_sec)

    def stats(self) -> Stats:
        self._stats.running = len(self._scheduler.running)
        self._stats.waiting = len(self._sequences) + len(self.lender.leases) - self._stats.running
        self._stats.pages_held = self.cache.pool.size - self.cache.pool.available
        if self._stats.pages_held and (len(self.cache.layout.windows) > 1 or not self._stats.pool_shares):
            self._stats.pool_shares = self.cache.shares()
        return self._stats

    def take_updates(self) -> dict[bytes, Update]:
        """What has happened since the last call, by client."""
        self.stats()
        updates = dict(self._updates)
        self._updates.clear()
        return updates

    def take_actions(self) -> list[Action]:
        actions = self._actions.copy()
        self._actions.clear()
        return actions

    def receive(self, client: bytes, message: Message, now_sec: float) -> None:
        match message:
            case Submit():
                self._submit(client, message, now_sec)
            case Cancel():
                self._end(client, message.id, now_sec)
            case PeerLost(peer_id, unreachable):
                self.fetcher.on_peer_lost(peer_id, unreachable, now_sec)
                self.lender.drop(lambda lease: lease.ask.fetch[0] == peer_id, "the reader was given up", now_sec)
            case Ask() if self._has_peers:
                self.lender.on_ask(client, message, now_sec)
            case Release():
                self.lender.on_release(client, message, now_sec)
            case Abandon():
                self.lender.on_abandon(message, now_sec)
            case Offer():
                self.fetcher.on_offer(message, now_sec)
            case Verdict():
                sequence, scores = self.fetcher.on_verdict(message, now_sec) or (None, [])
                if sequence and scores:
                    self._updates[sequence.client].prompt_scores.append((sequence.id, scores))

    def drop_client(self, client: bytes, now_sec: float) -> None:
        for key in [key for key in self._sequences if key[0] == client]:
            self._end(*key, now_sec)
        self.lender.drop(lambda lease: lease.sequence.client == client, "the reader has gone", now_sec)

    def tick(self, now_sec: float) -> None:
        """Check the deadlines. Call it after the messages that have arrived, or a long step would look like silence."""
        self.fetcher.tick(now_sec)
        self.lender.tick(now_sec)

    def schedule(self, now_sec: float) -> Plan | None:
        if self.awaits_drafts:
            return None
        for sequence in self.tiers.finish_copies(now_sec) if self.tiers else ():
            self._turn_to_peers(sequence, now_sec)
        step = self._scheduler.schedule(now_sec)
        if self.tiers:
            self.tiers.start_saves()
        if step is None:
            return None
        if self._speculator:
            self._speculator.extend(step)
        self._stats.steps += 1
        self._stats.overlapped_steps += bool(self._in_flight)
        self._in_flight.append(step)
        return step.plan

    def commit(self, result: StepResult, now_sec: float) -> None:
        """Take in the result of the oldest step in flight, once every rank has finished it."""
        step = self._in_flight.popleft()
        plan = step.plan
        for entry, (sequence, end, token) in enumerate(zip(step.sequences, plan.ends, result.tokens, strict=True)):
            if plan.page_copies:
                self.cache.end_copy(sequence)
            sequence.unsettled = 0
            if entry in plan.drafts:
                self._verify(sequence, entry, plan.drafts[entry], result, now_sec)
            else:
                self._advance(sequence, end, finite=token >= 0)
                self._deliver(sequence, entry, result, now_sec)
            if sequence.state is not State.RUNNING:
                self._scheduler.settle(sequence)
        if self._speculator:
            self._speculator.time(step, now_sec - max(step.now_sec, self._committed_sec))
            self._committed_sec = now_sec

    def may_evict(self, sequence: Sequence, pages: int) -> bool:
        return self.tiers is None or self.tiers.may_evict(sequence, pages)

    def on_admitted(self, sequence: Sequence, now_sec: float) -> None:
        if self.tiers:
            self.tiers.on_admitted(sequence, now_sec)
        if not sequence.filled_by:
            self._turn_to_peers(sequence, now_sec)

    def on_stopping(self, sequence: Sequence, now_sec: float) -> None:
        self.fetcher.on_stopping(sequence, now_sec)
        self.lender.on_stopping(sequence)
        if self.tiers:
            self.tiers.on_stopping(sequence)

    def _turn_to_peers(self, sequence: Sequence, now_sec: float) -> None:
        """The sequence has all that this worker had cached."""
        if self._has_peers:
            self.fetcher.on_admitted(sequence, now_sec)
            self.lender.on_progress(sequence, [], now_sec)

    def _submit(self, client: bytes, request: Submit, now_sec: float) -> None:
        if (client, request.id) in self._sequences:
            return
        if problem := self._intake.find_problem(request):
            self._updates[client].finished.append(Finished(request.id, "invalid", problem))
            return
        self._sequences[client, request.id] = sequence = self._intake.make_sequence(client, request, now_sec)
        self._scheduler.add(sequence)

    def _advance(self, sequence: Sequence, end: int, finite: bool = True) -> None:
        start, sequence.computed = sequence.computed, end
        if start < sequence.prompt_len:
            self._stats.computed_tokens += min(end, sequence.prompt_len) - start
        if not finite:
            self.cache.distrust(sequence)
        elif end // self.cache.block_size > sequence.sealed:
            self.cache.seal(sequence)

    def _verify(self, sequence: Sequence, entry: int, drafts: int, result: StepResult, now_sec: float) -> None:
        """Take the tokens of an entry with drafts as if each had come from a step of its own."""
        assert self._speculator
        drafter, following = self._speculator.drafter, result.following[entry]
        self._stats.drafted_tokens += drafts
        drafter.learn(drafts, len(following))
        if result.tokens[entry] < 0:
            sequence.may_draft = False  # the NaN may be a wrong draft's, so the position is computed again without
        else:
            self._advance(sequence, sequence.computed + 1)
            self._deliver(sequence, entry, result, now_sec)
        for token, score in following:
            if sequence.state is State.ENDED:
                break
            self._stats.accepted_tokens += 1
            sequence.unsettled += drafter.writes_pages
            self._advance(sequence, sequence.computed + 1)
            self._append(sequence, token, score, now_sec)
        sequence.scheduled = sequence.computed

    def _deliver(self, sequence: Sequence, entry: int, result: StepResult, now_sec: float) -> None:
        token = result.tokens[entry]
        if sequence.state is State.ENDED:
            return
        if sequence.lent_for:
            if token < 0:
                self._scheduler.end(sequence, now_sec)
            self.lender.on_progress(sequence, result.prompt_scores.get(entry, []), now_sec)
            return
        if token < 0 or entry in result.errors:
            self._finish(sequence, "error", now_sec, result.errors.get(entry, NOT_FINITE_MESSAGE))
            return
        if entry in result.prompt_scores:
            self._updates[sequence.client].prompt_scores.append((sequence.id, result.prompt_scores[entry]))
        if sequence.computed < len(sequence.tokens):
            return
        if not sequence.started:
            sequence.started = True
            self._updates[sequence.client].started.append(_started(sequence, now_sec))
        self._append(sequence, token, result.scores.get(entry), now_sec)

    def _append(self, sequence: Sequence, token: int, score: Scored | None, now_sec: float) -> None:
        tokens, update = sequence.tokens, self._updates[sequence.client]
        if len(tokens) < sequence.max_len:
            tokens.append(token)
            self._stats.generated_tokens += 1
            if score is not None:
                update.scores[len(update.tokens)] = score
            update.ids.append(sequence.id)
            update.tokens.append(token)
            if token in sequence.sampling.stop_token_ids:
                self._finish(sequence, "stop", now_sec)
                return
        if len(tokens) >= sequence.max_len:
            self._finish(sequence, "length", now_sec)

    def _finish(
        self, sequence: Sequence, reason: Literal["stop", "length", "error"], now_sec: float, message: str = ""
    ) -> None:
        self._updates[sequence.client].finished.append(Finished(sequence.id, reason, message))
        self._end(sequence.client, sequence.id, now_sec)

    def _end(self, client: bytes, request_id: int, now_sec: float) -> None:
        if sequence := self._sequences.pop((client, request_id), None):
            self._scheduler.end(sequence, now_sec)


def _started(sequence: Sequence, now_sec: float) -> Started:
    queue_sec, transfer_sec = sequence.admitted_sec - sequence.arrived_sec, sequence.transfer_sec
    prefill_sec = now_sec - sequence.admitted_sec - transfer_sec
    return Started(sequence.id, sequence.cached_tokens, 1000 * queue_sec, 1000 * prefill_sec, 1000 * transfer_sec)
