"""From a step's hidden states to tokens and logprobs."""

from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from hashlib import blake2b
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from ekiden.core.messages import Sampling, Scored
from ekiden.core.plan import Admission, Plan, PromptScoring, StepResult
from ekiden.worker.kernels.ops import DRAW, Backend, Batch, Ints, Scores
from ekiden.worker.kernels.transfer import download, upload
from ekiden.worker.runner.grammar import Grammar, Guided, masked
from ekiden.worker.runner.penalties import Edits, edited, needs_edits, within_float32

# 2**64 over the golden ratio: successive positions get keys that are far apart in both halves.
_POSITION_STRIDE = np.uint64(0x9E3779B97F4A7C15)


# By entry: the tokens of its draft rows.
Drafts = Mapping[int, Sequence[int]]


@dataclass
class Sampled:
    """A step's results on their way to the host. A pick is a row that is sampled: an entry has one, and one a draft."""

    drafts: Drafts
    first_picks: list[int]  # by entry, then the number of picks
    tokens: list[Tensor] = field(default_factory=list)
    scores: list[tuple[dict[int, int], Scores]] = field(default_factory=list)  # with each pick's top
    prompt_scores: list[tuple[PromptScoring, Scores]] = field(default_factory=list)
    edits: dict[int, Edits] = field(default_factory=dict)  # of the entries whose token is a real one
    grammars: dict[int, Grammar] = field(default_factory=dict)  # likewise


