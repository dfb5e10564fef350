"""The barriers of a ring of buffers. Turn n uses buffer n % stages."""

import triton.experimental.gluon.language as gl
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier, tma

# These were renamed after Triton 3.6.
sync_warps = getattr(gl, "barrier", None) or gl.thread_barrier
copy_tile = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
copy_elements = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared


@gluon.jit
def barriers(STAGES: tl.constexpr, WRITERS: tl.constexpr, READERS: tl.constexpr) -> tuple[tl.tensor, ...]:
    filled = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    emptied = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(filled.index(stage), count=WRITERS)
        mbarrier.init(emptied.index(stage), count=READERS)
    return filled, emptied


@gluon.jit
def await_empty(ring: tl.tensor, turn: tl.tensor) -> tl.tensor:
    STAGES: tl.constexpr = ring[1].shape[0]
    mbarrier.wait(ring[1].index(turn % STAGES), (turn // STAGES + 1) & 1)
    return turn % STAGES


@gluon.jit
def await_full(ring: tl.tensor, turn: tl.tensor) -> tl.tensor:
    STAGES: tl.constexpr = ring[0].shape[0]
    mbarrier.wait(ring[0].index(turn % STAGES), turn // STAGES & 1)
    return turn % STAGES


@gluon.jit
def give_back(ring: tl.tensor, stage: tl.tensor, wanted: tl.tensor = True) -> None:
    sync_warps()
    mbarrier.arrive(ring[1].index(stage), pred=wanted)
