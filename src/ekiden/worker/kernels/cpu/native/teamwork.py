"""How the threads share a program.

One op is open at a time. Its tasks are dealt into one queue a thread, as consecutive ranges, so that each thread
streams through memory and can prefetch. A thread empties its own queue and then the others'. Whoever finishes the
op's last task opens the next op. There is no barrier: a thread that is late or asleep is not waited for.

A claim is one compare-and-swap on a queue. Only then does the thread look at which op is open, and that op cannot
close before the thread has reported its task. So a thread that was descheduled for any time acts on nothing stale.
"""

import numpy as np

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
from ekiden.worker.kernels.cpu.native.pointers import Pointer, pointer_to, prefetch, prefetch_to_write, read
from ekiden.worker.kernels.cpu.native.target import inlined, kernel
from ekiden.worker.kernels.cpu.native.task import Task, Upcoming, call_kernel
from ekiden.worker.kernels.cpu.program import (
    CLOSED,
    CONDITION,
    ENTRY,
    ENTRY_BYTES,
    HEADER_BYTES,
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

# A thread's private words lie after its queue, on a cache line of their own.
_CURSOR = TEAM_STRIDE // 2
# Spinning covers the wait for another thread's last task, and yielding the Python between two steps.
_SPINS, _YIELDS = 500, 1000
# A spinning thread keeps memory busy with its next weights, at about memory's pace and well within the L2 cache.
_CACHE_LINE, _SPIN_BYTES, _IDLE_BYTES = 64, 512, 256 << 10


@kernel
def work(team: Pointer, member: int, entry: int, rows: int, spans: int) -> None:
    """Member 0 starts the program at `entry` and returns at its end. The others return when the team is closed."""
    if member == 0:
        team[ROWS], team[SPANS] = rows, spans
        _open(team, member, entry)
    members, next_panel, fetched = team[MEMBERS], 0, 0
    while True:
        phase = atomic_load(team + PHASE)
        if atomic_load(team + CLOSED) if member else not atomic_load(team + ENTRY):
            return
        prefetch_to_write(_queue(team, member))
        finished, previous = 0, -1
        for turn in range(members):
            queue = _queue(team, (member + turn) % members)
            while True:
                # The end of the range is in the high half, and the next task in the low half.
                state = atomic_load(queue)
                index, end = state & 0xFFFFFFFF, state >> 32
                if index == end:
                    break
                if compare_and_swap(queue, state, state + 1):
                    entry = atomic_load(team + ENTRY)
                    next_panel, fetched = _run(team, member, entry, index, previous, index + 1 == end), 0
                    finished, previous = finished + 1, index
        if finished and atomic_add(team + UNFINISHED, -finished) == finished:
            _open(team, member, entry + ENTRY_BYTES)
        else:
            fetched = _wait(team, phase, next_panel, fetched)


@inlined
def _queue(team: Pointer, member: int) -> Pointer:
    return team + (QUEUES + member * TEAM_STRIDE)


@inlined
def _share(team: Pointer, member: int, tasks: int) -> tuple[int, int]:
    return tasks * member // team[MEMBERS], tasks * (member + 1) // team[MEMBERS]


@inlined
def _count_tasks(header: Header) -> int:
    return int((header.rows[0] + header.block_rows - 1) // header.block_rows * header.parts) if header.kernel else 0


@kernel
def _open(team: Pointer, member: int, entry: int) -> None:
    while True:
        header = read(entry, Header)
        tasks = _count_tasks(header)
        if tasks > 1 or not header.kernel:
            break
        if tasks:  # Not worth anyone else's attention.
            _run(team, member, entry, np.int64(0), np.int64(-1), np.bool_(True))
        entry += ENTRY_BYTES
    atomic_store(team + UNFINISHED, tasks)
    atomic_store(team + ENTRY, entry if tasks else 0)
    for owner in range(team[MEMBERS]):
        start, end = _share(team, owner, tasks)
        # Once the last task is dealt, the op may finish and the queues may be dealt again: leave empty ones alone.
        if start < end:
            atomic_store(_queue(team, owner), end << 32 | start)
    atomic_add(team + PHASE, 1)
    if atomic_load(team + SLEEPERS):
        lock(team + MUTEX)
        unlock(team + MUTEX)
        wake_all(team + CONDITION)


@inlined
def _wait(team: Pointer, phase: int, next_panel: int, fetched: int) -> int:
    """Return when the phase is over, with how many bytes from `next_panel` on have now been prefetched."""
    for attempt in range(_SPINS + _YIELDS):
        if atomic_load(team + PHASE) != phase:
            return fetched
        if attempt >= _SPINS:
            sched_yield()
            continue
        pause()
        if next_panel and fetched < _IDLE_BYTES:
            for line in range(0, _SPIN_BYTES, _CACHE_LINE):
                prefetch(pointer_to(next_panel + fetched + line, np.uint8))
            fetched += _SPIN_BYTES
    lock(team + MUTEX)
    atomic_add(team + SLEEPERS, 1)
    while atomic_load(team + PHASE) == phase:
        sleep_on(team + CONDITION, team + MUTEX)
    atomic_add(team + SLEEPERS, -1)
    unlock(team + MUTEX)
    return fetched


@kernel
def _run(team: Pointer, member: int, entry: int, index: int, previous: int, last: bool) -> int:
    """Run one task, and return where this thread will begin the next matmul. `previous` was its last of this op."""
    header = read(entry, Header)
    (block, part), rows = divmod(index, header.parts), header.rows[0]
    first_row, end_row = block * header.block_rows, min((block + 1) * header.block_rows, rows)
    upcoming: Upcoming = _upcoming(team, member, entry, header)
    first = not 0 <= previous - block * header.parts < header.parts
    task = Task(block, part, header.parts, first_row, end_row, rows, first, last, member, upcoming)
    call_kernel(header.kernel, entry + HEADER_BYTES, task)
    return upcoming.panel


@inlined
def _upcoming(team: Pointer, member: int, entry: int, header: Header) -> Upcoming:
    first_span, end_span = _share(team, member, team[SPANS])
    return Upcoming(
        header.next_panels[_share(team, member, header.next_parts)[0]] if header.next_parts else 0,
        entry + header.to_attention * ENTRY_BYTES if header.to_attention else 0,
        first_span,
        end_span,
        _queue(team, member) + _CURSOR,
    )
