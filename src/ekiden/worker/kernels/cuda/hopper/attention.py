"""Attention for pieces of 128 lines. Two groups of warps take half the lines each, and others fetch for them.

A group scores a tile and mixes the values of the one before, then weighs while the matrix unit works for the other.
The assembler awaits both products before the weighing. Keeping it from that gains nothing.
"""

import triton.experimental.gluon.language as gl
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma, warpgroup_mma_wait

from ekiden.worker.kernels.cuda import attention_steps as steps
from ekiden.worker.kernels.cuda import attention_strands as strands
from ekiden.worker.kernels.cuda.attention_steps import KEY_TILE, NO_PEAK
from ekiden.worker.kernels.cuda.hopper.attention_fetch import by_rows, fetch
from ekiden.worker.kernels.cuda.hopper.ring import await_full, barriers, give_back
from ekiden.worker.kernels.cuda.launch import await_previous, release_next

GROUP_LINES = gl.constexpr(64)


@gluon.jit
def _zeros(WIDTH: tl.constexpr) -> tl.tensor:
    return gl.zeros([GROUP_LINES, WIDTH], gl.float32, gl.NVMMADistributedLayout([3, 0], [4, 1], [16, WIDTH, 16]))


@gluon.jit
def _beside(by_line: tl.tensor, sums: tl.tensor) -> tl.tensor:
    """The same values in the same threads, typed to go with `sums`."""
    return gl.convert_layout(by_line, gl.SliceLayout(1, sums.type.layout), assert_trivial=True)


@gluon.jit
def _start_mixing(
    weights: tl.tensor, values: tl.tensor, ones: tl.tensor, sums: tl.tensor, going_on: tl.tensor
) -> tuple[tl.tensor, ...]:
    """Have the matrix unit add a tile to the totals and the mixed values, or start them anew. Both must be awaited."""
    totals, mixed = sums
    for_totals = gl.convert_layout(weights, gl.DotOperandLayout(0, totals.type.layout, 2), assert_trivial=True)
    for_mixed = gl.convert_layout(weights, gl.DotOperandLayout(0, mixed.type.layout, 2), assert_trivial=True)
    return (
        warpgroup_mma(for_totals, ones, totals, use_acc=going_on, is_async=True),
        warpgroup_mma(for_mixed, values, mixed, use_acc=going_on, is_async=True),
    )


@gluon.jit
def _merge(merged: tl.tensor, peak: tl.tensor, sums: tl.tensor) -> tl.tensor:
    totals, mixed = sums
    return steps.merge(*merged, _beside(peak, mixed), _beside(gl.max(totals, 1), mixed), mixed)


