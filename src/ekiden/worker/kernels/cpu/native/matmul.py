"""`matmul`. A task is one block of rows times one panel of the weights."""

import math
from typing import NamedTuple

from ekiden.worker.kernels.cpu.native.compression import Quads, expand, is_compressed
from ekiden.worker.kernels.cpu.native.exponential import LOG2_E, exp2
from ekiden.worker.kernels.cpu.native.lookahead import next_history
from ekiden.worker.kernels.cpu.native.pointers import (
    Pointer,
    address_of,
    as_floats,
    element_bytes,
    is_quantized,
    load,
    load_first,
    on_stack,
    pair,
    pointer_like,
    prefetch,
    prefetch_to_write,
    retyped,
    store,
    store_first,
)
from ekiden.worker.kernels.cpu.native.target import ACCUMULATORS, TILE_ROWS, inlined, kernel
from ekiden.worker.kernels.cpu.native.task import Task
from ekiden.worker.kernels.cpu.native.tile import QUAD_ROWS, Columns, Prefetch, multiply
from ekiden.worker.kernels.cpu.native.vectors import Vector, fma, maximum
from ekiden.worker.kernels.cpu.program import GAP, GROUP, GROUP_STRIDE, LANES, PANEL, QUAD, SILU, Matmul, widened_stride

# For up to that many rows, a compressed panel is expanded that many terms at a time, which stay in the L1 cache.
_SLICED_ROWS, _SLICE = 64, 192
_SUMS = _SLICED_ROWS * PANEL
# How many bytes ahead of the reading a lone tile prefetches: enough to cover memory's latency, within the L1 cache.
_LEAD, _CACHE_LINE = 6144, 64
# About how many elements memory delivers while a full tile takes one term.
_PACE = 14
# GELU is x * sigmoid(x * (_GELU_LINEAR + _GELU_CUBIC * x * x)).
_GELU_LINEAR = math.sqrt(8 / math.pi)
_GELU_CUBIC = 0.044715 * _GELU_LINEAR
_widened_stride = inlined(widened_stride)


class _Block(NamedTuple):
    first_panel: int  # of its expert
    first_row: int
    end_row: int


