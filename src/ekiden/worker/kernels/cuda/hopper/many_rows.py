"""The product of many rows: one program a processor, in which one warp fetches and the others multiply.

Triton's own pipelining keeps fewer stages in flight, and would wait for each block's FP8 scales. Here those come
through the ring.
"""

import triton.experimental.gluon.language as gl
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from ekiden.worker.kernels.cuda.epilogue import activate, place_tile, store
from ekiden.worker.kernels.cuda.fp8 import BLOCK, add_block, load_scales, scale_sums, to_fp8
from ekiden.worker.kernels.cuda.hopper import operands
from ekiden.worker.kernels.cuda.hopper.ring import await_empty, await_full, barriers, give_back

# What a thread starts with, by the number of warps that multiply. Those then take the fetching warp's too, and must
# stay under 256 each: a kernel whose warps held that many faulted beside another process.
REGISTERS = {4: 128, 8: 168}


@gluon.jit
def _fetch_weights(
    inputs: tl.tensor, weights: tl.tensor, ring: tl.tensor, step: tl.tensor, column: tl.tensor, stage: tl.tensor,
    READ_ONCE: tl.constexpr,
) -> None:  # fmt: skip
    operands.expect(inputs, weights, ring[0].index(stage))
    operands.copy(weights, step, column * weights[1].shape[2], stage, ring[0].index(stage), READ_ONCE=READ_ONCE)


@gluon.jit
def _fetch(
    rows: tl.tensor, inputs: tl.tensor, weights: tl.tensor, ring: tl.tensor, COLUMNS: tl.constexpr, STEPS: tl.constexpr,
    READ_ONCE: tl.constexpr,
) -> None:  # fmt: skip
    TM: tl.constexpr = inputs[1].shape[2]
    AHEAD: tl.constexpr = min(weights[1].shape[0], STEPS)  # weights do not depend on the kernel before
    turn, tiles = 0, gl.cdiv(rows, TM) * COLUMNS
    if gl.program_id(0) < tiles:
        _first_row, first_column = place_tile(gl.program_id(0), rows, TM, COLUMNS)
        for step in range(AHEAD):
            _fetch_weights(inputs, weights, ring, step, first_column, step, READ_ONCE)
    tl.extra.cuda.gdc_wait()
    for tile in range(gl.program_id(0), tiles, gl.num_programs(0)):
        first_row, column = place_tile(tile, rows, TM, COLUMNS)
        for step in range(STEPS):
            stage = await_empty(ring, turn)
            if turn >= AHEAD:
                _fetch_weights(inputs, weights, ring, step, column, stage, READ_ONCE)
            operands.copy(inputs, step, first_row, stage, ring[0].index(stage))
            turn += 1


@gluon.jit
def _sum_rows(
    inputs: tl.tensor, weights: tl.tensor, ring: tl.tensor, turn: tl.tensor, sums: tl.tensor, STEPS: tl.constexpr
) -> tl.tensor:
    STAGES: tl.constexpr = weights[1].shape[0]
    for step in range(STEPS):
        stage = await_full(ring, turn + step)
        # This waits only for the stage before.
        sums = warpgroup_mma_wait(weights[1].shape[1], deps=[operands.start_adding(inputs, weights, stage, sums)])
        give_back(ring, (stage + STAGES - 1) % STAGES, step > 0)
    sums = warpgroup_mma_wait(deps=[sums])
    give_back(ring, (turn + STEPS - 1) % STAGES)
    return sums


