"""Attention for wide pieces. Two groups of warps take half the lines each, so that one weighs while the other
multiplies, and a third fetches ahead from piece to piece."""

import triton.experimental.gluon.language as gl
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon.language.nvidia import hopper

from ekiden.worker.kernels.cuda import attention_steps as steps
from ekiden.worker.kernels.cuda.attention_steps import KEY_TILE, NO_PEAK
from ekiden.worker.kernels.cuda.hopper.ring import await_empty, await_full, barriers, copy_elements, give_back
from ekiden.worker.kernels.cuda.launch import await_inputs

GROUP_LINES = gl.constexpr(64)
GROUP_THREADS = gl.constexpr(128)


@gluon.jit
def _index(round_: tl.tensor) -> tl.tensor:
    """Pieces come longest first; dealing them back and forth evens out the programs' loads."""
    programs = gl.num_programs(0)
    return round_ * programs + gl.where(round_ % 2 == 0, gl.program_id(0), programs - 1 - gl.program_id(0))


@gluon.jit
def _fetch(
    todo: tl.tensor, buffers: tl.tensor, page_table: tl.tensor, layer_pages: tl.tensor, qkv: tl.tensor,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, PAGE: tl.constexpr, PAGE_STRIDE: tl.constexpr,
    TABLE_WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    ROWS: tl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    work, pieces, rounds = todo
    queries, keys, values, _, query_ring, tile_ring = buffers
    in_tile, line = gl.arange(0, KEY_TILE, gl.SliceLayout(1, ROWS)), gl.arange(0, GROUP_LINES, gl.SliceLayout(1, ROWS))
    column = gl.arange(0, keys.shape[2], gl.SliceLayout(0, ROWS))[None, :]
    in_head, turn = (column < DIM) | (keys.shape[2] == DIM), 0
    for round_ in range(rounds):
        piece, kv_head, _position, first_tile, end_tile, end = steps.open_piece(pieces, _index(round_), KV_HEADS)
        table = page_table + gl.load(piece + 3) * TABLE_WIDTH
        page = steps.find_page(table, first_tile, in_tile, end, PAGE)
        query_stage = await_empty(query_ring, round_)
        for half in range(2):
            row, head, _part, live = steps.open_lines(
                work, piece, kv_head, half * GROUP_LINES + line, HEADS // KV_HEADS
            )
            query_at = qkv + ((row * (HEADS + 2 * KV_HEADS) + head) * DIM)[:, None] + column
            copy_elements(queries.index(2 * query_stage + half), query_at, live[:, None] & in_head)
        # The barrier of the piece's first tile covers its queries too.
        for tile in range(first_tile, end_tile):
            key = tile * KEY_TILE + in_tile
            key_rows = layer_pages + page.to(gl.int64) * PAGE_STRIDE + (kv_head * PAGE + key % PAGE) * DIM
            page = steps.find_page(table, tile + 1, in_tile, end, PAGE)
            stage, readable = await_empty(tile_ring, turn), (key < end)[:, None] & in_head
            copy_elements(keys.index(stage), key_rows[:, None] + column, readable)
            copy_elements(values.index(stage), key_rows[:, None] + column + KV_HEADS * PAGE * DIM, readable)
            hopper.async_copy.mbarrier_arrive(tile_ring[0].index(stage), increment_count=False)
            turn += 1


@gluon.jit
def _zeros(WIDTH: tl.constexpr) -> tl.tensor:
    return gl.zeros([GROUP_LINES, WIDTH], gl.float32, gl.NVMMADistributedLayout([3, 0], [4, 1], [16, WIDTH, 16]))


@gluon.jit
def _beside(by_line: tl.tensor, sums: tl.tensor) -> tl.tensor:
    """The same values in the same threads, typed to go with `sums`."""
    return gl.convert_layout(by_line, gl.SliceLayout(1, sums.type.layout))


@gluon.jit
def _start_adding(sums: tl.tensor, keep: tl.tensor, weights: tl.tensor, terms: tl.tensor) -> tl.tensor:
    weights = gl.convert_layout(weights.to(terms.dtype), gl.DotOperandLayout(0, sums.type.layout, 2))
    return hopper.warpgroup_mma(weights, terms, sums * _beside(keep, sums)[:, None], is_async=True)


@gluon.jit
def _attend(
    todo: tl.tensor, buffers: tl.tensor, segment_ends: tl.tensor, out: tl.tensor, parts: tl.tensor, HALF: tl.constexpr,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr,
) -> None:  # fmt: skip
    GROUP: tl.constexpr = HEADS // KV_HEADS
    work, pieces, rounds = todo
    queries, keys, values, ones, query_ring, tile_ring = buffers
    no_scores, no_totals, no_mixed = _zeros(KEY_TILE), _zeros(ones.shape[1]), _zeros(values.shape[2])
    line = HALF * GROUP_LINES + gl.arange(0, GROUP_LINES, gl.SliceLayout(1, no_scores.type.layout))
    in_tile, turn = gl.arange(0, KEY_TILE, gl.SliceLayout(0, no_scores.type.layout))[None, :], 0
    no_peak = gl.full_like(line, NO_PEAK, dtype=gl.float32)
    for round_ in range(rounds):
        piece, kv_head, first_position, first_tile, end_tile, _ = steps.open_piece(pieces, _index(round_), KV_HEADS)
        segment_end, own_queries = gl.load(segment_ends + first_tile), queries.index(round_ % 2 * 2 + HALF)
        peak, totals, mixed = no_peak, no_totals, no_mixed
        merged = _beside(no_peak, mixed), _beside(gl.zeros_like(no_peak), mixed), mixed
        for tile in range(first_tile, end_tile):
            stage = await_full(tile_ring, turn)
            scores = hopper.warpgroup_mma(own_queries, keys.index(stage).permute([1, 0]), no_scores, use_acc=False)
            if tile >= first_position // KEY_TILE:
                reach = first_position + line // GROUP - tile * KEY_TILE
                scores = gl.where(in_tile <= reach[:, None], scores, -float("inf"))
            peak, keep, weights = steps.weigh(peak, scores, DIM)
            adding = (
                _start_adding(totals, keep, weights, ones),
                _start_adding(mixed, keep, weights, values.index(stage)),
            )
            totals, mixed = hopper.warpgroup_mma_wait(0, adding)
            give_back(tile_ring, stage)
            turn += 1
            if tile + 1 == gl.minimum(segment_end, end_tile):
                segment_end = gl.load(segment_ends + tile + 1)
                merged = steps.merge(*merged, _beside(peak, mixed), _beside(gl.max(totals, 1), mixed), mixed)
                peak, totals, mixed = no_peak, no_totals, no_mixed
        give_back(query_ring, round_ % 2)
        lines = steps.open_lines(work, piece, kv_head, _beside(line, mixed), GROUP)
        column = gl.arange(0, mixed.shape[1], gl.SliceLayout(0, mixed.type.layout))[None, :]
        steps.close_piece(piece, lines, column, *merged, out, parts, HEADS, DIM)


@gluon.jit
def _buffer(dtype: tl.constexpr, COUNT: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    LAYOUT: tl.constexpr = gl.NVMMASharedLayout(min(2 * WIDTH, 128), element_bitwidth=16)
    return gl.allocate_shared_memory(dtype, [COUNT, ROWS, WIDTH], LAYOUT)


@gluon.jit
def attend_wide(
    span: tl.tensor, work: tl.tensor, segment_ends: tl.tensor, page_table: tl.tensor, layer_pages: tl.tensor,
    qkv: tl.tensor, out: tl.tensor, parts: tl.tensor, HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr, PAGE: tl.constexpr, PAGE_STRIDE: tl.constexpr, TABLE_WIDTH: tl.constexpr,
    STAGES: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    DTYPE: tl.constexpr = qkv.dtype.element_ty
    count = gl.load(span + 1) * KV_HEADS
    whole_rounds = count // gl.num_programs(0)
    todo = work, work + gl.load(span), whole_rounds + (_index(whole_rounds) < count).to(gl.int32)
    queries = _buffer(DTYPE, 4, GROUP_LINES, PADDED_DIM)
    keys, values = _buffer(DTYPE, STAGES, KEY_TILE, PADDED_DIM), _buffer(DTYPE, STAGES, KEY_TILE, PADDED_DIM)
    ones = _buffer(DTYPE, 1, KEY_TILE, 16).index(0)
    ones.store(gl.full([KEY_TILE, 16], 1.0, DTYPE, gl.BlockedLayout([1, 8], [16, 2], [4, 1], [1, 0])))
    hopper.fence_async_shared()
    buffers = queries, keys, values, ones, barriers(2, 1, 2), barriers(STAGES, GROUP_THREADS, 2)
    await_inputs(EARLY, todo[2] > 0)
    gl.warp_specialize(
        [
            (
                _fetch,
                (todo, buffers, page_table, layer_pages, qkv, HEADS, KV_HEADS, DIM, PAGE, PAGE_STRIDE, TABLE_WIDTH),
            ),
            (_attend, (todo, buffers, segment_ends, out, parts, 0, HEADS, KV_HEADS, DIM)),
            (_attend, (todo, buffers, segment_ends, out, parts, 1, HEADS, KV_HEADS, DIM)),
        ],
        worker_num_warps=[4, 4],
        worker_num_regs=[224, 224],
    )
