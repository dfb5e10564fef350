"""Who computes what in the next step.

There are no prefill and decode phases. A step spends its token budget, best sequence first, on the gap between the
tokens that a sequence has and the tokens whose KV it has. Under pressure the worst sequence is preempted.
"""

from bisect import bisect_left, bisect_right, insort
from collections import Counter
from dataclasses import dataclass, field
from heapq import heappop, heappush
from operator import attrgetter
from typing import Protocol

from ekiden.core.config import Options
from ekiden.core.kv_cache import Claim, KvCache
from ekiden.core.messages import Stats
from ekiden.core.plan import Admission, Plan, PromptScoring
from ekiden.core.sequence import Sequence, State

# A reader that holds this much of the pages or the slots waits for more, so that a frozen one cannot pin them all.
MAX_SHARE_PER_READER = 0.75

_ORDER = attrgetter("order")


class Observer(Protocol):
    def may_evict(self, sequence: Sequence, pages: int) -> bool:
        """Whether admitting the sequence may take that many of the available pages now."""

    def on_admitted(self, sequence: Sequence, now_sec: float) -> None:
        """The sequence has a slot and pages, and has not been planned yet."""

    def on_stopping(self, sequence: Sequence, now_sec: float) -> None:
        """The sequence has stopped running, and is about to lose its pages."""


@dataclass(slots=True)
class Step:
    now_sec: float
    budget: int
    pages_due: int  # that stopped sequences and windows will give back, and that no one is waiting for yet
    queue: list[Sequence]  # those that were running already, best first
    visited: int = 0  # how many of them have had their turn
    streams: list[Sequence] | None = None  # those of them that have given a token, once a prompt has asked
    plan: Plan = field(default_factory=Plan)
    sequences: list[Sequence] = field(default_factory=list)  # by entry of the plan
    unfinished_prompts: int = 0  # among them
    short_of_pages: bool = False
    capped_readers: set[str] = field(default_factory=set)


