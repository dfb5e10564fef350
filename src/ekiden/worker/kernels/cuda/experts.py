"""The kernels of a layer of experts. A task is one row's visit to one expert, numbered `row * ACTIVE + rank`.

Rows join their experts' queues in whatever order they arrive. That reaches no bit, since a task's sums depend on no
other task, and a row adds up its results by rank. So nothing is sorted, and the host learns nothing.
"""

import triton
import triton.language as tl

from ekiden.worker.kernels.cuda.epilogue import activate
from ekiden.worker.kernels.cuda.fp8 import add_block, load_scales, scale_sums
from ekiden.worker.kernels.cuda.launch import await_inputs, await_previous, release_next

TAKEN = tl.constexpr(-(2**31))


@triton.jit
def route(
    rows: tl.tensor, logits: tl.tensor, counts: tl.tensor, queues: tl.tensor, shares: tl.tensor,
    EXPERTS: tl.constexpr, PADDED_EXPERTS: tl.constexpr, ACTIVE: tl.constexpr, QUEUE: tl.constexpr,
    FIRST_HELD: tl.constexpr, HELD: tl.constexpr, NORMALIZE: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """Choose a row's experts, queue its tasks, and note their weights. A task for an expert not held weighs 0."""
    row, expert = tl.program_id(0), tl.arange(0, PADDED_EXPERTS)
    live = row < tl.load(rows)
    await_inputs(EARLY, live)
    if live:
        x = tl.load(logits + row * PADDED_EXPERTS + expert, expert < EXPERTS, -float("inf"))
        # As integers in the same order, a warp finds the greatest in one instruction, and even NaN has a place.
        bits = tl.where(x == 0, 0, x.to(tl.int32, bitcast=True))
        order = tl.where(expert < EXPERTS, tl.maximum(bits ^ ((bits >> 31) & 0x7FFFFFFF), TAKEN + 1), TAKEN)
        task = tl.full((PADDED_EXPERTS,), -1, tl.int32)
        for rank in tl.static_range(ACTIVE):
            best = expert == tl.min(tl.where(order == tl.max(order), expert, EXPERTS))
            order, task = tl.where(best, TAKEN, order), tl.where(best, row * ACTIVE + rank, task)
        chosen, queue = task >= 0, expert - FIRST_HELD
        queued = chosen & (queue >= 0) & (queue < HELD)
        place = tl.atomic_add(counts + queue, 1, queued, sem="relaxed")
        odds = tl.exp(x - tl.max(x))
        total = tl.sum(tl.where(chosen, odds, 0.0) if NORMALIZE else odds)
        tl.store(shares + task, tl.where(queued, odds, 0.0) / total, chosen)
        tl.store(queues + queue * QUEUE + place, task, queued)


@triton.jit
def grouped(
    counts: tl.tensor, queues: tl.tensor, x: tl.tensor, weight: tl.tensor, factors: tl.tensor, out: tl.tensor,
    PADDED_EXPERTS: tl.constexpr, ACTIVE: tl.constexpr, QUEUE: tl.constexpr, N: tl.constexpr, K: tl.constexpr,
    GATE: tl.constexpr, SCALING: tl.constexpr, TM: tl.constexpr, TN: tl.constexpr, TK: tl.constexpr,
    STAGES: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """One tile of a queue times its expert's matrix. `x` holds rows if that is gated, else tasks; `out` holds tasks.

    The gated product lets the next kernel start only once the queues are final, so the other finds its tile early.
    """
    if GATE is not None:
        await_previous(EARLY, True)
    release_next(EARLY)
    experts, k = tl.arange(0, PADDED_EXPERTS), tl.arange(0, TK)
    all_counts = tl.load(counts + experts, cache_modifier=".cg")
    tiles = tl.cdiv(all_counts, TM) * ((N + TN - 1) // TN)
    passed = tl.cumsum(tiles) <= tl.program_id(0)
    expert, tile = tl.sum(passed.to(tl.int32)), tl.program_id(0) - tl.sum(tl.where(passed, tiles, 0))
    if expert < PADDED_EXPERTS:
        count = tl.sum(tl.where(experts == expert, all_counts, 0))
        # Tiles go down a queue before they go across, so that they find each other's weights in L2.
        column, place = tile // tl.cdiv(count, TM), tile % tl.cdiv(count, TM) * TM + tl.arange(0, TM)
        live, output = (place < count)[:, None], column * TN + tl.arange(0, TN)
        task = tl.load(queues + expert * QUEUE + place, place < count, 0, cache_modifier=".cg").to(tl.int64)
        row = task if GATE is None else task // ACTIVE
        if SCALING is not None:
            own_factors = factors[0], factors[1], factors[2] + expert * N * (K // TK if SCALING == "blocks" else 1)
        await_previous(EARLY, GATE is None)
        sums = tl.zeros((TN, TM), tl.float32)
        # Only a loop that names its stages loads the scales ahead too.
        for first in tl.range(0, K, TK, num_stages=STAGES):
            inside = ((first + k < K) | (K % TK == 0))[None, :]
            if EARLY:
                weights = weight.load([expert * N + column * TN, first])
            else:  # without the copy engine, a descriptor would be read an element at a time
                weight_rows = weight + (expert * N + tl.minimum(output, N - 1)).to(tl.int64)[:, None] * K
                weights = tl.load(weight_rows + (first + k)[None, :], inside, 0.0)
            inputs = tl.load(x + row[:, None] * K + (first + k)[None, :], live & inside, 0.0).T
            if SCALING == "blocks":
                of_rows, of_outputs = load_scales(own_factors, first // TK, row, output, N)
                sums = add_block(sums, tl.dot(weights, inputs), of_outputs, of_rows)
            else:
                sums = tl.dot(weights, inputs, sums, input_precision="ieee")
        results = sums.T
        if SCALING == "rows":
            results = scale_sums(results, *load_scales(own_factors, 0, row, output, N))
        values = activate(results, None, output, N, GATE).to(out.dtype.element_ty)
        WIDTH: tl.constexpr = N if GATE is None else N // 2
        columns = (column * values.shape[1] + tl.arange(0, values.shape[1]))[None, :]
        tl.store(out + task[:, None] * WIDTH + columns, values, live & (columns < WIDTH))
    await_previous(EARLY, False)


@triton.jit
def combine(
    rows: tl.tensor, results: tl.tensor, shares: tl.tensor, counts: tl.tensor, out: tl.tensor,
    PADDED_EXPERTS: tl.constexpr, ACTIVE: tl.constexpr, WIDTH: tl.constexpr, LANES: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """Add up a stretch of a row's results, and empty the queues for the next layer."""
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * LANES + tl.arange(0, LANES)
    live = row < tl.load(rows)
    await_inputs(EARLY, live)
    if live:
        total = tl.zeros((LANES,), tl.float32)
        for rank in tl.static_range(ACTIVE):
            task = row * ACTIVE + rank
            share, result = tl.load(shares + task), tl.load(results + task * WIDTH + column, column < WIDTH)
            total += tl.where(share > 0, result.to(tl.float32), 0.0) * share  # a task that was not queued is stale
        tl.store(out + row * WIDTH + column, total.to(out.dtype.element_ty), column < WIDTH)
    if tl.program_id(0) + tl.program_id(1) == 0:
        tl.store(counts + tl.arange(0, PADDED_EXPERTS), 0)
