"""Weights as strips (see `program.py`), on huge pages."""

import contextlib
import math
import mmap
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ekiden.worker.kernels.cpu.program import LANES, PANEL, RUN
from ekiden.worker.kernels.ops import Scales

_HUGE_PAGE = 2 << 20
_CHUNK = 64 << 20
_CACHE_LINE = 64
# FP8 weights pass through float32 this many rows at a time.
_WIDENED_ROWS = 256


class Packed(NamedTuple):
    strips: Tensor  # [experts or 1, panels * PANEL, depth]
    # Float32, in the order of the strips.
    scales: Tensor | None
    bias: Tensor | None
    depth: int  # int8 is padded to whole runs
    width: int  # of the result
    panels: int  # of one expert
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


def pack(
    weight: Tensor, bias: Tensor | None, gated: bool, scales: Scales | None, dtype: torch.dtype, memory: HugePages
) -> Packed:
    """Int8 weights stay int8, and FP8 weights are widened to the dtype."""
    outputs, inputs = weight.shape[-2:]
    int8, stack = weight.dtype == torch.int8, weight.reshape(-1, outputs, inputs)
    factors = None if scales is None else scales.weight.reshape(len(stack), outputs, -1)
    width, depth = outputs // (2 if gated else 1), inputs + (-inputs % RUN if int8 else 0)
    panels = math.ceil(width / (LANES if gated else PANEL))
    strips = memory.zeros(len(stack), panels * PANEL, depth, dtype=torch.int8 if int8 else dtype)
    # Terms that lie together move as one word.
    unit = torch.int32 if strips.dtype in (torch.bfloat16, torch.int8) else dtype
    for index, matrix in enumerate(stack):
        if int8:
            matrix = functional.pad(matrix, (0, depth - inputs)) ^ -128
        elif factors is not None:
            matrix = _widen(matrix, factors[index], dtype)
        _fill(strips[index].view(unit), matrix.contiguous().view(unit), gated)

    def in_strip_order(columns: Tensor | None) -> Tensor | None:
        if columns is None:
            return None
        ordered = torch.zeros(len(stack), panels * PANEL, 1)
        for target, source in zip(ordered, columns.reshape(len(stack), outputs, 1), strict=True):
            _fill(target, source, gated)
        return ordered

    return Packed(strips, in_strip_order(factors if int8 else None), in_strip_order(bias), depth, width, panels, gated)


def _widen(matrix: Tensor, factors: Tensor, dtype: torch.dtype) -> Tensor:
    widened = torch.empty(matrix.shape, dtype=dtype)
    for start in range(0, len(matrix), _WIDENED_ROWS):
        rows = slice(start, start + _WIDENED_ROWS)
        widened[rows] = Scales(factors[rows]).widen(matrix[rows])
    return widened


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
