"""What a kernel is told besides its op."""

from typing import Any, NamedTuple

from numba import types
from numba.extending import intrinsic

from ekiden.worker.kernels.cpu.native.pointers import record_type
from ekiden.worker.kernels.cpu.native.target import Lowering
from ekiden.worker.kernels.cpu.program import Longs


class Upcoming(NamedTuple):
    """What this thread will be dealt next, for it to prefetch."""

    panel: int  # the address of its first of the next matmul
    attention: int  # the next attention's entry, or 0
    first_span: int
    end_span: int
    cursor: Longs  # a few words that it keeps from task to task


class Task(NamedTuple):
    """One part of one block. A block is the rows from `first_row` to `end_row`, unless the op lists its own."""

    block: int
    part: int
    parts: int
    first_row: int
    end_row: int
    rows: int  # in all blocks
    first: bool  # false if this thread's task before was of the same block
    last: bool  # whether its queue is now empty
    member: int  # which thread runs it
    upcoming: Upcoming


TASK = record_type(Task)


@intrinsic
def call_kernel(_: Any, address: Any, op: Any, task: Any) -> Lowering:
    """Call what `build` has compiled, given the addresses of the code and of its record."""
    arguments = types.voidptr, TASK

    def emit(context: Any, builder: Any, _: Any, values: Any) -> None:
        code = builder.inttoptr(values[0], context.call_conv.get_function_type(types.none, arguments).as_pointer())
        record = builder.inttoptr(values[1], context.get_value_type(types.voidptr))
        context.call_conv.call_function(builder, code, types.none, arguments, (record, values[2]))

    return types.void(types.int64, types.int64, TASK), emit
