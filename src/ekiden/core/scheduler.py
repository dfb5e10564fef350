"""Who computes what in the next step.

There are no prefill and decode phases. A step spends its token budget, best sequence first, on the gap between the
tokens that a sequence has and the tokens whose KV it has. Under pressure the worst sequence is preempted.
"""

from bisect import bisect_left, insort
from dataclasses import dataclass, field
from heapq import heappop, heappush
from operator import attrgetter

from ekiden.core.config import Options
from ekiden.core.kv_cache import Claim, KvCache
from ekiden.core.messages import Stats
from ekiden.core.plan import PENDING_TOKEN, Admission, Plan, PromptScoring
from ekiden.core.sequence import Sequence, State

_ORDER = attrgetter("order")


@dataclass(slots=True)
class Step:
    budget: int
    pages_due: int  # that steps in flight will give back, and that no one is waiting for yet
    plan: Plan = field(default_factory=Plan)
    sequences: list[Sequence] = field(default_factory=list)  # by entry of the plan
    visited: int = 0  # running sequences that have had their turn
    short_of_pages: bool = False


class Scheduler:
    def __init__(self, options: Options, cache: KvCache, stats: Stats) -> None:
        self.running: list[Sequence] = []  # best first
        self._options, self._cache, self._stats = options, cache, stats
        self._waiting: list[tuple[tuple[float, int], Sequence]] = []  # a heap; ended ones leave as they surface
        self._leaving: dict[Sequence, int] = {}  # stopped with a step in flight, and the pages that each will free
        self._free_slots = list(reversed(range(options.max_batch_size)))

    def add(self, sequence: Sequence) -> None:
        sequence.state = State.WAITING
        heappush(self._waiting, (sequence.order, sequence))

    def end(self, sequence: Sequence) -> None:
        if sequence.state is State.RUNNING:
            self._stop(sequence, State.ENDED)
        else:
            sequence.state = State.ENDED

    def settle(self, sequence: Sequence) -> None:
        """Take back what a stopped sequence holds, unless a step in flight may still write there."""
        if sequence.in_flight or self._leaving.pop(sequence, None) is None:
            return
        self._cache.detach(sequence)
        self._free_slots.append(sequence.slot)
        if sequence.state is State.PREEMPTED:
            self.add(sequence)

    def schedule(self, now_sec: float) -> Step | None:
        step = Step(self._options.max_num_tokens, sum(self._leaving.values()))
        postponed: list[Sequence] = []
        while self._waiting and len(postponed) < self._options.max_batch_size:
            candidate = self._waiting[0][1]
            if candidate.state is State.ENDED:
                heappop(self._waiting)
                continue
            self._advance(step, bisect_left(self.running, candidate.order, key=_ORDER))
            if step.short_of_pages or not self._fits_budget(candidate, step.budget):
                break
            claim = self._cache.claim(candidate)
            if claim.premature:
                postponed.append(heappop(self._waiting)[1])
            elif self._free_slots and claim.cost <= self._cache.pool.available:
                heappop(self._waiting)
                self._admit(candidate, claim, step.plan, now_sec)
            elif not self._make_room(candidate, claim, step):
                break
        self._advance(step, len(self.running))
        for sequence in postponed:
            self.add(sequence)
        return step if step.sequences else None

    def _fits_budget(self, sequence: Sequence, budget: int) -> bool:
        # Even with chunking off, a preempted sequence may have outgrown a step.
        may_chunk = self._options.enable_chunked_prefill or len(sequence.tokens) > self._options.max_num_tokens
        return budget >= (1 if may_chunk else len(sequence.tokens))

    def _admit(self, sequence: Sequence, claim: Claim, plan: Plan, now_sec: float) -> None:
        sequence.state, sequence.slot = State.RUNNING, self._free_slots.pop()
        insort(self.running, sequence, key=_ORDER)
        self._cache.attach(sequence, claim, plan)
        plan.admissions.append(
            Admission(sequence.slot, sequence.tokens.tobytes(), sequence.prompt_len, sequence.sampling)
        )
        if sequence.admitted_sec is None:
            sequence.admitted_sec, sequence.cached_tokens = now_sec, min(sequence.computed, sequence.prompt_len)
            self._stats.reused_tokens += sequence.cached_tokens

    def _make_room(self, candidate: Sequence, claim: Claim, step: Step) -> bool:
        """Preempt one sequence of a lower priority, unless enough is on its way back already."""
        enough = claim.cost <= self._cache.pool.available + step.pages_due and bool(self._free_slots or self._leaving)
        if enough or not self.running or self.running[-1].order[0] <= candidate.order[0]:
            return False
        self._preempt_worst(step)
        return True

    def _advance(self, step: Step, until: int) -> None:
        """Give the running sequences before index `until` their turn."""
        plan, running, block_size = step.plan, self.running, self._cache.block_size
        for sequence in running[step.visited : until]:
            if not step.budget or sequence.state is not State.RUNNING:
                break
            step.visited += 1
            start = sequence.scheduled
            gap = len(sequence.tokens) - start
            if gap <= 0 and start + 1 >= sequence.max_len:
                continue
            # Admission made room for all known tokens, so only a new one can need a page.
            if start == len(sequence.pages) * block_size and not self._grow(sequence, step):
                continue
            count = 1
            if gap <= 0:
                plan.tokens.append(PENDING_TOKEN)
            else:
                count = min(gap, step.budget)
                self._score_prompt(sequence, start + count, plan)
                plan.tokens.extend(sequence.tokens[start : start + count])
            step.budget -= count
            sequence.scheduled = start + count
            step.sequences.append(sequence)
            plan.slots.append(sequence.slot)
            plan.ends.append(start + count)
            plan.counts.append(count)

    def _score_prompt(self, sequence: Sequence, end: int, plan: Plan) -> None:
        top, first, end = sequence.sampling.prompt_logprobs, sequence.scored, min(end, sequence.prompt_len - 1)
        if top is not None and first < end:
            first_row = len(plan.tokens) + first - sequence.scheduled
            targets = sequence.tokens[first + 1 : end + 1].tolist()
            plan.prompt_scoring.append(PromptScoring(len(plan.slots), first_row, targets, top))
            sequence.scored = end

    def _grow(self, sequence: Sequence, step: Step) -> bool:
        pool = self._cache.pool
        step.short_of_pages |= not pool.available
        while not pool.available and not step.pages_due:
            if self._preempt_worst(step) is sequence:
                return False
        if not pool.available:
            step.pages_due -= 1
            return False
        self._cache.grow(sequence, step.plan)
        return True

    def _preempt_worst(self, step: Step) -> Sequence:
        victim = self.running[-1]
        self._stop(victim, State.PREEMPTED)
        step.pages_due += self._leaving.get(victim, 0)
        self._stats.preemptions += 1
        return victim

    def _stop(self, sequence: Sequence, state: State) -> None:
        del self.running[bisect_left(self.running, sequence.order, key=_ORDER)]
        sequence.state = state
        self._leaving[sequence] = self._cache.exclusive_pages(sequence)
        self.settle(sequence)
