"""`attention`. A task is one KV head and one span: a few rows of one sequence, or the single row of a decode.

A *line* is one query head of one row. Every line folds its history into a running softmax, in segments cut at
multiples of `SEGMENT`. The lines that share its tile may reach further either way; those keys get a weight of exactly
zero, which changes no bit. So a line's result does not depend on its span, whose first segment starts with the strip
that its window starts in. An FP8 cache is widened to the dtype a segment at a time.
"""

import math
from typing import NamedTuple

import numpy as np

from ekiden.worker.kernels.cpu.native.exponential import LOG2_E, exp2, rough_exp2
from ekiden.worker.kernels.cpu.native.pages import (
    Segment,
    in_page,
    in_reading_order,
    padded_size,
    qkv_head,
    warm_translations,
    window_start,
)
from ekiden.worker.kernels.cpu.native.pointers import (
    Pointer,
    is_quantized,
    load,
    on_stack,
    pair,
    prefetch,
    retyped,
    store,
    store_rounded,
)
from ekiden.worker.kernels.cpu.native.target import TILE_ROWS, inlined, kernel
from ekiden.worker.kernels.cpu.native.task import Task
from ekiden.worker.kernels.cpu.native.tile import Columns, multiply, streaming
from ekiden.worker.kernels.cpu.native.vectors import Vector, bitmask, first, fma, greatest, maximum, splat, total, where
from ekiden.worker.kernels.cpu.program import LANES, PANEL, SEGMENT, STATE_EXTRA, Attention, Heads

_TILE_SIZE = TILE_ROWS * SEGMENT
# How many tokens the prefetching runs ahead of the reading.
_LEAD = 64
_CACHE_LINE = 64
_KEYS, _VALUES = np.int64(0), np.int64(1)

# A line's state is its weighted sum of values, then at these offsets from `head_dim`:
_DENOMINATORS, _SHIFT = LANES, 2 * LANES
# A weight is 2 ** (score + shift). The shift follows a new peak only when a weight would pass 2 ** _HEADROOM, which
# is rare, and so most segments need no rescaling.
_HEADROOM = 6.0
# Above any real shift, but finite: a line may see nothing of its span's first segment.
_FIRST_SHIFT = 2.0**100


class _Tile(NamedTuple):
    """A few lines against one segment."""

    segment: Segment
    following: Segment
    widened: Pointer
    keys: int  # how many of the segment's keys its last line sees
    height: int
    prefetches: bool


