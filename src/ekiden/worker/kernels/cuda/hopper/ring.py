"""The barriers of a ring of buffers. Turn n uses buffer n % stages."""

import triton.experimental.gluon.language as gl
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon.language.nvidia.hopper import mbarrier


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
    gl.barrier()
    mbarrier.arrive(ring[1].index(stage), pred=wanted)