class Scheduler:
    def __init__(self, options: Options, cache: KvCache, stats: Stats, observer: Observer, slots: range) -> None:
        self.cache, self.slots, self._stages = cache, len(slots), options.pipeline_parallel_size
        self.running: list[Sequence] = []  # best first
        self._options, self._stats, self._observer = options, stats, observer
        self._step_tokens = options.step_tokens(on_cpu=False)
        self._waiting: list[tuple[float, bool, int, Sequence]] = []  # a heap; ended ones leave as they surface
        self._leaving: dict[Sequence, int] = {}  # stopped but in flight, and the pages that each will free
        self._free_slots = list(reversed(slots))
        self._lent_pages: Counter[str] = Counter()  # by reader
        self._lent_slots: Counter[str] = Counter()

    def add(self, sequence: Sequence) -> None:
        sequence.state = State.WAITING
        # Leases go first: a local request ahead of one could be waiting for memory that only that lease can unblock.
        # One of a higher priority may pass, since it can preempt the fetch that the lease would unblock.
        urgency, arrival = sequence.order
        heappush(self._waiting, (urgency, sequence.lent_for is None, arrival, sequence))

    def end(self, sequence: Sequence, now_sec: float) -> None:
        if sequence.state is State.RUNNING:
            self._stop(sequence, State.ENDED, now_sec)
        else:
            sequence.state = State.ENDED

    def preempt(self, sequence: Sequence, now_sec: float) -> None:
        self._stats.preemptions += 1
        self._stop(sequence, State.ENDED if sequence.lent_for else State.PREEMPTED, now_sec)

    def settle(self, sequence: Sequence) -> None:
        """Take back what a stopped sequence holds, unless something may still write there."""
        if sequence.in_flight or self._leaving.pop(sequence, None) is None:
            return
        if sequence.lent_for:
            self._lent_pages -= Counter({sequence.lent_for[0]: self.pages_needed(sequence)})
            self._lent_slots -= Counter([sequence.lent_for[0]])
        self.cache.detach(sequence)
        self._free_slots.append(sequence.slot)
        if sequence.state is State.PREEMPTED:
            sequence.resumed = True
            self.add(sequence)

    def schedule(self, now_sec: float) -> Step | None:
        step = Step(now_sec, self._step_tokens, sum(self._leaving.values()), self.running.copy())
        postponed: list[Sequence] = []
        followers = 0  # postponed until another has computed their prefix; more than a batch of them is of no use
        while self._waiting and followers < self.slots:
            candidate = self._waiting[0][-1]
            if candidate.state is State.ENDED:
                heappop(self._waiting)
                continue
            self._advance(step, bisect_left(step.queue, candidate.order, key=_ORDER))
            if step.short_of_pages:
                break
            if (capped := self._over_cap(candidate, step)) or (claim := self.cache.claim(candidate)) is None:
                postponed.append(heappop(self._waiting)[-1])
                followers += not capped
            elif not self._fits_budget(candidate.goal - claim.blocks * self.cache.block_size, step.budget):
                break
            elif self._free_slots and claim.cost <= self.cache.pool.available:
                if not self._observer.may_evict(candidate, claim.cost):
                    break
                heappop(self._waiting)
                self._admit(candidate, claim, step)
            elif not self._make_room(candidate, claim, step):
                break
        self._advance(step, len(step.queue))
        for sequence in postponed:
            self.add(sequence)
        return step if step.sequences else None

    def pages_needed(self, sequence: Sequence) -> int:
        return self.cache.layout.pages_needed(sequence.goal, self.cache.block_size)

    def count_reuse(self, sequence: Sequence, start: int) -> None:
        """The sequence has moved on from `start` without computing."""
        if not sequence.resumed:
            found = max(min(sequence.computed, sequence.prompt_len) - start, 0)
            sequence.cached_tokens += found
            self._stats.reused_tokens += found

    def _fits_budget(self, uncached: int, budget: int) -> bool:
        # Even with chunking off, a preempted sequence may have outgrown a step.
        may_chunk = self._options.enable_chunked_prefill or uncached > self._step_tokens
        return budget >= (min(uncached, 1) if may_chunk else uncached)

    def _over_cap(self, sequence: Sequence, step: Step) -> bool:
        if sequence.lent_for is None or not self._lent_slots[reader := sequence.lent_for[0]]:
            return False
        pages = self._lent_pages[reader] + self.pages_needed(sequence)
        if max(pages / self.cache.pool.size, (self._lent_slots[reader] + 1) / self.slots) > MAX_SHARE_PER_READER:
            step.capped_readers.add(reader)
        # Its later leases wait too, or small ones would overtake a large one for ever.
        return reader in step.capped_readers

    def _admit(self, sequence: Sequence, claim: Claim, step: Step) -> None:
        sequence.state, sequence.slot, sequence.begun = State.RUNNING, self._free_slots.pop(), False
        insort(self.running, sequence, key=_ORDER)
        self.cache.attach(sequence, claim)
        if sequence.lent_for:
            self._lent_pages[sequence.lent_for[0]] += self.pages_needed(sequence)
            self._lent_slots[sequence.lent_for[0]] += 1
        if not sequence.resumed:
            sequence.admitted_sec = step.now_sec
        self.count_reuse(sequence, 0)
        self._observer.on_admitted(sequence, step.now_sec)
        self._take_turns(step, [sequence])

    def _begin(self, sequence: Sequence, plan: Plan) -> None:
        """Only now, since a fetch may have moved the sequence on, and the runner hears of nothing without a step."""
        sequence.begun, sequence.fetch_order, before = True, None, sequence.computed
        self.cache.begin(sequence, plan)
        self.count_reuse(sequence, before)
        admission = Admission(sequence.slot, sequence.tokens.tobytes(), sequence.prompt_len, sequence.sampling)
        plan.admissions.append(admission)

    def _make_room(self, candidate: Sequence, claim: Claim, step: Step) -> bool:
        """Preempt one sequence of a lower priority, unless enough is on its way back already."""
        enough = claim.cost <= self.cache.pool.available + step.pages_due and bool(self._free_slots or self._leaving)
        if enough or not self.running or self.running[-1].order[0] <= candidate.order[0]:
            return False
        self._preempt_worst(step)
        return True

    def _advance(self, step: Step, until: int) -> None:
        if until > step.visited:
            start, step.visited = step.visited, until
            self._take_turns(step, step.queue[start:until])

    def _take_turns(self, step: Step, sequences: list[Sequence]) -> None:
        # A pipeline has a step in each stage, so each takes its part of the streams. A prompt can be in all of them.
        plan, most = step.plan, -(-len(self.running) // self._stages)
        for sequence in sequences:
            streams = len(plan.slots) - step.unfinished_prompts
            if not step.budget or sequence.state is not State.RUNNING or streams >= most:
                break
            if not sequence.begun:
                if sequence.filled_by or sequence.computed == sequence.goal:
                    continue
                self._begin(sequence, plan)
            start = sequence.scheduled
            gap = sequence.goal - start
            # The first stage of a pipeline cannot take a token from the last before the host has it.
            if gap <= 0 and (start + 1 >= sequence.max_len or self._stages > 1):
                continue
            count = 1 if gap <= 0 else min(gap, self._chunk_budget(sequence, step))
            if start + count > sequence.room and not (count := self._grow(sequence, count, step)):
                continue
            if gap <= 0:
                plan.tokens.append(~sequence.slot)
            else:
                self._score_prompt(sequence, start + count, plan)
                plan.tokens.extend(sequence.tokens[start : start + count])
                step.unfinished_prompts += count < gap
            step.budget -= count
            sequence.scheduled = start + count
            step.sequences.append(sequence)
            plan.slots.append(sequence.slot)
            plan.ends.append(start + count)
            plan.counts.append(count)

    def _chunk_budget(self, sequence: Sequence, step: Step) -> int:
        """A prompt leaves a token for each stream behind it."""
        if step.budget == 1 or sequence.goal - sequence.scheduled == 1:
            return 1
        if step.streams is None:
            step.streams = [other for other in step.queue if other.started]
        behind = len(step.streams) - bisect_right(step.streams, sequence.order, key=_ORDER)
        return max(step.budget - behind, 1)

    def _score_prompt(self, sequence: Sequence, end: int, plan: Plan) -> None:
        top, first, end = sequence.sampling.prompt_logprobs, sequence.scored, min(end, sequence.prompt_len - 1)
        if top is not None and first < end:
            targets = sequence.tokens[first + 1 : end + 1].tolist()
            plan.prompt_scoring.append(PromptScoring(len(plan.slots), first - sequence.scheduled, targets, top))
            sequence.scored = end

    def _grow(self, sequence: Sequence, count: int, step: Step) -> int:
        """Find pages for up to `count` more tokens. Only the first of them is worth a preemption."""
        cache, start = self.cache, sequence.scheduled
        if start == sequence.room and (needed := cache.growth(sequence)) > cache.pool.available:
            if not step.short_of_pages:
                step.short_of_pages = True
                step.pages_due += cache.passing(self.running)
            while needed > cache.pool.available + step.pages_due:
                if self._preempt_worst(step) is sequence:
                    return 0
            step.pages_due -= max(needed - cache.pool.available, 0)
        cache.grow(sequence, start + count, step.plan)
        return min(count, sequence.room - start)

    def _preempt_worst(self, step: Step) -> Sequence:
        victim = self.running[-1]
        if step.queue and step.queue[-1] is victim:
            step.queue.pop()  # it may be admitted again in this very step, and must not get two turns
        if step.streams and step.streams[-1] is victim:
            step.streams.pop()
        self.preempt(victim, step.now_sec)
        step.pages_due += self._leaving.get(victim, 0)
        return victim

    def _stop(self, sequence: Sequence, state: State, now_sec: float) -> None:
        del self.running[bisect_left(self.running, sequence.order, key=_ORDER)]
        sequence.state = state
        self._observer.on_stopping(sequence, now_sec)
        self._leaving[sequence] = self.cache.exclusive_pages(sequence)
        self.settle(sequence)