@kernel
def matmul(op: Matmul, task: Task) -> None:
    sums, block, following = on_stack(op.bias, _SUMS), _block(op, task, task.block), _next_panel(op, task)
    (inputs, stride), bounds = _inputs(op, task, block), op.panels + (block.first_panel + task.part)
    prefetch(bounds + _CACHE_LINE // 8)
    panel, height = pointer_like(bounds[0], op.expanded), block.end_row - block.first_row
    compressed, vectors_read = is_compressed(bounds, op.depth, panel), on_stack(bounds, 1)
    pace = (bounds[1] - bounds[0] + op.depth - 1) // op.depth  # in bytes a term
    if height <= QUAD_ROWS if compressed else 2 * height <= ACCUMULATORS:
        _claim(op, task, block.first_row, height)
        _stream(op, height, inputs, stride, bounds, following, pace, sums)
        _finish(op, task, block, block.first_row, height, inputs, sums)
        return
    vectors_read[0], sliced = 0, compressed and height <= _SLICED_ROWS
    for start in range(0, op.depth, _SLICE if sliced else op.depth):
        depth = min(_SLICE, op.depth - start) if sliced else op.depth
        weights = op.expanded + task.member * PANEL * op.depth if compressed else panel
        if compressed:
            expand(Quads(panel, vectors_read, depth), weights)
        for index in range(0, height, TILE_ROWS):
            row, rows, x = block.first_row + index, min(TILE_ROWS, height - index), inputs + index * stride
            # Tiles fetch a share of the next panel each, so that memory and arithmetic are busy together.
            share = pace * (index + rows) // height - pace * index // height
            next_x = x + (start + rows * stride) if index + rows < height else inputs
            ahead, following = _spread(op, task, next_x, following, share, depth), following + share * depth
            tile, ends = sums + (index * PANEL if sliced else 0), start + depth == op.depth
            if ends:
                _claim(op, task, row, rows)
            multiply(rows, x + start, stride, _columns(weights, depth), ahead, tile, PANEL, start > 0)
            if ends:
                _finish(op, task, block, row, rows, x, tile)


@inlined
def _block(op: Matmul, task: Task, index: int) -> _Block:
    expert, first_row, end_row = 0, task.first_row, task.end_row
    if address_of(op.blocks):
        expert, first_row, end_row = op.blocks[3 * index], op.blocks[3 * index + 1], op.blocks[3 * index + 2]
    return _Block(expert * task.parts, first_row, end_row)


@inlined
def _inputs(op: Matmul, task: Task, block: _Block) -> tuple[Pointer, int]:
    """The block's rows as `Factors`, and their stride."""
    if is_quantized(op.expanded) or element_bytes(op.x) == element_bytes(op.widened):
        return retyped(op.x, op.widened) + block.first_row * op.x_stride, op.x_stride
    widened, stride = op.widened + task.member * op.widened_size, _widened_stride(op.depth)
    for row in range(block.end_row - block.first_row if task.first else 0):
        x = op.x + (block.first_row + row) * op.x_stride
        for term in range(0, op.depth, LANES):
            store(widened + (row * stride + term), load_first(x + term, op.depth - term))
    return widened, stride


@inlined
def _columns(start: Pointer, depth: int) -> Columns:
    return Columns(start, start + LANES * pair(start), PANEL, depth)


@inlined
def _stream(
    op: Matmul, rows: int, x: Pointer, stride: int, bounds: Pointer, following: int, pace: int, sums: Pointer
) -> None:
    """A lone tile, which takes its panel straight from memory."""
    panel, vectors_read = pointer_like(bounds[0], op.expanded), on_stack(bounds, 1)
    start = vectors_read[0] = 0
    # Where it turns to prefetching the next panel, if that lies elsewhere. Int8 can pause only between groups.
    cut = max(op.depth - _LEAD // pace, 0) & -(GROUP if is_quantized(panel) else QUAD)
    while start < op.depth:
        end = cut if start < cut and following != bounds[1] else op.depth
        source = bounds[0] + _LEAD if start < cut else following
        ahead = Prefetch(source, pace, source + pace * pair(panel) // 2, pace)
        terms = x + (start // GROUP * GROUP_STRIDE if is_quantized(panel) else start)
        if is_compressed(bounds, op.depth, panel):
            quads = Quads(panel, vectors_read, end - start)
            multiply(rows, terms, stride, quads, ahead, sums, PANEL, start > 0)
        else:
            multiply(rows, terms, stride, _columns(panel + start * PANEL, end - start), ahead, sums, PANEL, start > 0)
        start = end


@inlined
def _spread(op: Matmul, task: Task, next_x: Pointer, weights: int, share: int, depth: int) -> Prefetch:
    """A share of the next weights, and with what bandwidth is left the coming attention's pages or the next rows."""
    spare = _PACE * element_bytes(op.expanded) - share
    if spare > 0:
        history, length = next_history(task.upcoming, spare * depth)
        if length:
            return Prefetch(weights, share, history, (length + depth - 1) // depth)
    return Prefetch(weights, share, address_of(next_x), TILE_ROWS * element_bytes(next_x))


@inlined
def _next_panel(op: Matmul, task: Task) -> int:
    """The address of the panel that this thread is likeliest to need next."""
    if task.last:
        return task.upcoming.panel
    block, part = (task.block, task.part + 1) if task.part + 1 < task.parts else (task.block + 1, 0)
    return int(op.panels[_block(op, task, block).first_panel + part])


@inlined
def _first_column(op: Matmul, task: Task) -> int:
    return task.part * (LANES if op.activation else PANEL)


@inlined
def _claim(op: Matmul, task: Task, first_row: int, rows: int) -> None:
    """Fetch the lines that the results will go to."""
    for row in range(first_row, first_row + (0 if address_of(op.unrounded_out) else rows)):
        prefetch_to_write(op.out + (row * op.out_stride + _first_column(op, task)))


@kernel
def _finish(op: Matmul, task: Task, block: _Block, first_row: int, rows: int, x: Pointer, sums: Pointer) -> None:
    panel, column = block.first_panel + task.part, _first_column(op, task)
    if address_of(op.unrounded_out):
        _write(op, panel, x, sums, rows, op.unrounded_out + (first_row * op.out_stride + column), op.width - column)
    else:
        _write(op, panel, x, sums, rows, op.out + (first_row * op.out_stride + column), op.width - column)


@inlined
def _write(op: Matmul, panel: int, x: Pointer, sums: Pointer, rows: int, out: Pointer, columns: int) -> None:
    for row in range(rows):
        left, right = load(sums + row * PANEL), load(sums + (row * PANEL + LANES))
        if is_quantized(op.expanded):
            correction = as_floats(x + ((row + 1) * op.x_stride - GAP))[0]
            left, right = left + correction, right + correction
            left, right = left * load(op.scales + panel * PANEL), right * load(op.scales + (panel * PANEL + LANES))
        if address_of(op.bias):
            left, right = left + load(op.bias + panel * PANEL), right + load(op.bias + (panel * PANEL + LANES))
        if op.activation:
            store_first(out + row * op.out_stride, _activate(left, op.activation) * right, columns)
        else:
            store_first(out + row * op.out_stride, left, columns)
            store_first(out + (row * op.out_stride + LANES), right, columns - LANES)


@inlined
def _activate(x: Vector, activation: int) -> Vector:
    logit = x if activation == SILU else x * fma(x * x, _GELU_CUBIC, _GELU_LINEAR)
    return x / (1.0 + exp2(maximum(logit, -87.0) * -LOG2_E))
