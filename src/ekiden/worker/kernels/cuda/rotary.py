"""Rotating queries and keys and writing the cache: a kernel, and its two halves for a product that does it itself."""

import triton
import triton.language as tl

from ekiden.worker.kernels.cuda.launch import await_inputs


@triton.jit
def look_up(
    tables: tl.tensor, row: tl.tensor, live: tl.tensor, pair: tl.tensor, DIM: tl.constexpr, PAGE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr, TABLE_WIDTH: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """Where the row's first key goes, its cosines and sines, and the cache's scales. None needs the kernel before."""
    positions, slots, page_table, layer_pages, rotations, key_scale, value_scale = tables
    position, slot = tl.load(positions + row, live, 0), tl.load(slots + row, live, 0)
    page = tl.load(page_table + slot * TABLE_WIDTH + position // PAGE).to(tl.int64)
    cos_at, inside = rotations + position * DIM + pair, pair < DIM // 2
    cos, sin = tl.load(cos_at, inside), tl.load(cos_at + DIM // 2, inside)
    return layer_pages + page * PAGE_STRIDE + position % PAGE * DIM + pair, cos, sin, key_scale, value_scale


@triton.jit
def rotate_and_store(
    low: tl.tensor, high: tl.tensor, head: tl.tensor, found: tl.tensor, query_at: tl.tensor, inside: tl.tensor,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, PAGE: tl.constexpr,
) -> None:  # fmt: skip
    """`low` and `high` are the halves of a head. Heads count through the queries, then the keys, then the values."""
    first_key, cos, sin, key_scale, value_scale = found
    is_query, is_value = head < HEADS, head >= HEADS + KV_HEADS
    new_low = tl.where(is_value, low, low * cos - high * sin).to(query_at.dtype.element_ty)
    new_high = tl.where(is_value, high, high * cos + low * sin).to(query_at.dtype.element_ty)
    cached_at = first_key + (head - HEADS) * PAGE * DIM
    tl.store(query_at, new_low, inside & is_query)
    tl.store(query_at + DIM // 2, new_high, inside & is_query)
    if first_key.dtype.element_ty.is_fp8():
        scale = tl.where(is_value, value_scale, key_scale)
        new_low = (new_low.to(tl.float32) / scale).to(first_key.dtype.element_ty)
        new_high = (new_high.to(tl.float32) / scale).to(first_key.dtype.element_ty)
    tl.store(cached_at, new_low, inside & ~is_query)
    tl.store(cached_at + DIM // 2, new_high, inside & ~is_query)


@triton.jit
def rope_write(
    rows: tl.tensor, tables: tl.tensor, qkv: tl.tensor, query_norm: tl.tensor, key_norm: tl.tensor, EPS: tl.constexpr,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, PADDED_DIM: tl.constexpr, PAGE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr, TABLE_WIDTH: tl.constexpr, HEAD_TILE: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """One row's heads, `HEAD_TILE` at a time."""
    HALF: tl.constexpr = DIM // 2
    row, pair = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED_DIM // 2)[None, :]
    head = (tl.program_id(1) * HEAD_TILE + tl.arange(0, HEAD_TILE))[:, None]
    live = row < tl.load(rows)
    found = look_up(tables, row, live, pair, DIM, PAGE, PAGE_STRIDE, TABLE_WIDTH)
    if query_norm is not None:
        low_gain = _gain(query_norm, key_norm, head < HEADS, pair, live & (pair < HALF))
        high_gain = _gain(query_norm, key_norm, head < HEADS, pair + HALF, live & (pair < HALF))
    await_inputs(EARLY, live)
    if live:
        inside = (head < HEADS + 2 * KV_HEADS) & (pair < HALF)
        source = qkv + (row * (HEADS + 2 * KV_HEADS) + head) * DIM + pair
        low, high = tl.load(source, inside, 0.0).to(tl.float32), tl.load(source + HALF, inside, 0.0).to(tl.float32)
        if query_norm is not None:
            scale = tl.rsqrt(tl.sum(low * low + high * high, 1, keep_dims=True) / DIM + EPS)
            is_value = head >= HEADS + KV_HEADS
            low = tl.where(is_value, low, low * scale * low_gain)
            high = tl.where(is_value, high, high * scale * high_gain)
        rotate_and_store(low, high, head, found, source, inside, HEADS, KV_HEADS, DIM, PAGE)


@triton.jit
def _gain(
    query_norm: tl.tensor, key_norm: tl.tensor, is_query: tl.tensor, column: tl.tensor, inside: tl.tensor
) -> tl.tensor:
    return tl.where(is_query, tl.load(query_norm + column, inside), tl.load(key_norm + column, inside)).to(tl.float32)
