"""A rank's part in a step. Every rank makes the same calls, for the same plan."""

from itertools import compress
from typing import Any

import numpy as np
from msgspec import structs
from torch import Tensor

from ekiden.core.plan import Plan
from ekiden.core.ranks.pools import slots_of
from ekiden.core.ranks.split import Split
from ekiden.worker.kernels.ops import Batch, Ints
from ekiden.worker.model.decoder import Decoder
from ekiden.worker.ranks.collectives import Collectives
from ekiden.worker.ranks.decoders import SequenceSplitDecoder
from ekiden.worker.ranks.orders import Line, Logits, Step
from ekiden.worker.runner.batch import make_batch
from ekiden.worker.runner.runner import Runner


class RankRunner(Runner):
    def __init__(
        self,
        decoder: Decoder[Any],
        pool: Tensor,
        split: Split,
        group: Collectives,
        vocabs: list[range],
        lines: list[Line],
    ) -> None:
        """`vocabs` has each rank's share of the head. `lines` lead to the other ranks, if this is rank 0."""
        super().__init__(decoder, pool, None, 0)
        self._split, self._group, self._vocabs = split, group, vocabs
        self._beside, self._earlier = lines[: split.width - 1], lines[split.width - 1 :]
        self._slots = slots_of(self.ops.setup.max_sequences, split.pools, group.index % split.pools)

    def announce(self, plan: Plan) -> None:
        _order_step(self._earlier, plan)

    def forward(self, plan: Plan) -> None:
        _order_step(self._beside, plan)
        own = self._slots
        writes = [write for write in plan.table_writes if write[1] in own]
        copies = [copy for copy in plan.page_copies if copy[0] in own]
        super().forward(structs.replace(plan, table_writes=writes, page_copies=copies))

    def follow(self, plan: Plan) -> None:
        """A step on a rank that does not sample."""
        self.forward(plan)
        if not self.ops.asynchronous:
            self._compute()

    def logits(self, rows: Ints) -> Tensor:
        """Only rank 0 gets them whole."""
        for line in self._beside:
            line.send(Logits(rows.tolist()))
        decoder = self.decoder
        logits = self.ops.logits(
            decoder.all_hidden if isinstance(decoder, SequenceSplitDecoder) else decoder.hidden, rows
        )
        if self._group.rank:
            self._group.send(logits[:, : len(self._vocabs[self._group.rank])], 0)
        for rank in range(1, len(self._beside) + 1):
            self._group.receive(logits[:, self._vocabs[rank].start : self._vocabs[rank].stop], rank)
        return logits

    def _compute(self) -> None:
        split, group, decoder = self._split, self._group, self.decoder
        own = self._own_batch() if split.by_sequence else self._batch
        residual = decoder.residual[: len(own.tokens)]
        if self._batch.tokens.min() < 0:  # never in a pipeline
            group.broadcast(self.cache.last_tokens)
        if group.rank + split.width < split.ranks and len(residual):
            group.receive(residual, group.rank + split.width)
        if isinstance(decoder, SequenceSplitDecoder):
            self._compute_by_sequence(decoder, own)
        else:
            self._compute_by_head(own)
        if group.rank >= split.width and len(residual):
            group.send(residual, group.rank - split.width)

    def _compute_by_head(self, batch: Batch) -> None:
        sums = 2 * self.ops.setup.spec.layers if self._split.width > 1 else 0
        for part, _ in enumerate(self.ops.replay_parts(batch)):
            if part < sums:
                self._group.sum(self.decoder.delta[: len(batch.tokens)])

    def _compute_by_sequence(self, decoder: SequenceSplitDecoder[Any], own: Batch) -> None:
        group, total = self._group, len(self._batch.tokens)
        rows = np.bincount(self._batch.slots // len(self._slots), minlength=self._split.width).tolist()
        hidden, delta = decoder.hidden[: len(own.tokens)], decoder.delta[: len(own.tokens)]
        parts = self.ops.replay_parts(own) if len(own.tokens) else iter(())
        mlps = decoder.shared_ops.replay_parts(_without_history(total))
        for _ in decoder.weights.layers:
            next(parts, None)
            group.gather(hidden, rows, decoder.all_hidden[:total])
            next(mlps)
            group.sum_to_owners(decoder.all_delta[:total], rows, delta)
        next(parts, None)
        if group.rank < self._split.width:
            group.gather(hidden, rows, decoder.all_hidden[:total])

    def _own_batch(self) -> Batch:
        plan = self._plan
        ours = [slot in self._slots for slot in plan.slots]
        slots, ends, counts = (list(compress(field, ours)) for field in (plan.slots, plan.ends, plan.counts))
        return make_batch(slots, ends, counts, self._batch.tokens[np.repeat(ours, plan.counts)].tolist())


def _order_step(lines: list[Line], plan: Plan) -> None:
    for line in lines:
        line.send(Step(structs.replace(plan, admissions=[], prompt_scoring=[])))


def _without_history(rows: int) -> Batch:
    """For ops that read no page, and so need only the number of rows."""
    zeros = np.zeros(rows, np.int32)
    return Batch(zeros, zeros, zeros, np.arange(rows + 1, dtype=np.int32))
