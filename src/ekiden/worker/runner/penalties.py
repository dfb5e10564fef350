"""Penalties, bias and `min_tokens`, as one sparse edit of a row of logits.

The edit is a function of the request's history alone, so it is the same after a preemption or on another worker.
"""

from array import array
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import copy

import numpy as np
import torch
from torch import Tensor

from ekiden.core.messages import Sampling
from ekiden.core.plan import Admission
from ekiden.worker.kernels.transfer import upload


def within_float32(factor: float) -> float:
    """Clamp a positive factor to where scaling a logit by it, or by its inverse, stays finite."""
    return min(max(factor, 1e-20), 1e20)


def needs_edits(sampling: Sampling) -> bool:
    penalized = sampling.repetition_penalty != 1 or sampling.presence_penalty or sampling.frequency_penalty
    return bool(penalized or sampling.logit_bias or (sampling.min_tokens and sampling.stop_token_ids))


class Edits:
    """The logit of `tokens[i]` is made less likely by the factor `scales[i]`, then moved by `offsets[i]`."""

    def __init__(self, admission: Admission) -> None:
        history = array("i", admission.tokens)
        self.length = len(history)
        self._sampling = sampling = admission.sampling
        self._may_stop_at = admission.prompt_len + sampling.min_tokens
        self._bias = dict(sampling.logit_bias)
        self._stops = frozenset(sampling.stop_token_ids)
        self._scale = within_float32(sampling.repetition_penalty)
        self._counts = Counter(history[admission.prompt_len :])
        seen = dict.fromkeys(history if self._scale != 1 else ())
        self._index = {token: index for index, token in enumerate(seen)}
        self.tokens = array("i", seen)
        self.scales = array("f", [self._scale]) * len(seen)
        self.offsets = array("f", [0.0]) * len(seen)
        for token in (*self._counts, *self._bias, *self._stops):
            self._refresh(token)

    def observe(self, token: int) -> None:
        self.length += 1
        self._counts[token] += 1
        self._refresh(token)
        if self.length == self._may_stop_at:
            for stop in self._stops:
                self._refresh(stop)

    def ahead(self, drafts: Sequence[int]) -> list["Edits"]:
        """The edits now, and as they would be after each draft."""
        states = [self]
        for token in drafts:
            state = copy(states[-1])
            for name in ("_counts", "_index", "tokens", "scales", "offsets"):
                setattr(state, name, copy(getattr(state, name)))
            state.observe(token)
            states.append(state)
        return states

    def _refresh(self, token: int) -> None:
        index = self._index.setdefault(token, len(self.tokens))
        if index == len(self.tokens):
            self.tokens.append(token)
            self.scales.append(1.0)
            self.offsets.append(0.0)
        offset = self._bias.get(token, 0.0)
        if count := self._counts[token]:
            self.scales[index] = self._scale
            offset -= self._sampling.presence_penalty + self._sampling.frequency_penalty * count
        banned = self.length < self._may_stop_at and token in self._stops
        self.offsets[index] = -np.inf if banned else offset


@contextmanager
def edited(logits: Tensor, edits: dict[int, Edits]) -> Iterator[None]:
    """Apply each row's edits, and undo them afterwards: logprobs are of the raw distribution."""
    if not edits:
        yield
        return
    rows = np.repeat(np.array(list(edits), np.int32), [len(row.tokens) for row in edits.values()])
    columns = zip(*((row.tokens, row.scales, row.offsets) for row in edits.values()), strict=True)
    packed = bytearray().join([rows.data, *(part for column in columns for part in column)])
    words = upload(np.frombuffer(packed, np.int32).reshape(4, -1), logits.device)
    at, (scales, offsets) = (words[0], words[1]), words[2:].view(torch.float32)
    raw = logits[at]
    logits[at] = torch.where(raw > 0, raw / scales, raw * scales) + offsets
    yield
    logits[at] = raw
