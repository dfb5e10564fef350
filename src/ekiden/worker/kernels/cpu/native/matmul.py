"""`matmul`. A task is one block of rows times one strip of the weights, here called a panel."""

import numpy as np

from ekiden.worker.kernels.cpu.native.exponential import LOG2_E, exp2
from ekiden.worker.kernels.cpu.native.lookahead import next_history
from ekiden.worker.kernels.cpu.native.pointers import (
    Pointer,
    address_of,
    load,
    on_stack,
    pair,
    prefetch_to_write,
    store_first,
)
from ekiden.worker.kernels.cpu.native.target import TILE_ROWS, inlined, kernel
from ekiden.worker.kernels.cpu.native.task import Task
from ekiden.worker.kernels.cpu.native.tile import Factors, Prefetch, multiply, streaming
from ekiden.worker.kernels.cpu.native.vectors import maximum
from ekiden.worker.kernels.cpu.program import LANES, PANEL, Matmul

_TILE_SIZE = TILE_ROWS * PANEL
# How many terms ahead of the reading a lone tile prefetches: enough to cover memory's latency, within the L1 cache.
_LEAD = 64
# About how many elements memory delivers while a full tile takes one term.
_PACE = 14


@kernel
def matmul(op: Matmul, task: Task) -> None:
    sums, following = on_stack(op.bias, _TILE_SIZE), _next_panel(op, task)
    panel, column = op.strips + task.part * PANEL * op.depth, task.part * (LANES if op.gated else PANEL)
    tiles = (task.end_row - task.first_row + TILE_ROWS - 1) // TILE_ROWS
    # Several tiles fetch a share of the next panel each, so that memory and arithmetic are busy together.
    share, fetched = (PANEL + tiles - 1) // tiles, 0
    for row in range(task.first_row, task.end_row, TILE_ROWS):
        rows, x = min(TILE_ROWS, task.end_row - row), op.x + row * op.depth
        if not address_of(op.unrounded_out):
            for index in range(rows):
                prefetch_to_write(op.out + ((row + index) * op.width + column))
        if tiles == 1 and op.depth > _LEAD:
            cut = op.depth - _LEAD
            _part(op, rows, x, panel, np.int64(0), cut, streaming(panel + _LEAD * PANEL, PANEL), sums)
            _part(op, rows, x, panel, cut, op.depth, streaming(following, PANEL), sums)
        else:
            share = min(share, PANEL - fetched)
            ahead = _spread(op, task, row + rows, following + fetched * op.depth, share)
            _part(op, rows, x, panel, np.int64(0), op.depth, ahead, sums)
            fetched += share
        if address_of(op.unrounded_out):
            _finish(op, task.part, sums, rows, op.unrounded_out + (row * op.width + column), op.width - column)
        else:
            _finish(op, task.part, sums, rows, op.out + (row * op.width + column), op.width - column)


@inlined
def _part(
    op: Matmul, rows: int, x: Pointer, panel: Pointer, start: int, end: int, ahead: Prefetch, sums: Pointer
) -> None:
    """Take the terms from `start` to `end`."""
    left = panel + start * PANEL
    factors = Factors(left, left + LANES * pair(panel), PANEL, end - start)
    multiply(rows, x + start, op.depth, factors, ahead, sums, PANEL, start > 0)


@inlined
def _spread(op: Matmul, task: Task, next_row: int, weights: Pointer, share: int) -> Prefetch:
    """A share of the next weights, and with what bandwidth is left the coming attention's pages or the next rows."""
    if share < _PACE:
        history, length = next_history(task.upcoming, (_PACE - share) * op.depth, op.x)
        if length:
            return Prefetch(weights, share, history, (length + op.depth - 1) // op.depth)
    next_x = op.x + (next_row if next_row < task.end_row else task.first_row) * op.depth
    return Prefetch(weights, share, next_x, TILE_ROWS)


@inlined
def _next_panel(op: Matmul, task: Task) -> Pointer:
    """The panel that this thread is likeliest to need next."""
    if task.last:
        return task.upcoming.panel
    return op.strips + (task.part + 1 if task.part + 1 < task.parts else 0) * PANEL * op.depth


@inlined
def _finish(op: Matmul, panel: int, sums: Pointer, rows: int, out: Pointer, columns: int) -> None:
    for row in range(rows):
        left, right = load(sums + row * PANEL), load(sums + (row * PANEL + LANES))
        if address_of(op.bias):
            left, right = left + load(op.bias + panel * PANEL), right + load(op.bias + (panel * PANEL + LANES))
        if op.gated:
            silu = left / (1.0 + exp2(maximum(left, -87.0) * -LOG2_E))
            store_first(out + row * op.width, silu * right, columns)
        else:
            store_first(out + row * op.width, left, columns)
            store_first(out + (row * op.width + LANES), right, columns - LANES)
