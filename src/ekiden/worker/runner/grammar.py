"""Which tokens a request's grammar allows next.

The answer is a function of the request's history alone, so it is the same after a preemption or on another worker.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import accumulate
from typing import Any

import numpy as np
from llguidance import LLMatcher
from msgspec import structs
from torch import Tensor

from ekiden.core.messages import Sampling, Submit
from ekiden.worker.grammars.vocabulary import Compiled, explain
from ekiden.worker.kernels.ops import Backend, Ints
from ekiden.worker.kernels.transfer import upload


class Grammar:
    """One request's place in its grammar. It lasts as long as the request, through preemptions too."""

    def __init__(self, compiled: Compiled, request: Submit) -> None:
        self.compiled, self.vocabulary = compiled, compiled.vocabulary
        self.length = len(request.tokens)
        self.error: str | None = None  # once it is set, the masks mean nothing and the request must end
        self.followed_drafts = 0  # of the latest; the masks after more than these are only filler
        self._output = request.tokens[request.prompt_len :]
        self._may_stop_at = request.prompt_len + request.sampling.min_tokens
        self._stops = request.sampling.stop_token_ids
        # A stop token that is ordinary text is up to the grammar, like other text.
        self._ends = [token for token in self._stops if token >= 0 and not self.vocabulary.is_text(token)]
        self.last_resorts = self._ends or [self.vocabulary.eos]  # for when the grammar can go no further
        self._matcher, self._renewals = compiled.copy(), compiled.renewals
        self._consumed = 0  # tokens of the output that the matcher has had

    def observe(self, token: int) -> None:
        self.length += 1
        if token >= 0 and token not in self.last_resorts:
            self._output.append(token)

    def catch_up(self) -> LLMatcher:
        if self._consumed < len(self._output):
            self._matcher.consume_tokens(self._output[self._consumed :])
            self._consumed = len(self._output)
        return self._matcher

    def finish(self, masks: Ints, drafts: Sequence[int]) -> None:
        """The first row comes as llguidance gave it. Settle it, and write a row for what follows each draft."""
        if not self._settle(masks[0], self._matcher, self.length):
            self._recover(masks[:1])
        if drafts:
            ahead, row = self._matcher.deep_copy(), 1
            for token in drafts:
                if self.error or token in self.last_resorts or not _has(masks[row - 1], token):
                    break
                if not (ahead.consume_token(token) and self._compute(masks[row : row + 1], ahead, self.length + row)):
                    break
                row += 1
            masks[row:] = masks[row - 1]
            self.followed_drafts = row - 1

    def _recover(self, masks: Ints) -> None:
        """Another request may have spoilt the lexer. The fault is this one's only if it recurs on an unused one."""
        renewed = False
        while self._matcher.is_error() and not (renewed or self.error):
            if renewed := self._renewals == self.compiled.renewals:
                self.compiled.renew()
            self._matcher, self._renewals, self._consumed = self.compiled.copy(), self.compiled.renewals, 0
            if self._compute(masks, self.catch_up(), self.length):
                return
        cause = explain(self._matcher) or "it needs a token that the model does not have"
        self.error = f"the grammar could not be followed: {cause}"
        _put(masks[0], self.last_resorts, True)

    def _compute(self, masks: Ints, matcher: LLMatcher, length: int) -> bool:
        self.vocabulary.fill(masks, [(matcher, 0)])
        return self._settle(masks[0], matcher, length)

    def _settle(self, mask: Ints, matcher: LLMatcher, length: int) -> bool:
        """Put the request's stop tokens in the place of llguidance's, and say whether any token can follow."""
        eos, early = self.vocabulary.eos, length < self._may_stop_at
        if matcher.is_error():
            return False
        barred = [token for token in {eos, *(self._stops if early else self._ends)} if _has(mask, token)]
        if not barred:
            return not self.vocabulary.has_surplus or bool(mask.any())
        met = matcher.is_accepting()
        _put(mask, barred, False)
        if met and not early:
            _put(mask, self._ends, True)
        if not mask.any():  # a stop token that is barred is still better than none
            _put(mask, self.last_resorts if met else barred, True)
        return True


class Guided(Sampling, frozen=True, kw_only=True):
    """A request's sampling once its grammar is compiled. It never leaves the worker."""

    state: Grammar


def guide(request: Submit, compiled: Compiled) -> Submit:
    state, sampling = Grammar(compiled, request), request.sampling
    stops = tuple({*sampling.stop_token_ids, *state.last_resorts})
    # The grammar takes over `min_tokens`, as only it knows when nothing but a stop token is left.
    sampling = structs.replace(sampling, min_tokens=0, stop_token_ids=stops)
    return structs.replace(request, sampling=Guided(**structs.asdict(sampling), state=state))


def next_masks(grammars: Collection[tuple[Grammar, Sequence[int]]]) -> Ints:
    """A row for each grammar, and one more for each of its drafts. No row is empty, and no draft is kept."""
    vocabulary = next(iter(grammars))[0].vocabulary
    starts = list(accumulate((1 + len(drafts) for _, drafts in grammars), initial=0))
    masks = np.empty((starts.pop(), vocabulary.words), np.int32)
    # Each thread takes a run of the list, and would wait for any other that is using the same lexer.
    rows = sorted(zip(grammars, starts, strict=True), key=lambda entry: id(entry[0][0].compiled))
    vocabulary.fill(masks, [(grammar.catch_up(), row) for (grammar, _), row in rows])
    for (grammar, drafts), row in zip(grammars, starts, strict=True):
        grammar.finish(masks[row : row + 1 + len(drafts)], drafts)
    return masks


@contextmanager
def masked(
    ops: Backend[Any], logits: Tensor, grammars: Mapping[int, tuple[Grammar, Sequence[int]]], restored: Sequence[int]
) -> Iterator[None]:
    """Mask the rows from each key on: one, and one more for each draft. The rows in `restored` are then put back."""
    if not grammars:
        yield
        return
    rows = [first + ahead for first, (_, drafts) in grammars.items() for ahead in range(1 + len(drafts))]
    masks = next_masks(grammars.values())
    kept = upload(np.array(restored, np.int64), logits.device) if restored else None
    raw = None if kept is None else logits[kept]
    ops.mask(logits, np.array(rows, np.int32), masks)
    yield
    if raw is not None:
        logits[kept] = raw


def _has(mask: Ints, token: int) -> bool:
    return bool(mask.item(token >> 5) >> (token & 31) & 1)


def _put(mask: Ints, tokens: Iterable[int], allowed: bool) -> None:
    octets = mask.data.cast("B")
    for token in tokens:
        bit = 1 << (token & 7)
        octets[token >> 3] = octets[token >> 3] | bit if allowed else octets[token >> 3] & ~bit
