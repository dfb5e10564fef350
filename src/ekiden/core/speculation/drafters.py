"""Sources of drafts, each of which learns how often it is right."""

from array import array
from itertools import accumulate
from operator import mul
from typing import NamedTuple, Protocol

from ekiden.core.pages import TOKEN_BYTES
from ekiden.core.sequence import Guess, Sequence

# The weight of one outcome in a running rate.
_LEARNING_RATE = 0.03
# The lengths of suffix to look for. Each search goes on from the hit before, so all together read the history once.
_SUFFIX_LENGTHS = (1, 2, 3, 4, 6, 8, 12, 16, 24)
_LONGEST_MATCH = 32
# What a model's rate drifts back to, so that it is tried again after a bad stretch.
_HOPED_RATE, _DRIFT = 0.8, 0.001


class Proposal(NamedTuple):
    tokens: list[int]
    chances: list[float]  # that each is accepted


class Drafter(Protocol):
    # Whether it keeps entries in the pages. Those of accepted drafts are written a step late.
    writes_pages: bool

    def propose(self, sequence: Sequence, most: int) -> Proposal:
        """What follows the sequence's last scheduled token, which a step in flight may still be sampling."""

    def learn(self, drafted: int, accepted: int) -> None: ...


class HistoryDrafter:
    """Guesses that what followed the longest repeated suffix will follow again."""

    writes_pages = False

    def __init__(self) -> None:
        # By whether a request samples, then by the length of a match: how often it goes on for one more token.
        self._rates = [[length / (length + 3) for length in range(_LONGEST_MATCH + 1)] for _ in range(2)]

    def propose(self, sequence: Sequence, most: int) -> Proposal:
        tokens, rates = sequence.tokens, self._rates[sequence.sampling.temperature > 0]
        if sequence.guess:
            _learn_from(sequence.guess, tokens, rates)
        source, matched = _longest_repeat(tokens)
        if not matched:
            sequence.guess = None
            return Proposal([], [])
        pending = sequence.scheduled - len(tokens)
        ahead = tokens[source : source + pending + most].tolist()
        guessed = (ahead * -(-(pending + most) // len(ahead)))[: pending + most]  # a short loop goes round again
        sequence.guess = Guess(len(tokens), matched, guessed)
        lengths = range(matched, matched + len(guessed))
        chances = list(accumulate((rates[min(length, _LONGEST_MATCH)] for length in lengths), mul))
        return Proposal(guessed[pending:], chances[pending:])

    def learn(self, drafted: int, accepted: int) -> None:
        """It learns from every guess instead, drafted or not."""


def _longest_repeat(tokens: "array[int]") -> tuple[int, int]:
    """Where the latest earlier copy of the longest repeated suffix ends, and its length."""
    history, end, matched = tokens.tobytes(), len(tokens) - 1, 0
    for length in _SUFFIX_LENGTHS:
        start, misplaced = divmod(history.rfind(history[-length * TOKEN_BYTES :], 0, end * TOKEN_BYTES), TOKEN_BYTES)
        if start < 0 or misplaced:
            break
        end, matched = start + length, length
    return end, matched


def _learn_from(guess: Guess, tokens: "array[int]", rates: list[float]) -> None:
    for length, (guessed, actual) in enumerate(
        zip(guess.tokens, tokens[guess.position :], strict=False), guess.matched
    ):
        at = min(length, _LONGEST_MATCH)
        rates[at] += _LEARNING_RATE * ((guessed == actual) - rates[at])
        if guessed != actual:
            return


class ModelDrafter:
    """The runner drafts with a second model, so a plan only keeps rows free for the tokens."""

    writes_pages = True

    def __init__(self, most: int) -> None:
        self._rates = [_HOPED_RATE] * most  # by depth, if the drafts before were right

    def propose(self, sequence: Sequence, most: int) -> Proposal:
        self._rates = [rate + _DRIFT * max(_HOPED_RATE - rate, 0) for rate in self._rates]
        return Proposal([0] * most, list(accumulate(self._rates[:most], mul)))

    def learn(self, drafted: int, accepted: int) -> None:
        for depth in range(min(drafted, accepted + 1)):
            self._rates[depth] += _LEARNING_RATE * ((depth < accepted) - self._rates[depth])
