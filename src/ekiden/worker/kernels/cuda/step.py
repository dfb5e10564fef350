"""A step's description in device memory, at addresses that a captured graph can rely on."""

from enum import IntEnum
from itertools import accumulate

import numpy as np
import torch

from ekiden.worker.kernels.cuda.pieces import Cutter
from ekiden.worker.kernels.ops import Batch, Setup


class Needs(IntEnum):
    """Which of the attention kernels a step needs. Each level includes those before it."""

    NARROW = 0
    JOIN = 1
    WIDE = 2


def bucket_sizes(max_rows: int) -> list[int]:
    """Kernels read the true number of rows, so a bucket only picks tiles and grids, and few are needed."""
    sizes = [1, 8]
    while sizes[-1] < max_rows:
        size = sizes[-1]
        sizes.append(size + (size if size < 128 or size >= 2048 else 128 if size < 1024 else 512))
    return sizes


class StepInputs:
    """For the steps of up to `size` rows. One copy fills it."""

    def __init__(self, setup: Setup, cutter: Cutter, size: int) -> None:
        self.size, self._cutter = size, cutter
        # Every field starts at a multiple of 16 bytes, or Triton would compile a variant for it.
        self._starts = [0, *accumulate([4] * 4 + [-(-size // 4) * 4] * 3)]
        self._words = torch.zeros(self._starts[-1] + cutter.most_words(size), dtype=torch.int32, device=setup.device)
        fields = [self._words[start:] for start in self._starts]
        # A span is where an array starts in `work`, and its length.
        self.rows, self.wide_span, self.narrow_span, self.join_span = fields[:4]
        self.tokens, self.positions, self.slots, self.work = fields[4:]

    def fill(self, batch: Batch) -> Needs:
        work = self._cutter.cut(batch)
        ends = list(accumulate(array.size for array in work))
        staged = torch.empty(self._starts[-1] + ends[-1], dtype=torch.int32, pin_memory=self._words.is_cuda)
        words = staged.numpy()
        words[0], words[4:16:4], words[5:16:4] = len(batch.tokens), ends[:-1], [len(array) for array in work[1:]]
        for start, values in zip(self._starts[4:-1], (batch.tokens, batch.positions, batch.slots), strict=True):
            words[start : start + len(values)] = values
        np.concatenate(work, axis=None, out=words[self._starts[-1] :])
        self._words[: len(words)].copy_(staged, non_blocking=True)
        return Needs.WIDE if len(work.wide) else Needs.JOIN if len(work.joins) else Needs.NARROW