@gluon.jit
def _sum_uniform_blocks(
    inputs: tl.tensor, weights: tl.tensor, ring: tl.tensor, turn: tl.tensor, zeros: tl.tensor, STEPS: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """For a tile so wide that the registers hold a block's sums for only half of it, and few scales."""
    halves = zeros, zeros
    for step in range(STEPS):
        for half in gl.static_range(2):
            # Waiting anew, for the stage and for the half before, keeps the compilers from starting this one early.
            stage = await_full(ring, turn + step)
            right = operands.strip(weights, stage, 0).slice(half * BLOCK, BLOCK).permute([1, 0])
            pending = warpgroup_mma(operands.strip(inputs, stage, 0), right, zeros, use_acc=False, is_async=True)
            of_rows = operands.strip_scales(inputs, stage, 0, gl.SliceLayout(1, zeros.type.layout))
            of_outputs = operands.uniform_scales(
                weights, stage, half * BLOCK, BLOCK, gl.SliceLayout(0, zeros.type.layout)
            )
            sums = add_block(halves[0], warpgroup_mma_wait(deps=[pending]), of_rows, of_outputs)
            halves = halves[1], warpgroup_mma_wait(deps=[sums])
        give_back(ring, stage)
    return halves


@gluon.jit
def _finish(
    sums: tl.tensor, rows: tl.tensor, first_row: tl.tensor, number: tl.tensor, bias: tl.tensor, out: tl.tensor,
    target: tl.tensor, N: tl.constexpr, STRIDE: tl.constexpr, GATE: tl.constexpr, SCALING: tl.constexpr,
    ADD: tl.constexpr,
) -> None:  # fmt: skip
    """Store the results of the sums that are `number`-th across the matrix."""
    SUMS: tl.constexpr = operands.sums_layout(sums.shape[0], sums.shape[1], SCALING)
    WIDTH: tl.constexpr = N if GATE is None else N // 2
    output = number * sums.shape[1] + gl.arange(0, sums.shape[1], gl.SliceLayout(0, SUMS))
    values = activate(gl.convert_layout(sums, SUMS, assert_trivial=True), bias, output, N, GATE)
    ACROSS: tl.constexpr = min(values.shape[1] // 8, 8)
    RESULTS: tl.constexpr = gl.BlockedLayout([1, 8], [32 // ACROSS, ACROSS], [gl.num_warps(), 1], [1, 0])
    values = gl.convert_layout(values.to(out.dtype.element_ty), RESULTS)
    row = first_row + gl.arange(0, values.shape[0], gl.SliceLayout(1, RESULTS))
    column = number * values.shape[1] + gl.arange(0, values.shape[1], gl.SliceLayout(0, RESULTS))
    if target is None:
        store(out, values, row, column, rows, WIDTH, STRIDE, ADD)
    else:
        store(target[0], to_fp8(values.to(gl.float32), target[3]), row, column, rows, WIDTH, WIDTH)


@gluon.jit
def _multiply(
    rows: tl.tensor, inputs: tl.tensor, weights: tl.tensor, ring: tl.tensor, x_scales: tl.tensor,
    weight_scales: tl.tensor, bias: tl.tensor, out: tl.tensor, target: tl.tensor,
    COLUMNS: tl.constexpr, STEPS: tl.constexpr, N: tl.constexpr, STRIDE: tl.constexpr, GATE: tl.constexpr,
    SCALING: tl.constexpr, ADD: tl.constexpr,
) -> None:  # fmt: skip
    TM: tl.constexpr = inputs[1].shape[2]
    TN: tl.constexpr = weights[1].shape[2]
    WIDTH: tl.constexpr = BLOCK if SCALING == "blocks" and TN > BLOCK else TN
    SUMS: tl.constexpr = operands.sums_layout(TM, WIDTH, SCALING)
    turn = 0
    tl.extra.cuda.gdc_wait()
    for tile in range(gl.program_id(0), gl.cdiv(rows, TM) * COLUMNS, gl.num_programs(0)):
        first_row, column = place_tile(tile, rows, TM, COLUMNS)
        sums = gl.zeros([TM, WIDTH], gl.float32, SUMS)
        if SCALING == "rows":
            row = first_row + gl.arange(0, TM, gl.SliceLayout(1, SUMS))
            output = column * TN + gl.arange(0, TN, gl.SliceLayout(0, SUMS))
            scales = load_scales((x_scales, 0, weight_scales), 0, row, output, N)
            parts = (scale_sums(_sum_rows(inputs, weights, ring, turn, sums, STEPS), *scales),)
        elif SCALING is None:
            parts = (_sum_rows(inputs, weights, ring, turn, sums, STEPS),)
        elif TN > BLOCK:
            parts = _sum_uniform_blocks(inputs, weights, ring, turn, sums, STEPS)
        else:
            for step in range(STEPS):
                stage = await_full(ring, turn + step)
                sums = operands.add_blocks(inputs, weights, stage, sums)
                give_back(ring, stage)
            parts = (sums,)
        if WIDTH > BLOCK:
            parts = gl.split(gl.permute(gl.reshape(parts[0], [TM, 2, BLOCK]), [0, 2, 1]))
        turn += STEPS
        for part in gl.static_range(len(parts)):
            number = column * len(parts) + part
            _finish(parts[part], rows, first_row, number, bias, out, target, N, STRIDE, GATE, SCALING, ADD)


@gluon.jit
def many_rows(
    row_count: tl.tensor, x: tl.tensor, weight: tl.tensor, x_scales: tl.tensor, weight_scales: tl.tensor,
    bias: tl.tensor, out: tl.tensor, target: tl.tensor, N: tl.constexpr, K: tl.constexpr,
    STRIDE: tl.constexpr, GATE: tl.constexpr, SCALING: tl.constexpr, TM: tl.constexpr, TN: tl.constexpr,
    TK: tl.constexpr, STAGES: tl.constexpr, READ_ONCE: tl.constexpr, EARLY: tl.constexpr, ADD: tl.constexpr = False,
) -> None:  # fmt: skip
    """With `ADD`, the results are added to `out`. Given a `target` with a fixed scale, they go there instead."""
    COLUMNS: tl.constexpr = (N + TN - 1) // TN
    STEPS: tl.constexpr = (K + TK - 1) // TK
    tl.extra.cuda.gdc_launch_dependents()
    rows = gl.load(row_count)
    inputs = operands.staged(x, x_scales, STAGES, SCALING)
    weights = operands.staged(weight, weight_scales, STAGES, SCALING)
    ring = barriers(STAGES, 1, 1)
    gl.warp_specialize(
        [
            (_multiply, (rows, inputs, weights, ring, x_scales, weight_scales, bias, out, target,
                         COLUMNS, STEPS, N, STRIDE, GATE, SCALING, ADD)),
            (_fetch, (rows, inputs, weights, ring, COLUMNS, STEPS, READ_ONCE)),
        ],
        worker_num_warps=[1],
        worker_num_regs=[24],
    )  # fmt: skip
