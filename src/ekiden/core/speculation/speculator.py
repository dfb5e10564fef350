"""Adds drafts to a planned step, with the tokens and pages that it has left."""

from collections import Counter
from itertools import accumulate

from ekiden.core.config import Options
from ekiden.core.kv_cache import KvCache
from ekiden.core.scheduler import Step
from ekiden.core.speculation import draft_length
from ekiden.core.speculation.drafters import Drafter, HistoryDrafter, ModelDrafter, Proposal
from ekiden.core.speculation.pace import Pace

# Past this, a step has no arithmetic to spare on any device, and even looking for drafts would cost.
MOST_SEQUENCES = 64
_LEAST_CHANCE = 0.08


class Speculator:
    def __init__(self, options: Options, cache: KvCache) -> None:
        config = options.speculative_config
        self._most, self._adaptive, self._cache = draft_length(config), config.adaptive, cache
        self.drafter: Drafter = ModelDrafter(self._most) if config.speculative_model else HistoryDrafter()
        self._pace = Pace()

    def extend(self, step: Step) -> None:
        if self._adaptive and not _is_timed(step):
            return
        proposals = {
            entry: proposal for entry in range(len(step.sequences)) if (proposal := self._propose(step, entry))
        }
        ranked = sorted(
            ((chance, entry) for entry, proposal in proposals.items() for chance in proposal.chances), reverse=True
        )[: step.budget]
        if self._adaptive:
            chances = [chance for chance, _ in ranked if chance >= _LEAST_CHANCE]
            del ranked[self._pace.best_count(len(step.sequences), chances) if chances else 0 :]
        plan, end_rows = step.plan, list(accumulate(step.plan.counts))
        for entry, wanted in sorted(Counter(entry for _, entry in ranked).items(), reverse=True):
            sequence = step.sequences[entry]
            if not step.short_of_pages:
                self._cache.grow(sequence, sequence.scheduled + wanted, plan)
            if count := min(wanted, sequence.room - sequence.scheduled):
                plan.tokens[end_rows[entry] : end_rows[entry]] = proposals[entry].tokens[:count]
                plan.drafts[entry] = count
                plan.counts[entry] += count
                plan.ends[entry] = sequence.scheduled = sequence.scheduled + count

    def time(self, step: Step, seconds: float) -> None:
        if self._adaptive and _is_timed(step):
            self._pace.record(len(step.sequences), sum(step.plan.drafts.values()), seconds)

    def _propose(self, step: Step, entry: int) -> Proposal | None:
        sequence = step.sequences[entry]
        most = min(self._most, sequence.max_len - 1 - sequence.scheduled)
        # The very first token gives a drafter nothing to go on.
        decodes = step.plan.counts[entry] == 1 and sequence.scheduled >= max(len(sequence.tokens), 2)
        return self.drafter.propose(sequence, most) if decodes and most > 0 and sequence.may_draft else None


def _is_timed(step: Step) -> bool:
    """Whether it only decodes, and for few enough sequences."""
    plan = step.plan
    return len(plan.slots) <= MOST_SEQUENCES and len(plan.tokens) == len(plan.slots) + sum(plan.drafts.values())
