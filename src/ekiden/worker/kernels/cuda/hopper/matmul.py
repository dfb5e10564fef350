"""The product of a few rows, where reading the weights is all the work.

Weights do not depend on the kernels before, so a program fills its shared memory with them while those run, and the
memory bus stays busy through norms and attention. Triton's own pipelining cannot start one operand early.
"""

import triton.experimental.gluon.language as gl
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon.language.nvidia.hopper import mma_v2, warpgroup_mma_wait

from ekiden.worker.kernels.cuda import rotary
from ekiden.worker.kernels.cuda.epilogue import activate, store
from ekiden.worker.kernels.cuda.fp8 import load_scales, scale_sums
from ekiden.worker.kernels.cuda.hopper import operands
from ekiden.worker.kernels.cuda.hopper.ring import await_empty, await_full, barriers, give_back


@gluon.jit
def _fetch(inputs: tl.tensor, weights: tl.tensor, ring: tl.tensor, TURNS: tl.constexpr) -> None:
    STAGES: tl.constexpr = weights[1].shape[0]
    first_output, filled = gl.program_id(0) * weights[1].shape[2], ring[0]
    for turn in range(TURNS):
        stage = await_empty(ring, turn)
        operands.expect(inputs, weights, filled.index(stage))
        operands.copy(weights, turn, first_output, stage, filled.index(stage), READ_ONCE=True)
        if turn + 1 == STAGES:
            tl.extra.cuda.gdc_wait()
            for owed in range(turn):
                operands.copy(inputs, owed, 0, owed, filled.index(owed))
        operands.copy(inputs, turn, 0, stage, filled.index(stage), turn + 1 >= STAGES)


@gluon.jit
def _add_stage(
    weights: tl.tensor, inputs: tl.tensor, stage: tl.tensor, sums: tl.tensor, SCALING: tl.constexpr
) -> tl.tensor:
    if SCALING == "blocks":
        sums = operands.add_blocks(weights, inputs, stage, sums)
    elif SCALING == "rows":
        sums = warpgroup_mma_wait(deps=[operands.start_adding(weights, inputs, stage, sums)])
    else:
        STRIPS: tl.constexpr = weights[1].shape[1]
        for index in gl.static_range(STRIPS):
            left = operands.strip(weights, stage, index).load(gl.DotOperandLayout(0, sums.type.layout, 2))
            right = operands.strip(inputs, stage, index).permute([1, 0])
            sums = mma_v2(left, right.load(gl.DotOperandLayout(1, sums.type.layout, 2)), sums)
    return sums


@gluon.jit
def _multiply(
    row_count: tl.tensor, inputs: tl.tensor, weights: tl.tensor, ring: tl.tensor, x_scales: tl.tensor,
    weight_scales: tl.tensor, bias: tl.tensor, out: tl.tensor, tables: tl.tensor, TURNS: tl.constexpr, N: tl.constexpr,
    STRIDE: tl.constexpr, GATE: tl.constexpr, SCALING: tl.constexpr, HEADS: tl.constexpr, KV_HEADS: tl.constexpr,
    PAGE: tl.constexpr, PAGE_STRIDE: tl.constexpr, TABLE_WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    TN: tl.constexpr = weights[1].shape[2]
    TM: tl.constexpr = inputs[1].shape[2]
    if SCALING is None:
        SUMS: tl.constexpr = gl.NVMMADistributedLayout([2, 0], [gl.num_warps(), 1], [16, 8])
    else:
        SUMS: tl.constexpr = operands.sums_layout(TN, TM, SCALING)  # type: ignore[no-redef]
    RESULTS: tl.constexpr = gl.BlockedLayout([1, 2], [32 * 4 // TN, TN // 4], [gl.num_warps(), 1], [1, 0])
    tile, rows = gl.program_id(0), gl.load(row_count)
    if HEADS > 0:
        row = gl.arange(0, TM, gl.SliceLayout(1, RESULTS))[:, None]
        pair = gl.arange(0, TN // 2, gl.SliceLayout(0, RESULTS))[None, :]
        found = rotary.look_up(tables, row, row < rows, pair, TN, PAGE, PAGE_STRIDE, TABLE_WIDTH)
    if SCALING == "rows":
        scaled = gl.arange(0, TM, gl.SliceLayout(0, SUMS)), tile * TN + gl.arange(0, TN, gl.SliceLayout(1, SUMS))
        tl.extra.cuda.gdc_wait()
        of_rows, of_outputs = load_scales((x_scales, 0, weight_scales), 0, *scaled, N)
    sums = gl.zeros([TN, TM], gl.float32, SUMS)
    for turn in range(TURNS):
        stage = await_full(ring, turn)
        sums = _add_stage(weights, inputs, stage, sums, SCALING)
        give_back(ring, stage)
    if SCALING == "rows":
        sums = scale_sums(sums, of_outputs, of_rows)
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
    row_count: tl.tensor, x: tl.tensor, weight: tl.tensor, x_scales: tl.tensor, weight_scales: tl.tensor,
    bias: tl.tensor, out: tl.tensor, tables: tl.tensor, N: tl.constexpr, K: tl.constexpr, STRIDE: tl.constexpr,
    GATE: tl.constexpr, SCALING: tl.constexpr, TM: tl.constexpr, TN: tl.constexpr, TK: tl.constexpr,
    STAGES: tl.constexpr, EARLY: tl.constexpr, HEADS: tl.constexpr = 0, KV_HEADS: tl.constexpr = 0,
    PAGE: tl.constexpr = 0, PAGE_STRIDE: tl.constexpr = 0, TABLE_WIDTH: tl.constexpr = 0,
) -> None:  # fmt: skip
    """One tile of outputs. Given `HEADS`, a tile is a head, and is rotated and cached as by `rope_write`."""
    TURNS: tl.constexpr = (K + TK - 1) // TK
    gl.static_assert(STAGES <= TURNS)
    tl.extra.cuda.gdc_launch_dependents()
    weights = operands.staged(weight, weight_scales, STAGES, SCALING)
    inputs = operands.staged(x, x_scales, STAGES, SCALING)
    ring = barriers(STAGES, 1, 1)
    gl.warp_specialize(
        [
            (_fetch, (inputs, weights, ring, TURNS)),
            (_multiply, (row_count, inputs, weights, ring, x_scales, weight_scales, bias, out, tables, TURNS, N,
                         STRIDE, GATE, SCALING, HEADS, KV_HEADS, PAGE, PAGE_STRIDE, TABLE_WIDTH)),
        ],
        worker_num_warps=[TN // 16],
        worker_num_regs=[128],
    )  # fmt: skip
