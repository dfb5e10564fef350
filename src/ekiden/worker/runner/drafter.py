"""Drafting with a second model.

It sees every token that the target sees, and keeps its entries at the end of the target's pages. So whatever happens to
a page, be it reuse, a tier or a handoff, happens to both.
"""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ekiden.core.plan import Plan, StepResult
from ekiden.worker.kernels.ops import Batch, Cache, Ints
from ekiden.worker.kernels.transfer import download, upload
from ekiden.worker.model.decoder import Decoder
from ekiden.worker.model.eagle import EagleHead
from ekiden.worker.runner.batch import make_batch

# Rows of logits at once.
_MOST_PICKS = 64
# Up to this many rows, a copy for each is launched sooner than one gather with its indices.
_MOST_SINGLE_COPIES = 6

Feed = tuple[list[int], int]  # tokens, and the row of the pass before that drafted them


class Drafter:
    def __init__(self, decoder: Decoder[Any], target: Decoder[Any]) -> None:
        self.decoder, self._ops, self._target = decoder, decoder.ops, target
        self._backlog: dict[int, list[int]] = {}  # by slot: accepted drafts that it has yet to take in as real tokens
        self._drawn_event = torch.cuda.Event() if self._ops.setup.device.type == "cuda" else None

    @property
    def page_bytes(self) -> int:
        return self._ops.setup.page_bytes

    def attach(self, room: Tensor, target: Cache) -> None:
        """`room` is its bytes of each page."""
        setup = self._ops.setup
        table = target.page_table[:1].expand(len(setup.layout.windows), -1, -1)
        self._cells = self._drawn = target.last_tokens
        self.decoder.record(Cache(setup.view_pages(room), table, target.last_tokens))

    def admit(self, slot: int) -> None:
        self._backlog.pop(slot, None)

    def note_pages(self, slots: Ints, blocks: Ints, pages: Ints) -> None:
        """Those of the target's first group."""
        for group in range(len(self._ops.setup.layout.windows)):
            self._ops.note_pages(np.full_like(slots, group), slots, blocks, pages)

    def draft(self, plan: Plan, batch: Batch, draws: Callable[[Ints, Ints], NDArray[np.void]]) -> None:
        """Draw the drafts into cells, and have the batch's draft rows name those. It comes before the target's pass."""
        # The device waits for the first pass, and the host must then outrun it. So this is in lists, not arrays.
        starts, bank = batch.starts.tolist(), self._ops.setup.max_sequences
        feeds = {entry: (plan.tokens[starts[entry] : starts[entry] + 1], -1) for entry in sorted(plan.drafts)}
        depth = 0
        while feeds:
            ours = self._pass(plan, feeds, depth)
            rows, depth = ours.starts[1:] - 1, depth + 1
            cells = [depth * bank + plan.slots[entry] for entry in feeds]
            for first in range(0, len(rows), _MOST_PICKS):
                picks = rows[first : first + _MOST_PICKS]
                logits, how = self.logits(picks), draws(ours.slots[picks], ours.positions[picks])
                self._target.ops.sample(logits, how, np.array(cells[first : first + _MOST_PICKS], np.int32))
            drawn, feeds = zip(feeds, cells, rows.tolist(), strict=True), {}
            for entry, cell, row in drawn:
                batch.tokens[starts[entry] + depth] = ~cell
                if depth < plan.drafts[entry]:
                    feeds[entry] = [~cell], row
        if plan.drafts and self._drawn_event:
            self._drawn = download(self._cells)
            self._drawn_event.record()

    def follow(self, plan: Plan, batch: Batch) -> None:
        """Take in the entries that had no drafts. It comes between the target's pass and its sampling."""
        spans = enumerate(pairwise(batch.starts.tolist()))
        if feeds := {entry: (plan.tokens[start:end], -1) for entry, (start, end) in spans if entry not in plan.drafts}:
            self._pass(plan, feeds, 0)

    def read_drafts(self, plan: Plan) -> dict[int, list[int]]:
        """The device is still busy with the target's pass when these are ready."""
        if not plan.drafts:
            return {}
        if self._drawn_event:
            self._drawn_event.synchronize()
        by_depth = self._drawn.numpy().reshape(-1, self._ops.setup.max_sequences)
        return {entry: by_depth[1 : 1 + count, plan.slots[entry]].tolist() for entry, count in plan.drafts.items()}

    def observe(self, plan: Plan, result: StepResult) -> None:
        for entry, following in result.following.items():
            self._backlog[plan.slots[entry]] = [result.tokens[entry], *(token for token, _ in following)][:-1]

    def logits(self, rows: Ints) -> Tensor:
        """Over the target's vocabulary."""
        return self._ops.logits(self.decoder.hidden, rows)

    def _pass(self, plan: Plan, feeds: dict[int, Feed], skipped: int) -> Batch:
        """Run each entry's backlog and tokens, which begin `skipped` rows into the entry."""
        slots, ends, counts, tokens = [], [], [], []
        for entry, (fed, _) in feeds.items():
            backlog = self._backlog.pop(plan.slots[entry], [])
            slots.append(plan.slots[entry])
            ends.append(plan.ends[entry] - plan.counts[entry] + skipped + len(fed))
            counts.append(len(backlog) + len(fed))
            tokens += backlog + fed
        ours = make_batch(slots, ends, counts, tokens)
        self._feed(ours, [row for _, row in feeds.values()] if skipped else None)
        self._ops.replay(ours)
        return ours

    def _feed(self, batch: Batch, before: list[int] | None) -> None:
        """Put in place what a pass reads beside its tokens. `before` has the rows that drafted them, if any."""