@gluon.jit
def _reduce(
    piece: tl.tensor, queries: tl.tensor, tile_buffers: tl.tensor, ones: tl.tensor, turn: tl.tensor,
    segment_ends: tl.tensor, score_scale: tl.tensor, FIRST_LINE: tl.constexpr, GROUP: tl.constexpr,
    WINDOWED: tl.constexpr, FIRST_KEY: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The peak, the total and the mixed values of a group's lines, over a piece's tiles."""
    first_position, first_tile, end_tile, _end = steps.open_piece(piece)
    keys, values, ring = tile_buffers
    no_scores, sums = _zeros(KEY_TILE), (_zeros(ones.shape[1]), _zeros(values.shape[2]))
    token = (FIRST_LINE + gl.arange(0, GROUP_LINES, gl.SliceLayout(1, no_scores.type.layout))) // GROUP
    in_tile = gl.arange(0, KEY_TILE, gl.SliceLayout(0, no_scores.type.layout))
    sight = token, in_tile, first_position, gl.load(piece + 7)
    TOKENS: tl.constexpr = 2 * GROUP_LINES // GROUP
    no_peak = gl.full_like(token, NO_PEAK, dtype=gl.float32)
    merged = _beside(no_peak, sums[1]), _beside(gl.zeros_like(no_peak), sums[1]), sums[1]

    stage, segment_end, going_on = await_full(ring, turn), gl.load(segment_ends + first_tile), False
    scores = warpgroup_mma(queries, keys.index(stage).permute([1, 0]), no_scores, use_acc=False)
    scores = steps.hide(scores, first_tile, sight, TOKENS, WINDOWED, FIRST_KEY)
    peak, keep, exact_weights = steps.weigh(no_peak, scores, score_scale)
    weights = exact_weights.to(values.dtype)
    for tile in range(first_tile + 1, end_tile):
        next_stage = await_full(ring, turn + tile - first_tile)
        scoring = warpgroup_mma(
            queries, keys.index(next_stage).permute([1, 0]), no_scores, use_acc=False, is_async=True
        )
        mixing = _start_mixing(weights, values.index(stage), ones, sums, going_on)
        scores = steps.hide(warpgroup_mma_wait(2, deps=[scoring]), tile, sight, TOKENS, WINDOWED, FIRST_KEY)
        going_on = tile != segment_end
        next_peak, keep, exact_weights = steps.weigh(gl.where(going_on, peak, no_peak), scores, score_scale)
        totals, mixed, exact_weights = warpgroup_mma_wait(deps=[mixing[0], mixing[1], exact_weights])
        give_back(ring, stage)
        if going_on:
            totals, mixed = totals * _beside(keep, totals)[:, None], mixed * _beside(keep, mixed)[:, None]
        else:
            merged, segment_end = _merge(merged, peak, (totals, mixed)), gl.load(segment_ends + tile)
        stage, peak, weights, sums = next_stage, next_peak, exact_weights.to(values.dtype), (totals, mixed)
    sums = warpgroup_mma_wait(deps=_start_mixing(weights, values.index(stage), ones, sums, going_on))
    give_back(ring, stage)
    return _merge(merged, peak, sums)


@gluon.constexpr_function
def _woven_layout(width: int) -> gl.DistributedLinearLayout:
    """That of the matrix unit's sums, with each column doubled."""
    registers = [[0, 1], [0, 2], [8, 0]] + [[0, step] for step in (16, 32, 64) if step < width]
    lanes, warps = [[0, 4], [0, 8], [1, 0], [2, 0], [4, 0]], [[16, 0], [32, 0]]
    return gl.DistributedLinearLayout(registers, lanes, warps, [], [GROUP_LINES.value, width])


@gluon.jit
def _weave(sums: tl.tensor) -> tl.tensor:
    """From strands side by side to the head's own order. No value leaves its thread."""
    pairs = gl.permute(gl.reshape(sums, [GROUP_LINES, 2, sums.shape[1] // 2]), [0, 2, 1])
    return gl.convert_layout(gl.reshape(pairs, sums.shape), _woven_layout(sums.shape[1]), assert_trivial=True)


@gluon.jit
def _attend(
    todo: tl.tensor, query_buffers: tl.tensor, tile_buffers: tl.tensor, ones: tl.tensor, segment_ends: tl.tensor,
    outputs: tl.tensor, score_scale: tl.tensor, HALF: tl.constexpr, HEADS: tl.constexpr, KV_HEADS: tl.constexpr,
    DIM: tl.constexpr, FP8: tl.constexpr, WINDOWED: tl.constexpr, FIRST_KEY: tl.constexpr,
) -> None:  # fmt: skip
    hand, rounds, members = todo
    all_queries, query_ring = query_buffers
    out, target, parts, value_scale = outputs
    GROUP: tl.constexpr = HEADS // KV_HEADS
    WIDTH: tl.constexpr = all_queries.shape[2]
    FIRST_LINE: tl.constexpr = HALF * GROUP_LINES
    ROWS: tl.constexpr = by_rows(WIDTH, 16, 4)
    turn = 0
    for round_ in range(rounds):
        piece, kv_head = steps.deal(hand, round_, KV_HEADS)
        _position, first_tile, end_tile, _end = steps.open_piece(piece)
        stage = await_full(query_ring, round_)
        queries = all_queries.index(2 * stage + HALF)
        if FP8:
            queries.store(strands.of_queries(queries.load(ROWS).to(out.dtype.element_ty, bitcast=True), True, True)[0])
            fence_async_shared()
            gl.barrier()
        peak, total, mixed = _reduce(
            piece, queries, tile_buffers, ones, turn, segment_ends, score_scale, FIRST_LINE, GROUP, WINDOWED, FIRST_KEY
        )
        turn += end_tile - first_tile
        if FP8:
            mixed = _weave(mixed)
        if steps.is_whole(piece):
            # Through the queries' buffer, so that a thread has neighbouring columns to store.
            queries.store(steps.divide(_beside(total, mixed), mixed, value_scale, out).to(queries.dtype, bitcast=True))
            result = queries.load(ROWS).to(out.dtype.element_ty, bitcast=True)
            line = FIRST_LINE + gl.arange(0, GROUP_LINES, gl.SliceLayout(1, ROWS))
            lines = steps.open_lines(members, piece, kv_head, line, GROUP)
            steps.store_result(out, target, lines, gl.arange(0, WIDTH, gl.SliceLayout(0, ROWS)), result, HEADS, DIM)
        else:
            SUMS: tl.constexpr = mixed.type.layout
            own_line = FIRST_LINE + gl.arange(0, GROUP_LINES, gl.SliceLayout(1, SUMS))
            own_lines = steps.open_lines(members, piece, kv_head, own_line, GROUP)
            column = gl.arange(0, WIDTH, gl.SliceLayout(0, SUMS))
            steps.store_part(parts, own_lines, column, _beside(peak, mixed), _beside(total, mixed), mixed, HEADS, WIDTH)
        give_back(query_ring, stage)


@gluon.jit
def _buffer(DTYPE: tl.constexpr, COUNT: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    LAYOUT: tl.constexpr = gl.NVMMASharedLayout(min(2 * WIDTH, 128), element_bitwidth=16)
    return gl.allocate_shared_memory(DTYPE, [COUNT, ROWS, WIDTH], LAYOUT)


@gluon.jit
def attend_wide(
    span: tl.tensor, work: tl.tensor, segment_ends: tl.tensor, page_table: tl.tensor, layer_pages: tl.tensor,
    qkv: tl.tensor, score_scale: tl.tensor, parts: tl.tensor, value_scale: tl.tensor, out: tl.tensor, target: tl.tensor,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, PADDED_DIM: tl.constexpr, PAGE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr, TABLE_WIDTH: tl.constexpr, WINDOWED: tl.constexpr, FIRST_KEY: tl.constexpr,
    STAGES: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """Gives the bits of `attention.attend`."""
    FP8: tl.constexpr = layer_pages.dtype.element_ty.is_fp8()
    DTYPE: tl.constexpr = gl.float16 if FP8 else qkv.dtype.element_ty
    FETCHERS: tl.constexpr = 32 * gl.num_warps()
    todo = steps.open_span(span, work, KV_HEADS)
    queries = _buffer(DTYPE, 4, GROUP_LINES, PADDED_DIM), barriers(2, FETCHERS, 2)
    keys, values = _buffer(DTYPE, STAGES, KEY_TILE, PADDED_DIM), _buffer(DTYPE, STAGES, KEY_TILE, PADDED_DIM)
    tiles = keys, values, barriers(STAGES, 1 if FP8 else FETCHERS, 2)
    # A product with ones totals the weights.
    ones = _buffer(DTYPE, 1, 8, KEY_TILE).index(0)
    ones.store(gl.full([8, KEY_TILE], 1.0, DTYPE, by_rows(KEY_TILE, 2, gl.num_warps())))
    fence_async_shared()
    ones, outputs = ones.permute([1, 0]), (out, target, parts, value_scale)
    if steps.in_turn(span):
        release_next(EARLY)
    await_previous(EARLY, todo[1] > 0)
    release_next(EARLY)
    gl.warp_specialize(
        [
            (fetch, (todo, queries, tiles, page_table, layer_pages, qkv, HEADS, KV_HEADS, DIM, PAGE, PAGE_STRIDE,
                     TABLE_WIDTH, WINDOWED)),
            (_attend, (todo, queries, tiles, ones, segment_ends, outputs, score_scale, 0, HEADS, KV_HEADS, DIM, FP8,
                       WINDOWED, FIRST_KEY)),
            (_attend, (todo, queries, tiles, ones, segment_ends, outputs, score_scale, 1, HEADS, KV_HEADS, DIM, FP8,
                       WINDOWED, FIRST_KEY)),
        ],
        worker_num_warps=[4, 4],
        worker_num_regs=[216, 216],
    )  # fmt: skip