class Sampler:
    def __init__(self, ops: Backend[Any], logits: Callable[[Ints], Tensor]) -> None:
        self._ops, self._logits = ops, logits
        self._vocab_size = ops.setup.spec.vocab_size
        # By slot.
        self._draws = np.zeros(ops.setup.max_sequences, DRAW)
        self._edits: dict[int, Edits] = {}
        self._grammars: dict[int, Grammar] = {}
        self._tops: dict[int, int] = {}

    def admit(self, admission: Admission) -> None:
        slot, sampling = admission.slot, admission.sampling
        self._draws[slot] = self._draw(sampling)
        self._edits.pop(slot, None)
        self._grammars.pop(slot, None)
        self._tops.pop(slot, None)
        if needs_edits(sampling):
            self._edits[slot] = Edits(admission)
        if isinstance(sampling, Guided):
            self._grammars[slot] = sampling.state
        if sampling.logprobs is not None:
            self._tops[slot] = sampling.logprobs

    def draws(self, slots: Ints, positions: Ints) -> NDArray[np.void]:
        """How to sample the tokens that follow these positions."""
        draws = self._draws.take(slots)
        draws["key"] += positions.astype(np.uint64) * _POSITION_STRIDE
        return draws

    def launch(self, plan: Plan, batch: Batch, drafts: Drafts) -> Sampled:
        """Call this once the step before has been read: penalties and grammars depend on its tokens."""
        rows, first_picks = batch.starts[1:] - 1, list(range(len(batch.starts)))
        if drafts:
            picks = [1 + len(drafts.get(entry, ())) for entry in range(len(rows))]
            first_picks = [0, *accumulate(picks)]
            rows = (np.arange(first_picks[-1]) + (batch.starts[1:] - first_picks[1:]).repeat(picks)).astype(np.int32)
        sampled = Sampled(drafts, first_picks)
        # A few rows of logits at a time, so that memory grows with neither the batch nor the prompt.
        size, start = self._ops.max_logit_rows, 0
        while start < len(plan.slots):
            end = bisect_right(first_picks, first_picks[start] + size) - 1
            self._sample(plan, batch, range(start, end), rows[first_picks[start] : first_picks[end]], sampled)
            start = end
        for scoring in plan.prompt_scoring:
            for first in range(0, len(scoring.targets), size):
                targets = np.array(scoring.targets[first : first + size], np.int32)
                rows = np.arange(len(targets), dtype=np.int32)
                logits = self._logits(rows + (batch.starts[scoring.entry] + scoring.skip + first))
                scores = self._score(logits, upload(targets, logits.device), rows, scoring.top)
                sampled.prompt_scores.append((scoring, scores))
        return sampled

    def read(self, sampled: Sampled) -> StepResult:
        tokens, firsts = [token for part in sampled.tokens for token in part.tolist()], sampled.first_picks
        scores: dict[int, Scored] = {}
        for tops, part in sampled.scores:
            scores.update(zip(tops, _unpack(part, list(tops.values())), strict=True))
        result = StepResult(tokens, scores)
        if sampled.drafts:
            result.tokens = [tokens[pick] for pick in firsts[:-1]]
            result.scores = {entry: scores[pick] for entry, pick in enumerate(firsts) if pick in scores}
        for entry, drafts in sampled.drafts.items():
            first, grammar = firsts[entry], sampled.grammars.get(entry)
            drafts = drafts[: grammar.followed_drafts] if grammar else drafts
            picks = range(first + 1, first + 1 + _count_right(drafts, tokens[first : firsts[entry + 1]]))
            result.following[entry] = [(tokens[pick], scores.get(pick)) for pick in picks]
        result.errors = {entry: grammar.error for entry, grammar in sampled.grammars.items() if grammar.error}
        observers: list[tuple[int, Edits | Grammar]] = [*sampled.edits.items(), *sampled.grammars.items()]
        for entry, observer in observers:
            if result.tokens[entry] >= 0:
                observer.observe(result.tokens[entry])
            for token, _ in result.following.get(entry, ()):
                observer.observe(token)
        for scoring, part in sampled.prompt_scores:
            result.prompt_scores.setdefault(scoring.entry, []).extend(_unpack(part, [scoring.top] * len(part.ids)))
        return result

    def _sample(self, plan: Plan, batch: Batch, entries: range, rows: Ints, sampled: Sampled) -> None:
        slots, first_pick = batch.slots[rows], sampled.first_picks[entries.start]
        # All by row of the logits.
        edits: dict[int, Edits] = {}
        grammars: dict[int, tuple[Grammar, Sequence[int]]] = {}
        tops: dict[int, int] = {}
        logits = self._logits(rows)
        for entry in entries if self._edits or self._grammars or self._tops else ():
            slot, row, drafts = (
                plan.slots[entry],
                sampled.first_picks[entry] - first_pick,
                sampled.drafts.get(entry, ()),
            )
            length = plan.ends[entry] - len(drafts)
            if slot in self._edits and self._edits[slot].length == length:
                sampled.edits[entry] = self._edits[slot]
                edits.update(enumerate(self._edits[slot].ahead(drafts), row))
            if slot in self._grammars and self._grammars[slot].length == length:
                sampled.grammars[entry] = self._grammars[slot]
                grammars[row] = self._grammars[slot], drafts
            if slot in self._tops:
                tops.update(dict.fromkeys(range(row, row + 1 + len(drafts)), self._tops[slot]))
        with edited(logits, edits), masked(self._ops, logits, grammars, restored=list(tops)):
            tokens = self._ops.sample(logits, self.draws(slots, batch.positions[rows]), slots)
        sampled.tokens.append(self._ops.tokens_on_host(tokens))
        if tops:
            scores = self._score(logits, tokens, np.array(list(tops), np.int32), max(tops.values()))
            sampled.scores.append(({first_pick + row: top for row, top in tops.items()}, scores))

    def _score(self, logits: Tensor, tokens: Tensor, rows: Ints, top: int) -> Scores:
        return Scores(*map(download, self._ops.score(logits, tokens, rows, min(top, self._vocab_size))))

    def _draw(self, sampling: Sampling) -> tuple[int, float, float, float, int]:
        key = int.from_bytes(blake2b(sampling.seed.to_bytes(8), digest_size=8).digest())
        temperature = within_float32(sampling.temperature) if sampling.temperature > 0 else 0.0
        top_k = sampling.top_k if 0 < sampling.top_k < self._vocab_size else 0
        return key, temperature, within_float32(sampling.top_p), sampling.min_p, top_k


def _count_right(drafts: Sequence[int], drawn: list[int]) -> int:
    """How many drafts in a row equal what was drawn. One that leads to NaN is left for the next step to find so."""
    for count, draft in enumerate(drafts):
        if draft != drawn[count] or drawn[count + 1] < 0:
            return count
    return len(drafts)


def _unpack(scores: Scores, tops: list[int]) -> list[Scored]:
    return [
        Scored(logprobs[0], ids[0], ids[1 : top + 1], logprobs[1 : top + 1])
        for logprobs, ids, top in zip(scores.logprobs.tolist(), scores.ids.tolist(), tops, strict=True)
    ]
