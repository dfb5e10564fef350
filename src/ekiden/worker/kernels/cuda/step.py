"""A step's description in device memory, at addresses that a captured graph can rely on."""

from itertools import accumulate

import numpy as np
import torch

from ekiden.worker.kernels.cuda.attention import JOIN_WORDS, PIECE_WORDS
from ekiden.worker.kernels.cuda.pieces import Cutter
from ekiden.worker.kernels.ops import Batch, Setup

# Up to this many rows, a prompt costs less in narrow pieces than a second attention kernel would in every step.
NARROW_ONLY_ROWS = 32


def bucket_sizes(max_rows: int) -> list[int]:
    """Kernels read the true number of rows, so a bucket only picks tiles and grids, and few are needed."""
    sizes = [16]
    while sizes[-1] < max_rows:
        size = sizes[-1]
        sizes.append(size + (size if size < 128 or size >= 2048 else 128 if size < 1024 else 512))
    return sizes


class StepInputs:
    """For the steps of up to `size` rows. One copy fills it."""

    def __init__(self, setup: Setup, cutter: Cutter, size: int) -> None:
        self.size, self._cutter = size, cutter
        self.uses_wide = size > NARROW_ONLY_ROWS and cutter.wide_tokens > cutter.narrow_tokens
        sequences = min(size, setup.max_sequences)
        self.max_wide = min(size // cutter.narrow_tokens, size // cutter.wide_tokens + sequences) * self.uses_wide
        self.max_narrow = sequences if self.uses_wide else min(size, size // cutter.narrow_tokens + sequences)
        # Every field starts at a multiple of 16 bytes, or Triton would compile a variant for it.
        lengths = [4] * 4 + [size] * 3 + [cutter.max_joins * JOIN_WORDS.value, self.max_wide * PIECE_WORDS.value]
        self._starts = [0, *accumulate(lengths)]
        total = self._starts[-1] + (self.max_narrow + cutter.max_parts) * PIECE_WORDS.value
        self._words = torch.zeros(total, dtype=torch.int32, device=setup.device)
        fields = [self._words[start:] for start in self._starts]
        self.rows, self.join_count, self.wide_count, self.narrow_count = fields[:4]
        self.tokens, self.positions, self.slots, self.joins, self.wide, self.narrow = fields[4:]

    def fill(self, batch: Batch) -> None:
        wide, narrow, joins = self._cutter.cut(batch, self.uses_wide)
        staged = torch.empty(self._starts[-1] + narrow.size, dtype=torch.int32, pin_memory=self._words.is_cuda)
        words = staged.numpy()
        words[:16:4] = len(batch.tokens), len(joins), len(wide), len(narrow)
        arrays = (batch.tokens, batch.positions, batch.slots, joins, wide, narrow)
        for start, values in zip(self._starts[4:], arrays, strict=True):
            words[start : start + values.size] = np.ravel(values)
        self._words[: len(words)].copy_(staged, non_blocking=True)
