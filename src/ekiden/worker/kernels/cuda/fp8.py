"""Products in FP8: how weights and inputs are held, and the steps that every kernel takes alike.

With a scale for each row, the matrix unit sums a whole row and the sum is scaled. With scales for blocks, it sums each
block from zero, and the scaled blocks are added in order. Hopper's FP8 instruction keeps fewer bits of a sum than the
older one, which Triton falls back on for a first operand of under 64 rows or for under 4 warps: no tile there may.
"""

from typing import Any, Literal, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from ekiden.worker.kernels import ops

Scaling = Literal["rows", "blocks"]

BLOCK = tl.constexpr(ops.SCALE_BLOCK)
FP8_MAX, LEAST_PEAK = tl.constexpr(ops.FP8_MAX), tl.constexpr(ops.LEAST_PEAK)
# No tile has more rows, so the inputs' scales are read with no mask.
_MOST_TILE_ROWS = 256
# In place of a `Rounded.target`.
NO_TARGET = (None,) * 4


class WeightScales(NamedTuple):
    values: Tensor  # float32 [..., blocks, outputs]; a fixed scale of the inputs is multiplied in
    fixed: float | None  # that scale
    uniform: bool  # whether, among each `BLOCK` outputs, the even ones share their scales and the odd ones too

    @classmethod
    def of(cls, scales: ops.Scales) -> "WeightScales":
        values = (scales.weight.mT * (scales.input or 1.0)).contiguous()
        output = torch.arange(values.shape[-1], device=values.device)
        leader = output - output % ops.SCALE_BLOCK + output % 2
        return cls(values, scales.input, torch.equal(values, values[..., leader]))

    @property
    def scaling(self) -> Scaling:
        return "rows" if self.values.shape[-2] == 1 else "blocks"


class Rounded(NamedTuple):
    """Inputs as a product with FP8 weights takes them."""

    values: Tensor  # FP8 [rows, inputs], padded like the weights
    scales: Tensor  # float32 [blocks, at least rows]; under a fixed scale they stay 1

    @classmethod
    def room(cls, rows: int, weight: Tensor, scales: WeightScales) -> "Rounded":
        blocks, padded_rows = scales.values.shape[-2], triton.cdiv(rows, _MOST_TILE_ROWS) * _MOST_TILE_ROWS
        return cls(weight.new_zeros(rows, weight.shape[-1]), scales.values.new_ones(blocks, padded_rows))

    def target(self, scales: WeightScales) -> tuple[Any, ...]:
        """For `store_rounded`."""
        return self.values, self.scales, self.scales.stride(0), scales.fixed

    def factors(self, scales: WeightScales) -> tuple[Any, ...]:
        """For `load_scales`."""
        return self.scales, self.scales.stride(0), scales.values


def whole_blocks(weight: Tensor) -> Tensor:
    """With zeros after each row, as many as fill its last block."""
    missing = -weight.shape[-1] % ops.SCALE_BLOCK
    return functional.pad(weight.view(torch.uint8), (0, missing)).view(ops.FP8) if missing else weight


@triton.jit
def to_fp8(x: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """`x / scale` to the nearest, saturating."""
    # One correction makes a product with the inverse as exact as a division, at a third of the cost.
    inverse = tl.div_rn(1.0, scale)
    quotient = x * inverse
    return tl.fma(tl.fma(quotient, -scale, x), inverse, quotient).to(tl.float8e4nv)


@triton.jit
def own_scales(x: tl.tensor) -> tl.tensor:
    """A scale for each line of a float32 matrix."""
    return tl.div_rn(tl.maximum(tl.max(tl.abs(x), 1), LEAST_PEAK), FP8_MAX)


@triton.jit
def store_rounded(
    target: tl.tensor, x: tl.tensor, row: tl.tensor, first: tl.tensor, WIDTH: tl.constexpr, SCALING: tl.constexpr
) -> None:
    """Round a row's values from column `first` on, which are 0 past `WIDTH`. No scale may reach beyond them."""
    values, scales, stride, fixed = target
    K: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK * BLOCK
    SPAN: tl.constexpr = BLOCK if SCALING == "blocks" else x.shape[0]
    lines = tl.reshape(x.to(tl.float32), (x.shape[0] // SPAN, SPAN))
    if fixed is None:
        scale, block = own_scales(lines), first // SPAN + tl.arange(0, lines.shape[0])
        tl.store(scales + block * stride + row, scale, block * SPAN < WIDTH)
        rounded = to_fp8(lines, scale[:, None])
    else:
        rounded = to_fp8(lines, fixed)
    column = first + tl.arange(0, x.shape[0])
    # As many to a thread as 16-bit inputs come in, or they would be dealt out anew through shared memory.
    tl.store(tl.max_contiguous(values + row * K + column, 8), tl.reshape(rounded, x.shape), column < K)


@triton.jit
def load_scales(
    factors: tl.tensor, block: tl.tensor, row: tl.tensor, output: tl.tensor, N: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Those of the rows, and those of the outputs."""
    of_rows, stride, of_outputs = factors
    return tl.load(of_rows + block * stride + row), tl.load(of_outputs + block * N + output, output < N, 0.0)


@triton.jit
def scale_sums(sums: tl.tensor, left_scales: tl.tensor, right_scales: tl.tensor) -> tl.tensor:
    """For sums over whole rows. Here and in `add_block`, either operand may be the weights."""
    return sums * (left_scales[:, None] * right_scales[None, :])


@triton.jit
def add_block(sums: tl.tensor, block_sums: tl.tensor, left_scales: tl.tensor, right_scales: tl.tensor) -> tl.tensor:
    return tl.fma(block_sums, left_scales[:, None] * right_scales[None, :], sums)
