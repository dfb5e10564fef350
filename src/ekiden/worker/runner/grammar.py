"""Which tokens a request's grammar allows next.

The answer is a function of the request's history alone, so it is the same after a preemption or on another worker.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from llguidance import LLMatcher
from torch import Tensor

from ekiden.core.messages import Sampling, Submit
from ekiden.worker.kernels.ops import Backend, Ints
from ekiden.worker.kernels.transfer import upload
from ekiden.worker.runner.vocabulary import Vocabulary


class Grammar:
    """One request's place in its grammar. It lasts as long as the request, through preemptions too."""

    def __init__(self, matcher: LLMatcher, vocabulary: Vocabulary, request: Submit) -> None:
        self.vocabulary, self._matcher = vocabulary, matcher
        self.length = request.prompt_len
        self.error: str | None = None  # once it is set, the masks mean nothing and the request must end
        self._may_stop_at = request.prompt_len + request.sampling.min_tokens
        self._stops = request.sampling.stop_token_ids
        # A stop token that is ordinary text is up to the grammar, like other text.
        self._ends = [token for token in self._stops if not vocabulary.is_text(token)]
        self.last_resorts = self._ends or [vocabulary.eos]  # for when the grammar can go no further
        for token in request.tokens[request.prompt_len :]:
            self.observe(token)

    def observe(self, token: int) -> None:
        self.length += 1
        if token >= 0 and token not in self.last_resorts and not self._matcher.consume_token(token):
            self._fail(explain(self._matcher))

    def fill(self, masks: Ints, drafts: Sequence[int] = ()) -> None:
        """Write the masks of the next `1 + len(drafts)` positions, and keep none of the drafts."""
        self._fill_row(masks[0], self._matcher, self.length)
        if self._matcher.is_error():
            self._fail(explain(self._matcher))
        if not masks[0].any():
            self._fail("it needs a token that the model does not have")
            masks[:] = -1
        elif drafts:
            masks[1:] = -1
            ahead = self._matcher.deep_copy()
            for row, token in enumerate(drafts, 1):
                if token in self.last_resorts or not _has(masks[row - 1], token) or not ahead.consume_token(token):
                    break
                self._fill_row(masks[row], ahead, self.length + row)

    def _fill_row(self, mask: Ints, matcher: LLMatcher, length: int) -> None:
        mask[:] = 0
        words = np.frombuffer(matcher.compute_bitmask(), np.int32)[: len(mask)]
        mask[: len(words)] = words
        mask[-1] &= self.vocabulary.last_word
        met = matcher.is_accepting() or matcher.is_stopped()
        guarded = {self.vocabulary.eos, *(self._stops if length < self._may_stop_at else self._ends)}
        wanted = [token for token in guarded if _has(mask, token) and not (met and token == self.vocabulary.eos)]
        _put(mask, guarded, False)
        if met and length >= self._may_stop_at:
            _put(mask, self._ends, True)
        if not mask.any():
            _put(mask, self.last_resorts if met else wanted, True)

    def _fail(self, cause: str) -> None:
        self.error = self.error or f"the grammar could not be followed: {cause}"


class Guided(Sampling, frozen=True, kw_only=True):
    """A request's sampling once its grammar is compiled. It never leaves the worker."""

    state: Grammar


def explain(matcher: LLMatcher) -> str:
    return matcher.get_error().removesuffix("<non-verbose/>").strip()[:500]


@contextmanager
def masked(
    ops: Backend[Any], logits: Tensor, grammars: Mapping[int, tuple[Grammar, Sequence[int]]], restored: Sequence[int]
) -> Iterator[None]:
    """Mask the rows from each key on: one, and one more for each draft. The rows in `restored` are then put back."""
    if not grammars:
        yield
        return
    rows = [first + ahead for first, (_, drafts) in grammars.items() for ahead in range(1 + len(drafts))]
    masks, at = np.empty((len(rows), -(-logits.shape[1] // 32)), np.int32), 0
    for grammar, drafts in grammars.values():
        grammar.fill(masks[at : at + 1 + len(drafts)], drafts)
        at += 1 + len(drafts)
    kept = upload(np.array(restored, np.int64), logits.device) if restored else None
    raw = None if kept is None else logits[kept]
    ops.mask(logits, np.array(rows, np.int32), masks)
    yield
    if raw is not None:
        logits[kept] = raw


def _has(mask: Ints, token: int) -> bool:
    return bool(mask[token >> 5] >> (token & 31) & 1)


def _put(mask: Ints, tokens: Sequence[int] | set[int], allowed: bool) -> None:
    words = mask.data.cast("B")
    for token in tokens:
        bit = 1 << (token & 7)
        words[token >> 3] = words[token >> 3] | bit if allowed else words[token >> 3] & ~bit
