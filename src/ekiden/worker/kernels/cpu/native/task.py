"""What a kernel is told besides its op."""

from typing import NamedTuple

from ekiden.worker.kernels.cpu.native.pointers import Pointer


class Upcoming(NamedTuple):
    """What this thread will be dealt next, for it to prefetch."""

    panel: Pointer  # its first of the next matmul
    attention: int  # the next attention's entry, or 0
    first_span: int
    end_span: int
    cursor: Pointer  # a few words that it keeps from task to task


class Task(NamedTuple):
    """One part of one block. A block is the rows from `first_row` to `end_row`, or else one of the step's spans."""

    block: int
    part: int
    parts: int
    first_row: int
    end_row: int
    last: bool  # whether its queue is now empty
    member: int  # which thread runs it
    upcoming: Upcoming
