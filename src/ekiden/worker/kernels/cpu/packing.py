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
    strips: Tensor  # flat, expert after expert
    addresses: Tensor  # int64: of each panel, and of the end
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
        self._mapping: mmap.mmap | None = None
        self._chunk, self._used = torch.empty(0, dtype=torch.uint8), 0

    def zeros(self, *shape: int, dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if self._used + size > len(self._chunk):
            self._map(max(size, _CHUNK) + _HUGE_PAGE)
        tensor = self._chunk[self._used : self._used + size]
        self._used += size + -size % _CACHE_LINE
        return tensor.view(dtype).view(shape)

    def shorten(self, latest: Tensor, size: int) -> Tensor:
        """Take back all but `size` bytes, a multiple of a cache line, of the flat tensor that was handed out last."""
        latest.view(torch.uint8)[size:] = 0
        self._used -= latest.nbytes - size
        return latest[: size // latest.itemsize]

    def _map(self, size: int) -> None:
        if self._mapping and (unused := self._used + -self._used % mmap.PAGESIZE) < len(self._mapping):
            self._mapping.madvise(mmap.MADV_DONTNEED, unused)  # What was taken back has been touched.
        self._mapping = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        with contextlib.suppress(AttributeError, OSError):  # Only Linux has them, and not every build.
            self._mapping.madvise(mmap.MADV_HUGEPAGE)
        self._chunk = torch.frombuffer(self._mapping, dtype=torch.uint8)
        self._used = -self._chunk.data_ptr() % _HUGE_PAGE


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

    addresses = strips.data_ptr() + torch.arange(len(stack) * panels + 1) * strips[0, :PANEL].nbytes
    by_column = in_strip_order(factors if int8 else None), in_strip_order(bias)
    return Packed(strips.flatten(), addresses, *by_column, depth, width, panels, gated)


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
