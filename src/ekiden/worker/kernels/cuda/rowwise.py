"""Kernels that give each row a program of its own, so that no sum's order can depend on the batch."""

import triton
import triton.language as tl
from torch import Tensor

from ekiden.worker.kernels.cuda.fp8 import Rounded, WeightScales, store_rounded
from ekiden.worker.kernels.cuda.launch import Gpu, Launch, await_inputs, await_previous, release_next

# Of a row, for one program: in a step of few rows, where its latency counts, and in a larger one.
_FEW_ROWS, _SHORT_PIECE, _LONG_PIECE = 32, 256, 4096


def rounding(gpu: Gpu, rows: Tensor, most_rows: int, x: Tensor, rounded: Rounded, scales: WeightScales) -> Launch:
    """Rounds `x` to FP8 for a product with weights that have these scales."""
    width = x.shape[1]
    piece = triton.next_power_of_2(rounded.values.shape[1])
    if scales.scaling == "blocks" or scales.fixed:
        piece = min(piece, _SHORT_PIECE if most_rows <= _FEW_ROWS else _LONG_PIECE)
    options = {"WIDTH": width, "PIECE": piece, "SCALING": scales.scaling, "num_warps": min(max(piece // 1024, 1), 16)}
    return Launch(gpu, round_rows, (most_rows, triton.cdiv(width, piece)), rows, x, rounded.target(scales), **options)


@triton.jit
def embed(
    rows: tl.tensor, tokens: tl.tensor, last_tokens: tl.tensor, table: tl.tensor, out: tl.tensor, SCALE: tl.constexpr,
    WIDTH: tl.constexpr, PADDED: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    live = row < tl.load(rows)
    await_inputs(EARLY, live)
    if live:
        token = tl.load(tokens + row)
        if token < 0:
            token = tl.load(last_tokens + (-1 - token))
        column = tl.arange(0, PADDED)
        values = tl.load(table + token.to(tl.int64) * WIDTH + column, column < WIDTH)
        tl.store(out + row * WIDTH + column, (values.to(tl.float32) * SCALE).to(values.dtype), column < WIDTH)


@triton.jit
def _total(x: tl.tensor) -> tl.tensor:
    """Neighbours first. The order of `tl.sum` follows the layout, which changes with what else a kernel stores."""
    return _total(tl.sum(tl.reshape(x, (x.shape[0] // 2, 2)), 1)) if x.shape[0] > 1 else x


@triton.jit
def _normed(x: tl.tensor, gain: tl.tensor, EPS: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    wide = x.to(tl.float32)
    if gain is not None:
        wide = wide * tl.rsqrt(_total(wide * wide) / WIDTH + EPS) * gain
    return wide


@triton.jit
def add_norm(
    rows: tl.tensor, residual: tl.tensor, delta: tl.tensor, delta_weight: tl.tensor, weight: tl.tensor, out: tl.tensor,
    target: tl.tensor, EPS: tl.constexpr, STRIDE: tl.constexpr, WIDTH: tl.constexpr, PADDED: tl.constexpr,
    EARLY: tl.constexpr, SCALING: tl.constexpr = None,
) -> None:  # fmt: skip
    """Given a `target`, this also does the work of `round_rows`, and then needs no `out`."""
    release_next(EARLY)
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)
    live, inside, at = row < tl.load(rows), column < WIDTH, row * WIDTH + column
    gain = None if weight is None else tl.load(weight + column, inside & live, 0.0)
    delta_gain = None if delta_weight is None else tl.load(delta_weight + column, inside & live, 0.0)
    await_previous(EARLY, live)
    if live:
        x = tl.load(residual + at, inside, 0.0)
        if delta is not None:
            x = (x.to(tl.float32) + _normed(tl.load(delta + at, inside, 0.0), delta_gain, EPS, WIDTH)).to(x.dtype)
            tl.store(residual + at, x, inside)
        normed = _normed(x, gain, EPS, WIDTH).to(x.dtype)
        if out is not None:
            tl.store(out + row * STRIDE + column, normed, inside)
        if SCALING is not None:
            store_rounded(target, normed, row, 0, WIDTH, SCALING)


@triton.jit
def round_rows(
    rows: tl.tensor, x: tl.tensor, target: tl.tensor, WIDTH: tl.constexpr, PIECE: tl.constexpr, SCALING: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:  # fmt: skip
    row, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * PIECE
    live, column = row < tl.load(rows), first + tl.arange(0, PIECE)
    await_inputs(EARLY, live)
    if live:
        store_rounded(target, tl.load(x + row * WIDTH + column, column < WIDTH, 0.0), row, first, WIDTH, SCALING)
