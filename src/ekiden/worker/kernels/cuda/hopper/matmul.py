"""The product of a few rows, where reading the weights is all the work.

Weights do not depend on the kernels before, so a program fills its shared memory with them while those run, and the
memory bus stays busy through norms and attention. Triton's own pipelining cannot start one operand early.
"""

import triton.experimental.gluon.language as gl
import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, mma_v2
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from ekiden.worker.kernels.cuda.epilogue import activate, store
from ekiden.worker.kernels.cuda.hopper.ring import await_empty, await_full, barriers, copy_tile, give_back

# The inputs in the widest row that one copy can lay out for the matrix unit.
STRIP = gl.constexpr(64)


def strips(matrix: Tensor, rows: int, inputs: int) -> TensorDescriptor:
    """The matrix as [strip, row, input], so that one copy brings a whole tile."""
    view = matrix.unflatten(1, (-1, STRIP.value)).transpose(0, 1)
    layout = gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=3)
    return TensorDescriptor.from_tensor(view, [inputs // STRIP.value, rows, STRIP.value], layout)


@gluon.jit
def _fetch(
    x: tl.tensor, weight: tl.tensor, inputs: tl.tensor, weights: tl.tensor, ring: tl.tensor, TILES: tl.constexpr,
    STEPS: tl.constexpr,
) -> None:  # fmt: skip
    STRIPS: tl.constexpr = weights.shape[1]
    turns = gl.cdiv(TILES - gl.program_id(0), gl.num_programs(0)) * STEPS
    early, filled = gl.minimum(turns, weights.shape[0]), ring[0]
    for turn in range(turns):
        stage, strip = await_empty(ring, turn), turn % STEPS * STRIPS
        tile = gl.program_id(0) + turn // STEPS * gl.num_programs(0)
        mbarrier.expect(filled.index(stage), weight.block_type.nbytes + x.block_type.nbytes)
        copy_tile(weight, [strip, tile * weights.shape[2], 0], filled.index(stage), weights.index(stage))
        if turn + 1 == early:
            tl.extra.cuda.gdc_wait()
            for owed in range(turn):
                copy_tile(x, [owed % STEPS * STRIPS, 0, 0], filled.index(owed), inputs.index(owed))
        copy_tile(x, [strip, 0, 0], filled.index(stage), inputs.index(stage), turn + 1 >= early)


@gluon.jit
def _add_stage(weights: tl.tensor, inputs: tl.tensor, sums: tl.tensor) -> tl.tensor:
    STRIPS: tl.constexpr = weights.shape[0]
    TN: tl.constexpr = weights.shape[1]
    TM: tl.constexpr = inputs.shape[1]
    weights, inputs = weights.reshape([STRIPS * TN, STRIP]), inputs.reshape([STRIPS * TM, STRIP])
    for strip in gl.static_range(STRIPS):
        left = weights.slice(strip * TN, TN).load(gl.DotOperandLayout(0, sums.type.layout, 2))
        right = inputs.slice(strip * TM, TM).permute([1, 0]).load(gl.DotOperandLayout(1, sums.type.layout, 2))
        sums = mma_v2(left, right, sums)
    return sums


@gluon.jit
def _multiply(
    row_count: tl.tensor, inputs: tl.tensor, weights: tl.tensor, ring: tl.tensor, bias: tl.tensor, out: tl.tensor,
    TILES: tl.constexpr, STEPS: tl.constexpr, N: tl.constexpr, STRIDE: tl.constexpr, GATED: tl.constexpr,
) -> None:  # fmt: skip
    TN: tl.constexpr = weights.shape[2]
    TM: tl.constexpr = inputs.shape[2]
    SUMS: tl.constexpr = gl.NVMMADistributedLayout([2, 0], [gl.num_warps(), 1], [16, 8])
    RESULTS: tl.constexpr = gl.BlockedLayout([1, 2], [4, 8], [gl.num_warps(), 1], [1, 0])
    rows, turn = gl.load(row_count), 0
    for tile in range(gl.program_id(0), TILES, gl.num_programs(0)):
        sums = gl.zeros([TN, TM], gl.float32, SUMS)
        for _ in range(STEPS):
            stage = await_full(ring, turn)
            sums = _add_stage(weights.index(stage), inputs.index(stage), sums)
            give_back(ring, stage)
            turn += 1
        output = tile * TN + gl.arange(0, TN, gl.SliceLayout(0, RESULTS))
        values = activate(gl.convert_layout(gl.permute(sums, [1, 0]), RESULTS), bias, output, N, GATED)
        row = gl.arange(0, TM, gl.SliceLayout(1, values.type.layout))
        column = tile * values.shape[1] + gl.arange(0, values.shape[1], gl.SliceLayout(0, values.type.layout))
        store(out, values, row, column, rows, N // 2 if GATED else N, STRIDE)


@gluon.jit
def preloading(
    row_count: tl.tensor, x: tl.tensor, weight: tl.tensor, bias: tl.tensor, out: tl.tensor, N: tl.constexpr,
    K: tl.constexpr, STRIDE: tl.constexpr, GATED: tl.constexpr, TM: tl.constexpr, TN: tl.constexpr, TK: tl.constexpr,
    STAGES: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    STEPS: tl.constexpr = (K + TK - 1) // TK
    TILES: tl.constexpr = (N + TN - 1) // TN
    tl.extra.cuda.gdc_launch_dependents()
    weights = gl.allocate_shared_memory(weight.dtype, [STAGES, TK // STRIP, TN, STRIP], weight.layout)
    inputs = gl.allocate_shared_memory(x.dtype, [STAGES, TK // STRIP, TM, STRIP], x.layout)
    ring = barriers(STAGES, 1, 1)
    gl.warp_specialize(
        [
            (_fetch, (x, weight, inputs, weights, ring, TILES, STEPS)),
            (_multiply, (row_count, inputs, weights, ring, bias, out, TILES, STEPS, N, STRIDE, GATED)),
        ],
        worker_num_warps=[TN // 16],
        worker_num_regs=[128],
    )
