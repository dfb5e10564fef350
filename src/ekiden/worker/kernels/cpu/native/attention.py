"""`attention`. A task is one KV head and one span: a few rows of one sequence, or the single row of a decode.

A *line* is one query head of one row. Every line folds its history into a running softmax, in segments cut at
multiples of `SEGMENT`. The lines that share its tile may reach further either way; those keys get a weight of exactly
zero, which changes no bit. So a line's result does not depend on its span, whose first segment starts with the strip
that its window starts in. An FP8 cache is widened to the dtype a segment at a time.

The softmax starts afresh at every multiple of `STRETCH`, and the stretches are merged in order. So when a step has too
few tasks for the threads, each stretch can be a task of its own, and `join` merges them to the same bits.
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
from ekiden.worker.kernels.cpu.program import LANES, PANEL, SEGMENT, STATE_EXTRA, STRETCH, Attention, Heads, Join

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


class _Keys(NamedTuple):
    """The part of a span's history that a task takes."""

    span: int
    head: int
    start: int
    end: int


@kernel
def attention(op: Attention, task: Task) -> None:
    layer, cuts, (span, head, start, end) = op.layer, op.cuts[0], _keys(op, task.block, task.part)
    group, state_size = layer.heads // layer.kv_heads, layer.head_dim + STATE_EXTRA
    first_row, rows = op.spans[span], op.spans[span + 1] - op.spans[span]
    queries = op.queries + task.member * op.max_lines * layer.head_dim
    states = op.states + task.member * 2 * op.max_lines * state_size
    totals = states + op.max_lines * state_size
    for row in range(rows):
        query = qkv_head(layer, first_row + row, head * group)
        for index in range(0, group * layer.head_dim, LANES):
            store(queries + (row * group * layer.head_dim + index), load(query + index))
    _clear(totals, rows * group, layer.head_dim)
    while start < end:
        _clear(states, rows * group, layer.head_dim)
        stop = min((start | STRETCH - 1) + 1, end)
        _fold(op, task, _Keys(span, head, start, stop), end, queries, states)
        for line in range(rows * group):
            _merge(totals + line * state_size, states + line * state_size, layer.head_dim)
        start = stop
    for line in range(rows * group):
        place, state = (
            (first_row + line // group) * layer.heads + head * group + line % group,
            totals + line * state_size,
        )
        if cuts == 1:
            _end(state, layer.head_dim, op.value_scale, op.out + place * layer.head_dim)
            continue
        for index in range(0, state_size, LANES):
            store(op.shares + ((place * cuts + task.block % cuts) * state_size + index), load(state + index))


@kernel
def join(op: Join, row: int, _: Task) -> None:
    cuts, state_size = op.cuts[0], op.head_dim + STATE_EXTRA
    for place in range(row * op.heads, (row + 1) * op.heads):
        state = op.shares + place * cuts * state_size
        for cut in range(1, cuts):
            _merge(state, state + cut * state_size, op.head_dim)
        _end(state, op.head_dim, op.value_scale, op.out + place * op.head_dim)


@inlined
def _keys(op: Attention, block: int, head: int) -> _Keys:
    span, cut = divmod(block, op.cuts[0])
    start, end = (
        window_start(op.layer, op.layer.positions[op.spans[span]]),
        op.layer.positions[op.spans[span + 1] - 1] + 1,
    )
    if op.cuts[0] > 1:
        start, end = max(start, cut * STRETCH), min(end, (cut + 1) * STRETCH)
    return _Keys(span, head, start, end)


@inlined
def _fold(op: Attention, task: Task, stretch: _Keys, task_end: int, queries: Pointer, states: Pointer) -> None:
    layer, (span, head, start, stop) = op.layer, stretch
    group, state_size = layer.heads // layer.kv_heads, layer.head_dim + STATE_EXTRA
    position, lines = layer.positions[op.spans[span]], (op.spans[span + 1] - op.spans[span]) * group
    scores, weights = on_stack(states, _TILE_SIZE), on_stack(queries, _TILE_SIZE)
    widened, scale = op.widened + task.member * 2 * SEGMENT * layer.head_dim, np.float32(LOG2_E * op.score_scale)
    while start < stop:
        segment = _segment(op, _Keys(span, head, start, stop))
        following = _following(op, task, _Keys(span, head, start + segment.size, task_end), segment)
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


@inlined
def _segment(op: Attention, keys: _Keys) -> Segment:
    """The first of them."""
    size = min(SEGMENT - (keys.start & (SEGMENT - 1)), keys.end - keys.start)
    return Segment(op.layer.slots[op.spans[keys.span]], keys.head, keys.start, size)


@inlined
def _following(op: Attention, task: Task, rest: _Keys, current: Segment) -> Segment:
    """The segment that this thread is likeliest to need next."""
    if rest.start >= rest.end and not task.last:
        block, head = (task.block, task.part + 1) if task.part + 1 < task.parts else (task.block + 1, 0)
        rest = _keys(op, block, head)
    return _segment(op, rest) if rest.start < rest.end else current


@inlined
def _clear(states: Pointer, lines: int, head_dim: int) -> None:
    for line in range(lines):
        state = states + line * (head_dim + STATE_EXTRA)
        for index in range(0, head_dim + _SHIFT, LANES):
            store(state + index, splat(0.0))
        store(state + (head_dim + _SHIFT), splat(_FIRST_SHIFT))


@inlined
def _merge(state: Pointer, later: Pointer, head_dim: int) -> None:
    """Merging with a clear state, on either side, changes no bit."""
    own, other = load(state + (head_dim + _SHIFT)), load(later + (head_dim + _SHIFT))
    shift = where(other < own, other, own)
    own, other = exp2(shift - own), exp2(shift - other)
    for index in range(0, head_dim + _SHIFT, LANES):
        store(state + index, fma(load(later + index), other, load(state + index) * own))
    store(state + (head_dim + _SHIFT), shift)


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
        multiply(tile.height, queries, layer.head_dim, factors, ahead, scores + key, SEGMENT, np.bool_(False))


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
            multiply(tile.height, weights + key, SEGMENT, factors, ahead, states + dim, state_size, np.bool_(True))


@inlined
def _end(state: Pointer, head_dim: int, scale: float, out: Pointer) -> None:
    inverse = scale / splat(total(load(state + (head_dim + _DENOMINATORS))))
    for dim in range(0, head_dim, LANES):
        store(out + dim, load(state + dim) * inverse)
