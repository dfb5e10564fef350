"""`attention`. A task is one KV head and one span: a few rows of one sequence, or the single row of a decode.

A *line* is one query head of one row. Every line folds its history into a running softmax, in segments cut at
multiples of `SEGMENT`. The lines that share its tile may reach further; those keys get a weight of exactly zero,
which changes no bit. So a line's result does not depend on its span.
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
)
from ekiden.worker.kernels.cpu.native.pointers import Pointer, load, on_stack, pair, store
from ekiden.worker.kernels.cpu.native.target import TILE_ROWS, inlined, kernel
from ekiden.worker.kernels.cpu.native.task import Task
from ekiden.worker.kernels.cpu.native.tile import Factors, multiply, streaming
from ekiden.worker.kernels.cpu.native.vectors import Vector, bitmask, first, fma, greatest, maximum, splat, total, where
from ekiden.worker.kernels.cpu.program import LANES, PANEL, STATE_EXTRA, Attention, Heads

SEGMENT = 128  # a multiple of every page size
_TILE_SIZE = TILE_ROWS * SEGMENT
# How many tokens the prefetching runs ahead of the reading.
_LEAD = 64

# A line's state is its weighted sum of values, then at these offsets from `head_dim`:
_DENOMINATORS, _SHIFT = LANES, 2 * LANES
# A weight is 2 ** (score + shift). The shift follows a new peak only when a weight would pass 2 ** _HEADROOM, which
# is rare, and so most segments need no rescaling.
_HEADROOM = 6.0


class _Tile(NamedTuple):
    """A few lines against one segment."""

    segment: Segment
    following: Segment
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
    scale = np.float32(LOG2_E / math.sqrt(layer.head_dim))
    for row in range(rows):
        query = qkv_head(layer, first_row + row, head * group)
        _begin(query, group, layer.head_dim, queries + row * group * layer.head_dim, states + row * group * state_size)
    for start in range(0, position + rows, SEGMENT):
        segment, following = _segment(op, task.block, head, start), _following(op, task, start + SEGMENT)
        warm_translations(layer, following)
        for line in range(0, lines, TILE_ROWS):
            height, state = min(TILE_ROWS, lines - line), states + line * state_size
            keys = min(SEGMENT, position + (line + height - 1) // group + 1 - start)
            if keys <= 0:
                continue
            # The first tile brings the segment into the cache for the others.
            tile = _Tile(segment, following, keys, height, line == 0)
            _score(layer, tile, queries + line * layer.head_dim, scores)
            visible, in_row = position + line // group + 1 - start, line % group
            for index in range(height):
                at = index * SEGMENT
                _weigh(scores + at, visible, scale, layer.head_dim, state + index * state_size, weights + at)
                visible, in_row = (visible + 1, 0) if in_row + 1 == group else (visible, in_row + 1)
            _mix(layer, tile, weights, state)
    for row in range(rows):
        out = op.out + ((first_row + row) * layer.heads + head * group) * layer.head_dim
        _end(states + row * group * state_size, group, layer.head_dim, out)


@inlined
def _segment(op: Attention, span: int, head: int, start: int) -> Segment:
    last_row = op.spans[span + 1] - 1
    size = min(SEGMENT, op.layer.positions[last_row] + 1 - start)
    return Segment(op.layer.slots[last_row], head, start, size)


@inlined
def _following(op: Attention, task: Task, start: int) -> Segment:
    """The segment that this thread is likeliest to need next."""
    span, head = task.block, task.part
    if start > op.layer.positions[op.spans[span + 1] - 1]:
        start = 0
        if not task.last:
            span, head = (span, head + 1) if head + 1 < task.parts else (span + 1, 0)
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
        store(state + (head_dim + _SHIFT), splat(math.inf))


@inlined
def _score(layer: Heads, tile: _Tile, queries: Pointer, scores: Pointer) -> None:
    """Queries times keys."""
    slot, head, start, _ = tile.segment
    for key in range(0, tile.keys, PANEL):
        left = in_page(layer, slot, head, start + key)
        if layer.key_columns == PANEL:
            right = left + LANES * pair(left)
        else:  # The next page exists only if it is needed.
            right = in_page(layer, slot, head, start + key + LANES) if key + LANES < tile.keys else left
        ahead = streaming(left, 0)
        if tile.prefetches:
            ahead = streaming(in_reading_order(layer, tile.segment, tile.following, key + _LEAD), PANEL)
        factors = Factors(left, right, layer.key_columns, layer.head_dim)
        multiply(tile.height, queries, layer.head_dim, factors, ahead, scores + key, SEGMENT, False)


@kernel
def _weigh(scores: Pointer, visible: int, scale: float, head_dim: int, state: Pointer, weights: Pointer) -> None:
    """Turn one line's scores into weights. The peak skips a NaN score, but its weight is NaN, and so is the result."""
    if visible < SEGMENT:
        for key in range(0, SEGMENT, LANES):
            store(scores + key, where(first(visible - key), load(scores + key), -math.inf))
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
        weight = _exp2_for(weights, fma(load(scores + key), scale, shift))
        store(weights + key, weight)
        denominators = denominators + weight
    store(state + (head_dim + _DENOMINATORS), denominators)


@inlined
def _exp2_for(weights: Pointer, x: Vector) -> Vector:
    """No more exactly than the weights are stored."""
    return rough_exp2(x) if pair(weights) == 2 else exp2(x)


@inlined
def _mix(layer: Heads, tile: _Tile, weights: Pointer, states: Pointer) -> None:
    """Add weights times values to the states."""
    slot, head, start, _ = tile.segment
    block, state_size = 1 << layer.block_bits, layer.head_dim + STATE_EXTRA
    for key in range(0, tile.keys, block):
        values, depth = in_page(layer, slot, layer.kv_heads + head, start + key), min(block, tile.keys - key)
        for dim in range(0, layer.head_dim, PANEL):
            left = values + dim * pair(values)
            # An odd vector of dims is taken twice; the copy lands in the state's spare vector.
            right = left + LANES * pair(values) if dim + LANES < layer.head_dim else left
            ahead = streaming(left, 0)
            if tile.prefetches:
                read = padded_size(tile.segment) + key + dim * depth // layer.head_dim
                ahead = streaming(in_reading_order(layer, tile.segment, tile.following, read + _LEAD), PANEL)
            factors = Factors(left, right, layer.head_dim, depth)
            multiply(tile.height, weights + key, SEGMENT, factors, ahead, states + dim, state_size, True)


@inlined
def _end(states: Pointer, lines: int, head_dim: int, out: Pointer) -> None:
    for line in range(lines):
        state = states + line * (head_dim + STATE_EXTRA)
        inverse = 1.0 / splat(total(load(state + (head_dim + _DENOMINATORS))))
        for dim in range(0, head_dim, LANES):
            store(out + (line * head_dim + dim), load(state + dim) * inverse)
