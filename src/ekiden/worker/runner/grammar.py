"""Which tokens a request's grammar allows next.

The answer is a function of the request's history alone, so it is the same after a preemption or on another worker.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from llguidance import LLMatcher
from msgspec import structs
from torch import Tensor

from ekiden.core.messages import Sampling, Submit
from ekiden.worker.grammars.vocabulary import Compiled, explain
from ekiden.worker.kernels.ops import Backend
from ekiden.worker.kernels.transfer import upload


class Grammar:
    """One request's place in its grammar. It lasts as long as the request, through preemptions too."""

    def __init__(self, compiled: Compiled, request: Submit) -> None:
        self._compiled, self._vocabulary = compiled, compiled.vocabulary
        self.length = len(request.tokens)
        self.error: str | None = None  # once it is set, the masks mean nothing and the request must end
        self._output = request.tokens[request.prompt_len :]
        self._may_stop_at = request.prompt_len + request.sampling.min_tokens
        self._stops = request.sampling.stop_token_ids
        # A stop token that is ordinary text is up to the grammar, like other text.
        self._ends = [token for token in self._stops if token >= 0 and not self._vocabulary.is_text(token)]
        self.last_resorts = self._ends or [self._vocabulary.eos]  # for when the grammar can go no further
        self._start_over()

    def observe(self, token: int) -> None:
        self.length += 1
        if token >= 0 and token not in self.last_resorts:
            self._output.append(token)

    def masks(self, drafts: Sequence[int] = ()) -> list[bytearray]:
        """For the next `1 + len(drafts)` positions. None is empty, and no draft is kept."""
        masks = [self._next_mask()]
        if drafts and not self.error:
            ahead = self._matcher.deep_copy()
            for token in drafts:
                if token in self.last_resorts or not _has(masks[-1], token) or not ahead.consume_token(token):
                    break
                mask = self._mask(ahead, self.length + len(masks))
                if mask is None:
                    break
                masks.append(mask)
        return masks + masks[-1:] * (1 + len(drafts) - len(masks))

    def _start_over(self) -> None:
        self._matcher, self._renewals, self._consumed = self._compiled.copy(), self._compiled.renewals, 0

    def _next_mask(self) -> bytearray:
        mask = None if self.error else self._catch_up()
        # Another request may have spoilt the lexer. The fault is this one's only if it recurs on an unused one.
        renewed = False
        while mask is None and not self.error:
            if renewed or not self._matcher.is_error():
                cause = explain(self._matcher) or "it needs a token that the model does not have"
                self.error = f"the grammar could not be followed: {cause}"
                break
            if renewed := self._renewals == self._compiled.renewals:
                self._compiled.renew()
            self._start_over()
            mask = self._catch_up()
        return mask or self._only(self.last_resorts)

    def _catch_up(self) -> bytearray | None:
        if self._consumed < len(self._output):
            self._matcher.consume_tokens(self._output[self._consumed :])
            self._consumed = len(self._output)
        return self._mask(self._matcher, self.length)

    def _mask(self, matcher: LLMatcher, length: int) -> bytearray | None:
        """None if no token can follow."""
        mask, eos = self._vocabulary.mask(matcher), self._vocabulary.eos
        met, early = _has(mask, eos) and matcher.is_accepting(), length < self._may_stop_at
        if matcher.is_error():
            return None
        barred = [token for token in (eos, *(self._stops if early else self._ends)) if _has(mask, token)]
        _put(mask, barred, False)
        if met and not early:
            _put(mask, self._ends, True)
        if mask != self._vocabulary.empty_mask:
            return mask
        # A stop token that is barred is still better than none.
        return self._only(self.last_resorts if met else barred) if barred else None

    def _only(self, tokens: Iterable[int]) -> bytearray:
        mask = bytearray(self._vocabulary.empty_mask)
        _put(mask, tokens, True)
        return mask


class Guided(Sampling, frozen=True, kw_only=True):
    """A request's sampling once its grammar is compiled. It never leaves the worker."""

    state: Grammar


def guide(request: Submit, compiled: Compiled) -> Submit:
    state, sampling = Grammar(compiled, request), request.sampling
    # The grammar takes over `min_tokens`, as only it knows when nothing but a stop token is left.
    changes = {"min_tokens": 0, "stop_token_ids": tuple({*sampling.stop_token_ids, *state.last_resorts})}
    return structs.replace(request, sampling=Guided(**structs.asdict(sampling) | changes, state=state))


@contextmanager
def masked(
    ops: Backend[Any], logits: Tensor, grammars: Mapping[int, tuple[Grammar, Sequence[int]]], restored: Sequence[int]
) -> Iterator[None]:
    """Mask the rows from each key on: one, and one more for each draft. The rows in `restored` are then put back."""
    if not grammars:
        yield
        return
    rows = [first + ahead for first, (_, drafts) in grammars.items() for ahead in range(1 + len(drafts))]
    masks = bytearray().join([mask for grammar, drafts in grammars.values() for mask in grammar.masks(drafts)])
    kept = upload(np.array(restored, np.int64), logits.device) if restored else None
    raw = None if kept is None else logits[kept]
    ops.mask(logits, np.array(rows, np.int32), np.frombuffer(masks, np.int32).reshape(len(rows), -1))
    yield
    if raw is not None:
        logits[kept] = raw


def _has(mask: bytearray, token: int) -> bool:
    return bool(mask[token >> 3] >> (token & 7) & 1)


def _put(mask: bytearray, tokens: Iterable[int], allowed: bool) -> None:
    for token in tokens:
        bit = 1 << (token & 7)
        mask[token >> 3] = mask[token >> 3] | bit if allowed else mask[token >> 3] & ~bit
