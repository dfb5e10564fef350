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

from ekiden.worker.kernels.cuda import rotary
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
    x: tl.tensor, weight: tl.tensor, inputs: tl.tensor, weights: tl.tensor, ring: tl.tensor, TURNS: tl.constexpr
) -> None:
    STAGES: tl.constexpr = weights.shape[0]
    STRIPS: tl.constexpr = weights.shape[1]
    first_output, filled = gl.program_id(0) * weights.shape[2], ring[0]
    for turn in range(TURNS):
        stage = await_empty(ring, turn)
        mbarrier.expect(filled.index(stage), weight.block_type.nbytes + x.block_type.nbytes)
        copy_tile(weight, [turn * STRIPS, first_output, 0], filled.index(stage), weights.index(stage))
        if turn + 1 == STAGES:
            tl.extra.cuda.gdc_wait()
            for owed in range(turn):
                copy_tile(x, [owed * STRIPS, 0, 0], filled.index(owed), inputs.index(owed))
        copy_tile(x, [turn * STRIPS, 0, 0], filled.index(stage), inputs.index(stage), turn + 1 >= STAGES)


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
    tables: tl.tensor, TURNS: tl.constexpr, N: tl.constexpr, STRIDE: tl.constexpr, GATE: tl.constexpr,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, PAGE: tl.constexpr, PAGE_STRIDE: tl.constexpr,
    TABLE_WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    TN: tl.constexpr = weights.shape[2]
    TM: tl.constexpr = inputs.shape[2]
    RESULTS: tl.constexpr = gl.BlockedLayout([1, 2], [32 * 4 // TN, TN // 4], [gl.num_warps(), 1], [1, 0])
    tile, rows = gl.program_id(0), gl.load(row_count)
    if HEADS > 0:
        row = gl.arange(0, TM, gl.SliceLayout(1, RESULTS))[:, None]
        pair = gl.arange(0, TN // 2, gl.SliceLayout(0, RESULTS))[None, :]
        found = rotary.look_up(tables, row, row < rows, pair, TN, PAGE, PAGE_STRIDE, TABLE_WIDTH)
    sums = gl.zeros([TN, TM], gl.float32, gl.NVMMADistributedLayout([2, 0], [gl.num_warps(), 1], [16, 8]))
    for turn in range(TURNS):
        stage = await_full(ring, turn)
        sums = _add_stage(weights.index(stage), inputs.index(stage), sums)
        give_back(ring, stage)
    output = tile * TN + gl.arange(0, TN, gl.SliceLayout(0, RESULTS))
    values = activate(gl.convert_layout(gl.permute(sums, [1, 0]), RESULTS), bias, output, N, GATE)
    if HEADS > 0:
        # Rounded as if it had been stored, for the same bits as a larger step.
        halves = gl.reshape(values.to(out.dtype.element_ty).to(gl.float32), [TM, 2, TN // 2])
        low, high = gl.split(gl.permute(halves, [0, 2, 1]))
        low, high = gl.convert_layout(low, RESULTS), gl.convert_layout(high, RESULTS)
        query_at = out + row * STRIDE + tile * TN + pair
        rotary.rotate_and_store(low, high, tile, found, query_at, row < rows, HEADS, KV_HEADS, TN, PAGE)
    else:
        row = gl.arange(0, TM, gl.SliceLayout(1, values.type.layout))
        column = tile * values.shape[1] + gl.arange(0, values.shape[1], gl.SliceLayout(0, values.type.layout))
        store(out, values, row, column, rows, N if GATE is None else N // 2, STRIDE)


@gluon.jit
def preloading(
    row_count: tl.tensor, x: tl.tensor, weight: tl.tensor, factors: tl.tensor, bias: tl.tensor, out: tl.tensor,
    tables: tl.tensor, SCALING: tl.constexpr,
    N: tl.constexpr, K: tl.constexpr, STRIDE: tl.constexpr, GATE: tl.constexpr, TM: tl.constexpr, TN: tl.constexpr,
    TK: tl.constexpr, STAGES: tl.constexpr, EARLY: tl.constexpr, HEADS: tl.constexpr = 0, KV_HEADS: tl.constexpr = 0,
    PAGE: tl.constexpr = 0, PAGE_STRIDE: tl.constexpr = 0, TABLE_WIDTH: tl.constexpr = 0,
) -> None:  # fmt: skip
    """One tile of outputs. Given `HEADS`, a tile is a head, and is rotated and cached as by `rope_write`."""
    TURNS: tl.constexpr = (K + TK - 1) // TK
    gl.static_assert(STAGES <= TURNS)
    tl.extra.cuda.gdc_launch_dependents()
    weights = gl.allocate_shared_memory(weight.dtype, [STAGES, TK // STRIP, TN, STRIP], weight.layout)
    inputs = gl.allocate_shared_memory(x.dtype, [STAGES, TK // STRIP, TM, STRIP], x.layout)
    ring = barriers(STAGES, 1, 1)
    gl.warp_specialize(
        [
            (_fetch, (x, weight, inputs, weights, ring, TURNS)),
            (_multiply, (row_count, inputs, weights, ring, bias, out, tables, TURNS, N, STRIDE, GATE,
                         HEADS, KV_HEADS, PAGE, PAGE_STRIDE, TABLE_WIDTH)),
        ],
        worker_num_warps=[TN // 16],
        worker_num_regs=[128],
    )  # fmt: skip
