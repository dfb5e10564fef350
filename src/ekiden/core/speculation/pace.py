"""What drafts cost, learned from the times of steps that only decode."""

from collections import defaultdict, deque
from statistics import median

# A plain step is timed again after this many steps, since histories grow.
_BASELINE_STEPS = 100
# What a draft for every sequence is taken to add to a step, until it has been timed.
_HOPED_COST = 0.02
_LEARNING_RATE = 0.2
# A cost that is not timed again halves in this many steps, so that one slow moment does not end drafting for good.
_HALF_LIFE_STEPS = 500


class Pace:
    def __init__(self) -> None:
        self._clock = 0  # in steps
        # By the number of sequences.
        self._plain_sec: defaultdict[int, deque[float]] = defaultdict(lambda: deque(maxlen=3))
        self._plain_at: dict[int, int] = {}
        # By the octaves of sequences and drafts: the cost of a draft, in plain steps, and when it was last timed.
        self._costs: dict[tuple[int, int], tuple[float, int]] = {}

    def record(self, sequences: int, drafts: int, seconds: float) -> None:
        self._clock += 1
        if not drafts:
            self._plain_sec[sequences].append(seconds)
            self._plain_at[sequences] = self._clock
        elif plain_sec := median(self._plain_sec[sequences]):
            known = self._cost(sequences, drafts.bit_length())
            cost = known + _LEARNING_RATE * (max(seconds / plain_sec - 1, 0) / drafts - known)
            self._costs[sequences.bit_length(), drafts.bit_length()] = cost, self._clock

    def best_count(self, sequences: int, chances: list[float]) -> int:
        """How many of these drafts, likeliest first, give the most tokens a second."""
        if self._clock - self._plain_at.get(sequences, -_BASELINE_STEPS) >= _BASELINE_STEPS:
            return 0
        costs = [self._cost(sequences, octave) for octave in range(len(chances).bit_length() + 1)]
        best, best_speed, tokens = 0, float(sequences), float(sequences)
        for count, chance in enumerate(chances, 1):
            tokens += chance
            if (speed := tokens / (1 + count * costs[count.bit_length()])) > best_speed:
                best, best_speed = count, speed
        return best

    def _cost(self, sequences: int, octave: int) -> float:
        hoped = _HOPED_COST / sequences
        cost, timed_at = self._costs.get((sequences.bit_length(), octave), (hoped, self._clock))
        return hoped + (cost - hoped) * float(0.5 ** ((self._clock - timed_at) / _HALF_LIFE_STEPS))
