"""`attention`. A task is one KV head and one span: a few rows of one sequence, or the single row of a decode.

A *line* is one query head of one row. Every line folds its history into a running softmax, in segments cut at
multiples of `SEGMENT`. The lines that share its tile may reach further; those keys get a weight of exactly zero,
which changes no bit. So a line's result does not depend on its span.
"""

import math

from ekiden.worker.kernels.cpu.native.pages import head_in_page, qkv_head
from ekiden.worker.kernels.cpu.native.pointers import Pointer, load, on_stack, store
from ekiden.worker.kernels.cpu.native.target import TILE_ROWS, inlined, kernel
from ekiden.worker.kernels.cpu.native.task import Task
from ekiden.worker.kernels.cpu.native.tile import multiply
from ekiden.worker.kernels.cpu.native.vectors import LOG2_E, exp2, first, fma, greatest, maximum, splat, total, where
from ekiden.worker.kernels.cpu.program import LANES, PANEL, STATE_EXTRA, Attention, Heads

SEGMENT = 128  # a multiple of every page size
_TILE_SIZE = TILE_ROWS * SEGMENT

# A line's state is its weighted sum of values, then at these offsets from `head_dim`:
_DENOMINATORS, _MAXIMUM = LANES, 2 * LANES


@kernel
def attention(op: Attention, task: Task) -> None:
    layer, head = op.layer, task.part
    group, state_size = layer.heads // layer.kv_heads, layer.head_dim + STATE_EXTRA
    first_row, rows = op.spans[task.block], op.spans[task.block + 1] - op.spans[task.block]
    slot, position, lines = layer.slots[first_row], layer.positions[first_row], rows * group
    queries = op.queries + task.member * op.max_lines * layer.head_dim
    states = op.states + task.member * op.max_lines * state_size
    scores, weights = on_stack(states, _TILE_SIZE), on_stack(queries, _TILE_SIZE)
    for row in range(rows):
        query = qkv_head(layer, first_row + row, head * group)
        _begin(query, group, layer.head_dim, queries + row * group * layer.head_dim, states + row * group * state_size)
    for start in range(0, position + rows, SEGMENT):
        ahead = _next_keys(op, task, start + SEGMENT, position + rows)
        for line in range(0, lines, TILE_ROWS):
            height, state = min(TILE_ROWS, lines - line), states + line * state_size
            keys = min(SEGMENT, position + (line + height - 1) // group + 1 - start)
            if keys <= 0:
                continue
            # The first tile brings the segment into the cache for the others.
            pace = PANEL if line == 0 else 0
            _score(layer, slot, head, start, keys, queries + line * layer.head_dim, height, scores, pace)
            visible, in_row = position + line // group + 1 - start, line % group
            for index in range(height):
                at = index * SEGMENT
                _weigh(scores + at, min(visible, keys), keys, layer.head_dim, state + index * state_size, weights + at)
                visible, in_row = (visible + 1, 0) if in_row + 1 == group else (visible, in_row + 1)
            _mix(layer, slot, head, start, keys, weights, height, state, ahead, pace)
    for row in range(rows):
        out = op.out + ((first_row + row) * layer.heads + head * group) * layer.head_dim
        _end(states + row * group * state_size, group, layer.head_dim, out)


@inlined
def _next_keys(op: Attention, task: Task, start: int, end: int) -> tuple[int, int, int, int]:
    """The slot, head, first position and last position of the keys that this thread is likeliest to need next."""
    block, head = task.block, task.part
    if start >= end and not task.last:
        start = 0
        block, head = (block, head + 1) if head + 1 < task.parts else (block + 1, 0)
    last_row = op.spans[block + 1] - 1
    return op.layer.slots[last_row], head, start, op.layer.positions[last_row]


@inlined
def _begin(query: Pointer, lines: int, head_dim: int, queries: Pointer, states: Pointer) -> None:
    for index in range(0, lines * head_dim, LANES):
        store(queries + index, load(query + index))
    for line in range(lines):
        state = states + line * (head_dim + STATE_EXTRA)
        for index in range(0, head_dim + _MAXIMUM, LANES):
            store(state + index, splat(0.0))
        store(state + (head_dim + _MAXIMUM), splat(-math.inf))


@inlined
def _score(
    layer: Heads, slot: int, head: int, start: int, keys: int, queries: Pointer, height: int, scores: Pointer, pace: int
) -> None:
    """Queries times keys, while the values of those keys are prefetched."""
    depth, in_page = layer.head_dim, (1 << layer.block_bits) - 1
    to_values = layer.kv_heads * depth << layer.block_bits
    for key in range(0, keys, PANEL):
        # With nothing left for the second strip, its page may not exist.
        second = key + LANES if key + LANES < keys else key
        left = head_in_page(layer, slot, start + key, head) + (key & in_page) * depth
        right = head_in_page(layer, slot, start + second, head) + (second & in_page) * depth
        multiply(height, queries, depth, left, right, depth, scores + key, SEGMENT, False, left + to_values, pace)


@inlined
def _weigh(scores: Pointer, visible: int, keys: int, head_dim: int, state: Pointer, weights: Pointer) -> None:
    """Turn one line's scores into weights, and rescale its state to the new maximum.

    The maximum skips a NaN score, but its weight is NaN, and so is the result.
    """
    scale = splat(LOG2_E / math.sqrt(head_dim))
    for key in range(max(visible, 0) & -LANES, keys, LANES):
        store(scores + key, where(first(visible - key), load(scores + key), -math.inf))
    peak = splat(-math.inf)
    for key in range(0, keys, LANES):
        peak = maximum(peak, load(scores + key))
    previous = load(state + (head_dim + _MAXIMUM))
    peak = maximum(previous, greatest(peak) * scale)
    store(state + (head_dim + _MAXIMUM), peak)
    shrink = exp2(previous - peak)
    for dim in range(0, head_dim, LANES):
        store(state + dim, load(state + dim) * shrink)
    denominators, shift = load(state + (head_dim + _DENOMINATORS)) * shrink, 0.0 - peak
    for key in range(0, keys, LANES):
        weight = exp2(fma(load(scores + key), scale, shift))
        store(weights + key, weight)
        denominators = denominators + weight
    store(state + (head_dim + _DENOMINATORS), denominators)


@inlined
def _mix(
    layer: Heads,
    slot: int,
    head: int,
    start: int,
    keys: int,
    weights: Pointer,
    height: int,
    states: Pointer,
    ahead: tuple[int, int, int, int],
    pace: int,
) -> None:
    """Add weights times values to the states, while the keys `ahead` are prefetched."""
    block, state_size = 1 << layer.block_bits, layer.head_dim + STATE_EXTRA
    next_slot, next_head, next_start, next_last = ahead
    for key in range(0, keys, block):
        values = head_in_page(layer, slot, start + key, layer.kv_heads + head)
        next_keys = head_in_page(layer, next_slot, min(next_start + key, next_last), next_head)
        for dim in range(0, layer.head_dim, PANEL):
            left = values + dim * block
            # An odd strip out is taken twice; the copy lands in the state's spare strip.
            right = left + LANES * block if dim + LANES < layer.head_dim else left
            depth, fetch = min(block, keys - key), next_keys + dim * block
            multiply(height, weights + key, SEGMENT, left, right, depth, states + dim, state_size, True, fetch, pace)


@inlined
def _end(states: Pointer, lines: int, head_dim: int, out: Pointer) -> None:
    for line in range(lines):
        state = states + line * (head_dim + STATE_EXTRA)
        inverse = 1.0 / splat(total(load(state + (head_dim + _DENOMINATORS))))
        for dim in range(0, head_dim, LANES):
            store(out + (line * head_dim + dim), load(state + dim) * inverse)
