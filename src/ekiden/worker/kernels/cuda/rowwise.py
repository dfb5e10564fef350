"""Kernels that give each row a program of its own, so that no sum's order can depend on the batch."""

import triton
import triton.language as tl

from ekiden.worker.kernels.cuda.launch import await_inputs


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
def _normed(x: tl.tensor, gain: tl.tensor, EPS: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    wide = x.to(tl.float32)
    if gain is not None:
        wide = wide * tl.rsqrt(tl.sum(wide * wide) / WIDTH + EPS) * gain
    return wide


@triton.jit
def add_norm(
    rows: tl.tensor, residual: tl.tensor, delta: tl.tensor, delta_weight: tl.tensor, weight: tl.tensor, out: tl.tensor,
    EPS: tl.constexpr, STRIDE: tl.constexpr, WIDTH: tl.constexpr, PADDED: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)
    live, inside, at = row < tl.load(rows), column < WIDTH, row * WIDTH + column
    gain = None if weight is None else tl.load(weight + column, inside & live, 0.0)
    delta_gain = None if delta_weight is None else tl.load(delta_weight + column, inside & live, 0.0)
    await_inputs(EARLY, live)
    if live:
        x = tl.load(residual + at, inside, 0.0)
        if delta is not None:
            x = (x.to(tl.float32) + _normed(tl.load(delta + at, inside, 0.0), delta_gain, EPS, WIDTH)).to(x.dtype)
            tl.store(residual + at, x, inside)
        tl.store(out + row * STRIDE + column, _normed(x, gain, EPS, WIDTH).to(x.dtype), inside)
