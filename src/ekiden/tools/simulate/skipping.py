"""An engine that can leap over steps in which the same sequences only decode."""

from array import array

from ekiden.core.engine import Engine
from ekiden.core.plan import Plan
from ekiden.core.sequence import State

OUTPUT_TOKEN = 0  # that no prompt holds


class SkippingEngine(Engine):
    """Skipped steps are put before those in flight, which they equal but for their positions."""

    def skippable(self) -> int:
        """How many more steps would be planned like the latest if no message came. Ask right after planning it."""
        sequences = self._in_flight[-1].sequences
        if any(step.sequences != sequences or len(step.plan.tokens) > len(sequences) for step in self._in_flight):
            return 0
        if not all(
            one.started and one.state is State.RUNNING and one.computed + 1 == len(one.tokens) for one in sequences
        ):
            return 0
        # So that none of them ends, and none has to wait for a page.
        spare_blocks = self.cache.pool.available // (len(sequences) * len(self.cache.layout.windows))
        spare = spare_blocks * self.cache.block_size
        return min(min(one.max_len - 1, one.room + spare) - one.scheduled for one in sequences)

    def skip(self, steps: int) -> list[int]:
        """Returns the requests that have gained that many tokens. No update tells of those."""
        sequences, tokens, unused = self._in_flight[-1].sequences, array("i", [OUTPUT_TOKEN]) * steps, Plan()
        for step in self._in_flight:
            step.plan.ends = [end + steps for end in step.plan.ends]
        for sequence in sequences:
            sequence.tokens.extend(tokens)
            sequence.scheduled += steps
            self.cache.grow(sequence, sequence.scheduled, unused)
            self._advance(sequence, sequence.computed + steps)
        self._stats.steps += steps
        self._stats.generated_tokens += steps * len(sequences)
        return [sequence.id for sequence in sequences]
