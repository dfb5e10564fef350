"""Weights as strips (see `program.py`), on huge pages."""

import contextlib
import math
import mmap
from typing import NamedTuple

import torch
from torch import Tensor

from ekiden.worker.kernels.cpu.program import LANES, PANEL

_HUGE_PAGE = 2 << 20
_CHUNK = 64 << 20
_CACHE_LINE = 64


class Packed(NamedTuple):
    strips: Tensor
    bias: Tensor | None  # float32, in the order of the strips
    depth: int
    width: int  # of the result
    panels: int
    gated: bool


class HugePages:
    """Hands out zeroed tensors, one after another. They take no memory until touched."""

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)

    def zeros(self, *shape: int, dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size > len(self._free):
            mapping = mmap.mmap(-1, max(size, _CHUNK) + _HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
            with contextlib.suppress(AttributeError, OSError):  # Only Linux has them, and not every build.
                mapping.madvise(mmap.MADV_HUGEPAGE)
            chunk = torch.frombuffer(mapping, dtype=torch.uint8)
            self._free = chunk[-chunk.data_ptr() % _HUGE_PAGE :]
        tensor, self._free = self._free[:size], self._free[size + -size % _CACHE_LINE :]
        return tensor.view(dtype).view(shape)


def pack(weight: Tensor, bias: Tensor | None, gated: bool, memory: HugePages) -> Packed:
    width, depth = len(weight) // (2 if gated else 1), weight.shape[1]
    panels = math.ceil(width / (LANES if gated else PANEL))
    strips = memory.zeros(panels * PANEL, depth, dtype=weight.dtype)
    # A pair of bfloat16 moves as one word.
    unit = torch.int32 if weight.dtype == torch.bfloat16 else weight.dtype
    _fill(strips.view(unit), weight.contiguous().view(unit), gated)
    ordered_bias = None
    if bias is not None:
        ordered_bias = torch.zeros(panels * PANEL, 1)
        _fill(ordered_bias, bias[:, None], gated)
    return Packed(strips, ordered_bias, depth, width, panels, gated)


def _fill(strips: Tensor, matrix: Tensor, gated: bool) -> None:
    """A strip of a gated matrix is half gate and half up. What is left of the last strip stays zero."""
    parts = matrix.chunk(2 if gated else 1)
    share = PANEL // len(parts)
    columns = strips.view(-1, matrix.shape[1], len(parts), share).permute(2, 0, 3, 1)
    for target, part in zip(columns, parts, strict=True):
        whole, rest = divmod(len(part), share)
        target[:whole] = part[: whole * share].unflatten(0, (whole, share))
        if rest:
            target[whole, :rest] = part[whole * share :]