@kernel
def attention(op: Attention, task: Task) -> None:
    layer, head = op.layer, task.part
    group, state_size = layer.heads // layer.kv_heads, layer.head_dim + STATE_EXTRA
    first_row, rows = op.spans[task.block], op.spans[task.block + 1] - op.spans[task.block]
    position, lines = layer.positions[first_row], rows * group
    queries = op.queries + task.member * op.max_lines * layer.head_dim
    states = op.states + task.member * op.max_lines * state_size
    scores, weights = on_stack(states, _TILE_SIZE), on_stack(queries, _TILE_SIZE)
    widened, scale = op.widened + task.member * 2 * SEGMENT * layer.head_dim, np.float32(LOG2_E * op.score_scale)
    for row in range(rows):
        query = qkv_head(layer, first_row + row, head * group)
        _begin(query, group, layer.head_dim, queries + row * group * layer.head_dim, states + row * group * state_size)
    start = window_start(layer, position)
    while start < position + rows:
        segment = _segment(op, task.block, head, start)
        following = _following(op, task, start + segment.size)
        warm_translations(layer, following)
        if is_quantized(layer.keys):
            _widen(layer, segment, following, widened)
        for line in range(0, lines, TILE_ROWS):
            height, state = min(TILE_ROWS, lines - line), states + line * state_size
            keys = min(segment.size, position + (line + height - 1) // group + 1 - start)
            if keys <= 0:
                continue
            # The first tile brings the segment into the cache for the others.
            tile = _Tile(segment, following, widened, keys, height, line == 0 and not is_quantized(layer.keys))
            _score(layer, tile, queries + line * layer.head_dim, scores)
            end, in_row = position + line // group + 1 - start, line % group
            for index in range(height):
                at = index * SEGMENT
                _hide(scores + at, max(end - layer.window, min(op.first_key - start, end - 1)), min(end, keys))
                _weigh(scores + at, scale, layer.head_dim, state + index * state_size, weights + at, layer.qkv)
                end, in_row = (end + 1, 0) if in_row + 1 == group else (end, in_row + 1)
            _mix(layer, tile, weights, state)
        start += segment.size
    for row in range(rows):
        out = op.out + ((first_row + row) * layer.heads + head * group) * layer.head_dim
        _end(states + row * group * state_size, group, layer.head_dim, op.value_scale, out)


@inlined
def _segment(op: Attention, span: int, head: int, start: int) -> Segment:
    last_row = op.spans[span + 1] - 1
    size = min(SEGMENT - (start & (SEGMENT - 1)), op.layer.positions[last_row] + 1 - start)
    return Segment(op.layer.slots[last_row], head, start, size)


@inlined
def _following(op: Attention, task: Task, start: int) -> Segment:
    """The segment that this thread is likeliest to need next."""
    span, head = task.block, task.part
    if start > op.layer.positions[op.spans[span + 1] - 1]:
        if not task.last:
            span, head = (span, head + 1) if head + 1 < task.parts else (span + 1, 0)
        start = window_start(op.layer, op.layer.positions[op.spans[span]])
    following: Segment = _segment(op, span, head, start)
    return following


@inlined
def _begin(query: Pointer, lines: int, head_dim: int, queries: Pointer, states: Pointer) -> None:
    for index in range(0, lines * head_dim, LANES):
        store(queries + index, load(query + index))
    for line in range(lines):
        state = states + line * (head_dim + STATE_EXTRA)
        for index in range(0, head_dim + _SHIFT, LANES):
            store(state + index, splat(0.0))
        store(state + (head_dim + _SHIFT), splat(_FIRST_SHIFT))


@inlined
def _widen(layer: Heads, segment: Segment, following: Segment, widened: Pointer) -> None:
    slot, head, start, size = segment
    for half in range(2):
        for key in range(0, size, layer.key_columns):
            source = in_page(layer, slot, half * layer.kv_heads + head, start + key)
            target = widened + (half * SEGMENT + key) * layer.head_dim
            ahead = in_reading_order(layer, segment, following, half * padded_size(segment) + key + _LEAD)
            for line in range(0, layer.key_columns * layer.head_dim, _CACHE_LINE):
                prefetch(ahead + line)
                for index in range(0, _CACHE_LINE, LANES):
                    store(target + (line + index), load(source + (line + index)))


@inlined
def _from(layer: Heads, tile: _Tile, half: int, key: int) -> Pointer:
    """The segment's `_KEYS` or `_VALUES` from that one on, in the dtype."""
    if is_quantized(layer.keys):
        return tile.widened + (half * SEGMENT + key) * layer.head_dim
    slot, head, start, _ = tile.segment
    return retyped(in_page(layer, slot, half * layer.kv_heads + head, start + key), tile.widened)


@inlined
def _score(layer: Heads, tile: _Tile, queries: Pointer, scores: Pointer) -> None:
    """Queries times keys."""
    for key in range(0, tile.keys, PANEL):
        left = _from(layer, tile, _KEYS, key)
        if layer.key_columns == PANEL:
            right = left + LANES * pair(left)
        else:  # The next page exists only if it is needed.
            right = _from(layer, tile, _KEYS, key + LANES) if key + LANES < tile.keys else left
        ahead = streaming(left, 0)
        if tile.prefetches:
            ahead = streaming(in_reading_order(layer, tile.segment, tile.following, key + _LEAD), PANEL)
        factors = Columns(left, right, layer.key_columns, layer.head_dim)
        multiply(tile.height, queries, layer.head_dim, factors, ahead, scores + key, SEGMENT, False)


@inlined
def _hide(scores: Pointer, start: int, end: int) -> None:
    """Leave a line only the scores from `start` to `end`."""
    for key in range(0, min(start, SEGMENT), LANES):
        store(scores + key, where(first(start - key), -math.inf, load(scores + key)))
    if end < SEGMENT:
        for key in range(0, SEGMENT, LANES):
            store(scores + key, where(first(end - key), load(scores + key), -math.inf))


@kernel
def _weigh(scores: Pointer, scale: float, head_dim: int, state: Pointer, weights: Pointer, like: Pointer) -> None:
    """Turn one line's scores into weights, rounded to what `like` points to.

    The peak skips a NaN score, but its weight is NaN, and so is the result.
    """
    peak = splat(-math.inf)
    for key in range(0, SEGMENT, LANES):
        peak = maximum(peak, load(scores + key))
    shift, denominators = load(state + (head_dim + _SHIFT)), load(state + (head_dim + _DENOMINATORS))
    if bitmask(fma(peak, scale, shift) > _HEADROOM):
        previous, shift = shift, splat(greatest(peak)) * -scale
        shrink = exp2(shift - previous)
        store(state + (head_dim + _SHIFT), shift)
        denominators = denominators * shrink
        for dim in range(0, head_dim, LANES):
            store(state + dim, load(state + dim) * shrink)
    for key in range(0, SEGMENT, LANES):
        weight = _exp2_for(like, fma(load(scores + key), scale, shift))
        store_rounded(weights + key, weight, like)
        denominators = denominators + weight
    store(state + (head_dim + _DENOMINATORS), denominators)


@inlined
def _exp2_for(like: Pointer, x: Vector) -> Vector:
    """No more exactly than the weights are rounded."""
    return rough_exp2(x) if pair(like) == 2 else exp2(x)


@inlined
def _mix(layer: Heads, tile: _Tile, weights: Pointer, states: Pointer) -> None:
    """Add weights times values to the states."""
    block, state_size = 1 << layer.block_bits, layer.head_dim + STATE_EXTRA
    for page in range(-(tile.segment.start & (block - 1)), tile.keys, block):
        key = max(page, 0)
        values, depth = _from(layer, tile, _VALUES, key), min(page + block, tile.keys) - key
        for dim in range(0, layer.head_dim, PANEL):
            left = values + dim * pair(values)
            # An odd vector of dims is taken twice; the copy lands in the state's spare vector.
            right = left + LANES * pair(values) if dim + LANES < layer.head_dim else left
            ahead = streaming(left, 0)
            if tile.prefetches:
                read = padded_size(tile.segment) + key + dim * depth // layer.head_dim
                ahead = streaming(in_reading_order(layer, tile.segment, tile.following, read + _LEAD), PANEL)
            factors = Columns(left, right, layer.head_dim, depth)
            multiply(tile.height, weights + key, SEGMENT, factors, ahead, states + dim, state_size, True)


@inlined
def _end(states: Pointer, lines: int, head_dim: int, scale: float, out: Pointer) -> None:
    for line in range(lines):
        state = states + line * (head_dim + STATE_EXTRA)
        inverse = scale / splat(total(load(state + (head_dim + _DENOMINATORS))))
        for dim in range(0, head_dim, LANES):
            store(out + (line * head_dim + dim), load(state + dim) * inverse)
