"""From a step's hidden states to tokens and logprobs."""

from dataclasses import dataclass, field
from hashlib import blake2b
from typing import Any

import numpy as np
from torch import Tensor

from ekiden.core.messages import Sampling, Scored
from ekiden.core.plan import Admission, Plan, PromptScoring, StepResult
from ekiden.worker.kernels.ops import DRAW, Batch, Ints, Scores
from ekiden.worker.kernels.transfer import download, upload
from ekiden.worker.model.decoder import Decoder
from ekiden.worker.runner.grammar import Grammar, Guided, masked
from ekiden.worker.runner.penalties import Edits, edited, needs_edits, within_float32

# 2**64 over the golden ratio: successive positions get keys that are far apart in both halves.
_POSITION_STRIDE = np.uint64(0x9E3779B97F4A7C15)


@dataclass
class Sampled:
    """A step's results on their way to the host."""

    tokens: list[Tensor] = field(default_factory=list)
    scores: list[tuple[list[int], list[int], Scores]] = field(default_factory=list)  # entries, and each one's top
    prompt_scores: list[tuple[PromptScoring, Scores]] = field(default_factory=list)
    observers: list[tuple[int, Edits]] = field(default_factory=list)  # entries whose token is a real one
    grammars: list[tuple[int, Grammar]] = field(default_factory=list)  # likewise


class Sampler:
    def __init__(self, decoder: Decoder[Any]) -> None:
        self._decoder, self._ops = decoder, decoder.ops
        self._vocab_size = decoder.ops.setup.spec.vocab_size
        # By slot.
        self._draws = np.zeros(decoder.ops.setup.max_sequences, DRAW)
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

    def launch(self, plan: Plan, batch: Batch) -> Sampled:
        """Call this once the step before has been read: penalties and grammars depend on its tokens."""
        sampled = Sampled()
        # A few rows of logits at a time, so that memory grows with neither the batch nor the prompt.
        size = self._ops.max_logit_rows
        last_rows = batch.starts[1:] - 1
        for first in range(0, len(last_rows), size):
            self._sample(plan, batch, first, last_rows[first : first + size], sampled)
        for scoring in plan.prompt_scoring:
            for first in range(0, len(scoring.targets), size):
                targets = np.array(scoring.targets[first : first + size], np.int32)
                rows = np.arange(len(targets), dtype=np.int32)
                logits = self._logits(rows + (batch.starts[scoring.entry] + scoring.skip + first))
                scores = self._score(logits, upload(targets, logits.device), rows, scoring.top)
                sampled.prompt_scores.append((scoring, scores))
        return sampled

    def read(self, sampled: Sampled) -> StepResult:
        result = StepResult([token for part in sampled.tokens for token in part.tolist()])
        for entry, edits in sampled.observers:
            edits.observe(max(result.tokens[entry], 0))
        for entry, grammar in sampled.grammars:
            if grammar.error:
                result.errors[entry] = grammar.error
            grammar.observe(result.tokens[entry])
        for entries, tops, scores in sampled.scores:
            result.scores.update(zip(entries, _unpack(scores, tops), strict=True))
        for scoring, scores in sampled.prompt_scores:
            result.prompt_scores.setdefault(scoring.entry, []).extend(_unpack(scores, [scoring.top] * len(scores.ids)))
        return result

    def _sample(self, plan: Plan, batch: Batch, first: int, rows: Ints, sampled: Sampled) -> None:
        slots = batch.slots[rows]
        draws = self._draws[slots]
        draws["key"] += batch.positions[rows].astype(np.uint64) * _POSITION_STRIDE
        listed = plan.slots[first : first + len(rows)] if self._edits or self._grammars or self._tops else []
        edits = {
            row: self._edits[slot]
            for row, slot in enumerate(listed)
            if slot in self._edits and self._edits[slot].length == plan.ends[first + row]
        }
        sampled.observers += [(first + row, row_edits) for row, row_edits in edits.items()]
        grammars = {
            row: self._grammars[slot]
            for row, slot in enumerate(listed)
            if slot in self._grammars and self._grammars[slot].length == plan.ends[first + row]
        }
        sampled.grammars += [(first + row, grammar) for row, grammar in grammars.items()]
        tops = {row: self._tops[slot] for row, slot in enumerate(listed) if slot in self._tops}
        logits = self._logits(rows)
        undrafted = {row: (grammar, ()) for row, grammar in grammars.items()}
        with edited(logits, edits), masked(self._ops, logits, undrafted, restored=list(tops.keys() & grammars)):
            tokens = self._ops.sample(logits, draws, slots)
        sampled.tokens.append(download(tokens))
        if tops:
            scores = self._score(logits, tokens, np.array(list(tops), np.int32), max(tops.values()))
            sampled.scores.append(([first + row for row in tops], list(tops.values()), scores))

    def _logits(self, rows: Ints) -> Tensor:
        return self._ops.logits(self._decoder.hidden, rows)

    def _score(self, logits: Tensor, tokens: Tensor, rows: Ints, top: int) -> Scores:
        return Scores(*map(download, self._ops.score(logits, tokens, rows, min(top, self._vocab_size))))

    def _draw(self, sampling: Sampling) -> tuple[int, float, float, float, int]:
        key = int.from_bytes(blake2b(sampling.seed.to_bytes(8), digest_size=8).digest())
        temperature = within_float32(sampling.temperature) if sampling.temperature > 0 else 0.0
        top_k = sampling.top_k if 0 < sampling.top_k < self._vocab_size else 0
        return key, temperature, within_float32(sampling.top_p), sampling.min_p, top_k


def _unpack(scores: Scores, tops: list[int]) -> list[Scored]:
    return [
        Scored(logprobs[0], ids[0], ids[1 : top + 1], logprobs[1 : top + 1])
        for logprobs, ids, top in zip(scores.logprobs.tolist(), scores.ids.tolist(), tops, strict=True)
    ]