class EagleDrafter(Drafter):
    """Pages also hold the target's features for each position, so a head can go on from any of them."""

    def __init__(self, head: EagleHead[Any], target: Decoder[Any]) -> None:
        super().__init__(head, target)
        setup, vocab_size = head.ops.setup, target.ops.setup.spec.vocab_size
        self._token_ids = head.token_ids
        # The rows are as far apart as the target's, or its sampling kernels would be compiled again.
        spread = torch.full((_MOST_PICKS, vocab_size + -vocab_size % 16), -torch.inf, device=setup.device)
        self._spread = [spread[:rows, :vocab_size] for rows in range(_MOST_PICKS + 1)]

    @property
    def page_bytes(self) -> int:
        setup = self._ops.setup
        return setup.page_bytes + setup.tokens_per_block * setup.spec.hidden_size * setup.dtype.itemsize

    def attach(self, room: Tensor, target: Cache) -> None:
        super().attach(room, target)
        setup = self._ops.setup
        self._features = (
            room[:, setup.page_bytes : self.page_bytes].view(setup.dtype).unflatten(1, (setup.tokens_per_block, -1))
        )
        self._table = np.zeros(target.page_table.shape[1:], np.int32)

    def follow(self, plan: Plan, batch: Batch) -> None:
        self._features[self._locate(batch.slots, batch.positions)] = self._target.features[: len(batch.slots)]
        super().follow(plan, batch)

    def logits(self, rows: Ints) -> Tensor:
        return self._spread[len(rows)].index_copy_(1, self._token_ids, super().logits(rows))

    def note_pages(self, slots: Ints, blocks: Ints, pages: Ints) -> None:
        super().note_pages(slots, blocks, pages)
        self._table[slots, blocks] = pages

    def _feed(self, batch: Batch, before: list[int] | None) -> None:
        residual, rows = self.decoder.residual, len(batch.slots)
        if before is None and rows <= _MOST_SINGLE_COPIES:
            for row, (slot, position) in enumerate(zip(batch.slots.tolist(), batch.positions.tolist(), strict=True)):
                block, offset = divmod(max(position - 1, 0), self._ops.setup.tokens_per_block)
                residual[row].copy_(self._features[int(self._table[slot, block]), offset])
        elif before is None:
            residual[:rows] = self._features[self._locate(batch.slots, np.maximum(batch.positions - 1, 0))]
        elif before[-1] >= rows:  # else each is in its place already
            residual[:rows] = residual[upload(np.array(before), residual.device)]

    def _locate(self, slots: Ints, positions: Ints) -> tuple[Tensor, ...]:
        blocks, offsets = np.divmod(positions, self._ops.setup.tokens_per_block)
        return upload(np.array([self._table[slots, blocks], offsets], np.int64), self._features.device).unbind()
