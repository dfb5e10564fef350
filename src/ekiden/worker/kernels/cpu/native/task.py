"""What a kernel is told besides its op."""

from typing import NamedTuple

from ekiden.worker.kernels.cpu.native.pointers import Pointer


class Task(NamedTuple):
    """One part of one block. Blocks are runs of `first_row` to `end_row`, or else the step's spans."""

    block: int
    part: int
    parts: int
    first_row: int
    end_row: int
    last: bool  # whether its queue is now empty
    member: int  # which thread runs it
    next_panel: Pointer  # this thread's first in the next matmul
