"""`matmul`. A task is one block of rows times one panel: two strips, which in a gated matrix are gate and up."""

from ekiden.worker.kernels.cpu.native.pointers import (
    Pointer,
    address_of,
    load,
    on_stack,
    prefetch_to_write,
    store_first,
)
from ekiden.worker.kernels.cpu.native.target import TILE_ROWS, inlined, kernel
from ekiden.worker.kernels.cpu.native.task import Task
from ekiden.worker.kernels.cpu.native.tile import multiply
from ekiden.worker.kernels.cpu.native.vectors import LOG2_E, exp2, maximum
from ekiden.worker.kernels.cpu.program import LANES, PANEL, Matmul

_TILE_SIZE = TILE_ROWS * PANEL


@kernel
def matmul(op: Matmul, task: Task) -> None:
    sums = on_stack(op.bias, _TILE_SIZE)
    left = op.strips + task.part * PANEL * op.depth
    right = left + LANES * op.depth
    column = task.part * (LANES if op.gated else PANEL)
    # The next panel is fetched evenly over this one's tiles, so that memory and arithmetic are busy together.
    tiles = (task.end_row - task.first_row + TILE_ROWS - 1) // TILE_ROWS
    pace = (LANES + tiles - 1) // tiles * 2
    ahead = _next_panel(op, task)
    fetched = 0
    for row in range(task.first_row, task.end_row, TILE_ROWS):
        rows = min(TILE_ROWS, task.end_row - row)
        if not address_of(op.unrounded_out):
            for index in range(rows):
                prefetch_to_write(op.out + ((row + index) * op.width + column))
        pace = min(pace, PANEL - fetched)
        x = op.x + row * op.depth
        multiply(rows, x, op.depth, left, right, op.depth, sums, PANEL, False, ahead + fetched * op.depth, pace)
        fetched += pace
        if address_of(op.unrounded_out):
            _finish(op, task.part, sums, rows, op.unrounded_out + (row * op.width + column), op.width - column)
        else:
            _finish(op, task.part, sums, rows, op.out + (row * op.width + column), op.width - column)


@inlined
def _next_panel(op: Matmul, task: Task) -> Pointer:
    """The panel that this thread is likeliest to need next."""
    if task.last:
        return op.next_strips + op.next_panels * task.member // task.members * PANEL * op.next_depth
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
