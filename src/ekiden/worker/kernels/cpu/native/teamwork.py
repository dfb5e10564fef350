"""How the threads share a program.

One op is open at a time. Its tasks are dealt into one queue a thread, as consecutive ranges, so that each thread
streams through memory and can prefetch. A thread empties its own queue and then the others'. Whoever finishes the
op's last task opens the next op. There is no barrier: a thread that is late or asleep is not waited for.

A claim is one compare-and-swap on a queue. Only then does the thread look at which op is open, and that op cannot
close before the thread has reported its task. So a thread that was descheduled for any time acts on nothing stale.
"""

import numpy as np

from ekiden.worker.kernels.cpu import program
from ekiden.worker.kernels.cpu.native.atomics import (
    atomic_add,
    atomic_load,
    atomic_store,
    compare_and_swap,
    lock,
    pause,
    sched_yield,
    sleep_on,
    unlock,
    wake_all,
)
from ekiden.worker.kernels.cpu.native.attention import attention
from ekiden.worker.kernels.cpu.native.matmul import matmul
from ekiden.worker.kernels.cpu.native.pointers import Pointer, pointer_to, read
from ekiden.worker.kernels.cpu.native.rowwise import add_norm, embed, gather, rope_write
from ekiden.worker.kernels.cpu.native.sampling import sample, score
from ekiden.worker.kernels.cpu.native.target import inlined, kernel
from ekiden.worker.kernels.cpu.native.task import Task
from ekiden.worker.kernels.cpu.program import (
    CLOSED,
    CONDITION,
    ENTRY,
    ENTRY_BYTES,
    MEMBERS,
    MUTEX,
    PHASE,
    QUEUES,
    ROWS,
    SLEEPERS,
    SPANS,
    TEAM_STRIDE,
    UNFINISHED,
    Header,
)

_HEADER_WORDS = len(Header._fields)
# Spinning covers the wait for another thread's last task, and yielding the Python between two steps.
_SPINS, _YIELDS = 500, 1000


@kernel
def work(team: Pointer, member: int, entry: int, rows: int, spans: int, like: Pointer) -> None:
    """Member 0 starts the program at `entry` and returns at its end. The others return when the team is closed.

    `like` is never read: its type is the model's dtype.
    """
    if member == 0:
        team[ROWS], team[SPANS] = rows, spans
        _open(team, member, entry, like)
    while True:
        phase = atomic_load(team + PHASE)
        if atomic_load(team + CLOSED) if member else not atomic_load(team + ENTRY):
            return
        finished, members = 0, team[MEMBERS]
        for turn in range(members):
            queue = team + (QUEUES + (member + turn) % members * TEAM_STRIDE)
            while True:
                # The end of the range is in the high half, and the next task in the low half.
                state = atomic_load(queue)
                index, end = state & 0xFFFFFFFF, state >> 32
                if index == end:
                    break
                if compare_and_swap(queue, state, state + 1):
                    _run(team, member, index, index + 1 == end, like)
                    finished += 1
        if finished and atomic_add(team + UNFINISHED, -finished) == finished:
            _open(team, member, team[ENTRY] + ENTRY_BYTES, like)
        else:
            _wait(team, phase)


@inlined
def _count_blocks(team: Pointer, header: Header) -> int:
    return int((team[ROWS] + header.block_rows - 1) // header.block_rows if header.block_rows else team[SPANS])


@inlined
def _open(team: Pointer, member: int, entry: int, like: Pointer) -> None:
    header = read(pointer_to(entry, np.int64), Header, like)
    tasks, members = _count_blocks(team, header) * header.parts, team[MEMBERS]
    atomic_store(team + UNFINISHED, tasks)
    atomic_store(team + ENTRY, entry if tasks else 0)
    if tasks == 1:
        # Not worth anyone else's attention.
        atomic_store(team + (QUEUES + member * TEAM_STRIDE), 1 << 32)
        return
    for owner in range(members):
        start, end = tasks * owner // members, tasks * (owner + 1) // members
        # Once the last task is dealt, the op may finish and the queues may be dealt again: leave empty ones alone.
        if start < end:
            atomic_store(team + (QUEUES + owner * TEAM_STRIDE), end << 32 | start)
    atomic_add(team + PHASE, 1)
    if atomic_load(team + SLEEPERS):
        lock(team + MUTEX)
        unlock(team + MUTEX)
        wake_all(team + CONDITION)


@inlined
def _wait(team: Pointer, phase: int) -> None:
    for attempt in range(_SPINS + _YIELDS):
        if atomic_load(team + PHASE) != phase:
            return
        if attempt < _SPINS:
            pause()
        else:
            sched_yield()
    lock(team + MUTEX)
    atomic_add(team + SLEEPERS, 1)
    while atomic_load(team + PHASE) == phase:
        sleep_on(team + CONDITION, team + MUTEX)
    atomic_add(team + SLEEPERS, -1)
    unlock(team + MUTEX)


@kernel
def _run(team: Pointer, member: int, index: int, last: bool, like: Pointer) -> None:
    entry = pointer_to(team[ENTRY], np.int64)
    header, op = read(entry, Header, like), entry + _HEADER_WORDS
    block, part = divmod(index, header.parts)
    first_row, end_row = block * header.block_rows, min((block + 1) * header.block_rows, team[ROWS])
    task = Task(block, _count_blocks(team, header), part, header.parts, first_row, end_row, last, member, team[MEMBERS])
    if header.kind == program.MATMUL:
        matmul(read(op, program.Matmul, like), task)
    elif header.kind == program.ATTENTION:
        attention(read(op, program.Attention, like), task)
    else:
        for row in range(first_row, end_row):
            if header.kind == program.ADD_NORM:
                add_norm(read(op, program.AddNorm, like), row)
            elif header.kind == program.ROPE_WRITE:
                rope_write(read(op, program.RopeWrite, like), row, team[ROWS])
            elif header.kind == program.EMBED:
                embed(read(op, program.Embed, like), row)
            elif header.kind == program.GATHER:
                gather(read(op, program.Gather, like), row)
            elif header.kind == program.SAMPLE:
                sample(read(op, program.Sample, like), row, member)
            else:
                score(read(op, program.Score, like), row)
