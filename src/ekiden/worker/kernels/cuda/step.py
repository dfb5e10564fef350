"""A step's description in device memory, at addresses that a captured graph can rely on."""

from enum import IntEnum
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ekiden.worker.kernels.cuda.launch import Launch
from ekiden.worker.kernels.cuda.pieces import Cutter, Width, needed_for
from ekiden.worker.kernels.cuda.seating import Seating
from ekiden.worker.kernels.cuda.wanted import Wanted
from ekiden.worker.kernels.ops import Batch, Ints, Setup


class Needs(IntEnum):
    """Which of the attention kernels a step needs. Each level includes those before it."""

    NARROW = 0
    JOIN = 1
    WIDE = 2


# The launches of a step between two cuts, each with the level from which it is needed.
Part = list[tuple[Needs, Launch]]


def bucket_sizes(max_rows: int) -> list[int]:
    """Kernels read the true number of rows, so a bucket only picks tiles and grids, and few are needed."""
    sizes = [1, 8]
    while sizes[-1] < max_rows:
        size = sizes[-1]
        sizes.append(size + (size if size < 128 or size >= 2048 else 128 if size < 1024 else 512))
    return sizes


class Spans(NamedTuple):
    """For each array of a `Work`: where it starts in `StepInputs.work`, its length, where the members start, its
    `Seating`, and whether the wide and the narrow kernel run side by side."""

    wide: Tensor
    narrow: Tensor
    joins: Tensor
    wanted: Tensor  # the wide pieces that the wanted rows need


class Counts(NamedTuple):
    rows: Tensor
    tasks: Tensor  # for experts


class StepInputs:
    """For the steps of up to `size` rows. One copy fills it."""

    def __init__(self, setup: Setup, cutters: list[Cutter], wide: Width, size: int) -> None:
        self.size, self.wide, self._cutters = size, wide, cutters
        self._tasks_per_row = setup.spec.experts.active if setup.spec.experts else 0
        # Every field starts at a multiple of 16 bytes, or Triton would compile a variant for it.
        self._starts = [0, *accumulate([4] * 5 + [8] * 4 * len(cutters) + [-(-size // 4) * 4] * 3)]
        words = self._starts[-1] + size + 2 * sum(cutter.most_words(size) for cutter in cutters)
        self._words = torch.zeros(words, dtype=torch.int32, device=setup.device)
        fields = [self._words[start:] for start in self._starts]
        self.counts, self.wanted_counts = Counts(*fields[:2]), Counts(*fields[2:4])
        self.moves, *spans, self.tokens, self.positions, self.slots, self.work = fields[4:]
        self.spans = {cutter.window: Spans(*spans[4 * index : 4 * index + 4]) for index, cutter in enumerate(cutters)}

    def fill(self, batch: Batch, wanted: Wanted | None) -> Needs:
        header, arrays, end, needs = list[int](), list[Ints](), 0, Needs.NARROW

        def place(array: Ints) -> tuple[int, int]:
            nonlocal end
            arrays.append(array)
            end += array.size
            return end - array.size, len(array)

        for rows in (len(batch.tokens), len(wanted.rows if wanted else batch.tokens)):
            header += rows, 0, 0, 0, rows * self._tasks_per_row, 0, 0, 0
        header += *(place(wanted.moves) if wanted else (0, 0)), 0, 0
        for cutter in self._cutters:
            work = cutter.cut(batch, self.wide)
            members, beside = (
                place(work.members)[0],
                int(bool(self.wide.beside and len(work.wide) and len(work.narrow))),
            )
            wide, plain = (*place(work.wide), members, *work.seating, beside, 0, 0), (members, *Seating(), beside, 0, 0)
            header += *wide, *place(work.narrow), *plain, *place(work.joins), *plain
            header += (*place(needed_for(wanted.rows, work.wide)), *plain) if wanted else wide
            needs = max(needs, Needs.WIDE if len(work.wide) else Needs.JOIN if len(work.joins) else Needs.NARROW)
        staged = torch.empty(self._starts[-1] + end, dtype=torch.int32, pin_memory=self._words.is_cuda)
        words = staged.numpy()
        words[: len(header)] = header
        for start, values in zip(self._starts[-4:-1], (batch.tokens, batch.positions, batch.slots), strict=True):
            words[start : start + len(values)] = values
        np.concatenate(arrays, axis=None, out=words[self._starts[-1] :])
        self._words[: len(words)].copy_(staged, non_blocking=True)
        return needs
