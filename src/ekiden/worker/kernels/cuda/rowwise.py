"""Kernels that give each row a program of its own, so that no sum's order can depend on the batch."""

import triton
import triton.language as tl

from ekiden.worker.kernels.cuda.launch import await_inputs


@triton.jit
def embed(
    rows: tl.tensor, tokens: tl.tensor, slots: tl.tensor, last_tokens: tl.tensor, table: tl.tensor, out: tl.tensor,
    WIDTH: tl.constexpr, PADDED: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    live = row < tl.load(rows)
    await_inputs(EARLY, live)
    if live:
        token = tl.load(tokens + row)
        if token < 0:
            token = tl.load(last_tokens + tl.load(slots + row))
        column = tl.arange(0, PADDED)
        values = tl.load(table + token.to(tl.int64) * WIDTH + column, column < WIDTH)
        tl.store(out + row * WIDTH + column, values, column < WIDTH)


@triton.jit
def add_norm(
    rows: tl.tensor, residual: tl.tensor, delta: tl.tensor, weight: tl.tensor, out: tl.tensor, EPS: tl.constexpr,
    WIDTH: tl.constexpr, PADDED: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)
    live, inside, at = row < tl.load(rows), column < WIDTH, row * WIDTH + column
    gain = tl.load(weight + column, inside & live).to(tl.float32)
    await_inputs(EARLY, live)
    if live:
        x = tl.load(residual + at, inside, 0.0)
        if delta is not None:
            x = (x.to(tl.float32) + tl.load(delta + at, inside, 0.0).to(tl.float32)).to(x.dtype)
            tl.store(residual + at, x, inside)
        wide = x.to(tl.float32)
        tl.store(out + at, (wide * tl.rsqrt(tl.sum(wide * wide) / WIDTH + EPS) * gain).to(x.dtype), inside)


@triton.jit
def rope_write(
    rows: tl.tensor, positions: tl.tensor, slots: tl.tensor, page_table: tl.tensor, layer_pages: tl.tensor,
    qkv: tl.tensor, rotations: tl.tensor, query_norm: tl.tensor, key_norm: tl.tensor, EPS: tl.constexpr,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, PADDED_DIM: tl.constexpr, PAGE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr, TABLE_WIDTH: tl.constexpr, HEAD_TILE: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """One row's heads, `HEAD_TILE` at a time: queries first, then keys, then values, as they lie in `qkv`."""
    HALF: tl.constexpr = DIM // 2
    row, pair = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED_DIM // 2)[None, :]
    head = (tl.program_id(1) * HEAD_TILE + tl.arange(0, HEAD_TILE))[:, None]
    live = row < tl.load(rows)
    position, slot = tl.load(positions + row, live, 0), tl.load(slots + row, live, 0)
    page = tl.load(page_table + slot * TABLE_WIDTH + position // PAGE).to(tl.int64)
    cos = tl.load(rotations + position * DIM + pair, pair < HALF)
    sin = tl.load(rotations + position * DIM + HALF + pair, pair < HALF)
    await_inputs(EARLY, live)
    if live:
        inside, is_query = (head < HEADS + 2 * KV_HEADS) & (pair < HALF), head < HEADS
        source = qkv + (row * (HEADS + 2 * KV_HEADS) + head) * DIM + pair
        raw_low, raw_high = tl.load(source, inside, 0.0), tl.load(source + HALF, inside, 0.0)
        low, high = raw_low.to(tl.float32), raw_high.to(tl.float32)
        if query_norm is not None:
            scale = tl.rsqrt(tl.sum(low * low + high * high, 1, keep_dims=True) / DIM + EPS)
            low = low * scale * _head_gain(query_norm, key_norm, is_query, pair, pair < HALF)
            high = high * scale * _head_gain(query_norm, key_norm, is_query, pair + HALF, pair < HALF)
        is_value = head >= HEADS + KV_HEADS
        new_low = tl.where(is_value, raw_low, (low * cos - high * sin).to(raw_low.dtype))
        new_high = tl.where(is_value, raw_high, (high * cos + low * sin).to(raw_low.dtype))
        cached = layer_pages + page * PAGE_STRIDE + ((head - HEADS) * PAGE + position % PAGE) * DIM + pair
        tl.store(source, new_low, inside & is_query)
        tl.store(source + HALF, new_high, inside & is_query)
        tl.store(cached, new_low, inside & ~is_query)
        tl.store(cached + HALF, new_high, inside & ~is_query)


@triton.jit
def _head_gain(
    query_norm: tl.tensor, key_norm: tl.tensor, is_query: tl.tensor, column: tl.tensor, inside: tl.tensor,
) -> tl.tensor:  # fmt: skip
    return tl.where(is_query, tl.load(query_norm + column, inside), tl.load(key_norm + column, inside)).to(tl.float32)
