"""Paged attention for any GPU, and the kernel that joins the parts of split histories."""

import triton
import triton.language as tl

from ekiden.worker.kernels.cuda import attention_steps as steps
from ekiden.worker.kernels.cuda import attention_strands as strands
from ekiden.worker.kernels.cuda.attention_steps import JOIN_WORDS, KEY_TILE, NO_PEAK, PART_EXTRA
from ekiden.worker.kernels.cuda.launch import await_previous, release_next


@triton.jit
def _touch(heads: tl.tensor, DIM: tl.constexpr, PADDED_DIM: tl.constexpr) -> None:
    """Draw the heads at these addresses into L2."""
    at = heads[:, None] + tl.minimum(32 * tl.arange(0, (PADDED_DIM + 31) // 32), DIM - 1)[None, :]
    tl.inline_asm_elementwise("prefetch.global.L2 [$1]; mov.b32 $0, 0;", "=r,l", [at], tl.int32, False, 1)


@triton.jit
def _prefetch(
    head_pages: tl.tensor, table: tl.tensor, first: tl.tensor, end: tl.tensor, VALUES: tl.constexpr, DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr, PAGE: tl.constexpr, PAGE_STRIDE: tl.constexpr,
) -> None:  # fmt: skip
    """Draw a piece's first keys and values into L2 while the kernel before runs."""
    key = tl.minimum(first + tl.arange(0, 2 * KEY_TILE), end - 1)
    rows = head_pages + tl.load(table + key // PAGE).to(tl.int64) * PAGE_STRIDE + key % PAGE * DIM
    for half in tl.static_range(2):
        _touch(rows + half * VALUES, DIM, PADDED_DIM)


@triton.jit
def _prefetch_queries(
    qkv: tl.tensor, members: tl.tensor, hand: tl.tensor, round_: tl.tensor, line: tl.tensor, HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr, DIM: tl.constexpr, PADDED_DIM: tl.constexpr,
) -> None:  # fmt: skip
    piece, kv_head = steps.deal(hand, round_, KV_HEADS)
    row, head, _, live = steps.open_lines(members, piece, kv_head, line, HEADS // KV_HEADS)
    _touch(qkv + (tl.where(live, row, 0) * (HEADS + 2 * KV_HEADS) + head) * DIM, DIM, PADDED_DIM)


@triton.jit
def attend(
    span: tl.tensor, work: tl.tensor, segment_ends: tl.tensor, page_table: tl.tensor, layer_pages: tl.tensor,
    qkv: tl.tensor, score_scale: tl.tensor, parts: tl.tensor, value_scale: tl.tensor, out: tl.tensor, target: tl.tensor,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, PADDED_DIM: tl.constexpr, PAGE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr, TABLE_WIDTH: tl.constexpr, WINDOWED: tl.constexpr, FIRST_KEY: tl.constexpr,
    LINES: tl.constexpr, COLUMNS: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """A program yields `COLUMNS` columns of its lines. The grid's second axis counts through the rest of the head."""
    GROUP: tl.constexpr = HEADS // KV_HEADS
    VALUES: tl.constexpr = KV_HEADS * PAGE * DIM  # from a key to its value
    FP8: tl.constexpr = layer_pages.dtype.element_ty.is_fp8()
    WARP_GROUPS: tl.constexpr = EARLY and LINES >= 64  # multiply, and read their operands from shared memory
    release_next(EARLY)
    line, in_tile, column = tl.arange(0, LINES), tl.arange(0, KEY_TILE), tl.arange(0, PADDED_DIM)[None, :]
    in_head = (column < DIM) | (DIM == PADDED_DIM)
    first_column = 0 if COLUMNS == PADDED_DIM else tl.program_id(1) * COLUMNS
    hand, rounds, members = steps.open_span(span, work, KV_HEADS)
    in_turn = steps.in_turn(span)
    for round_ in range(rounds):
        piece, kv_head = steps.deal(hand, round_, KV_HEADS)
        first_position, first_tile, end_tile, end = steps.open_piece(piece)
        lines, oldest = steps.open_lines(members, piece, kv_head, line, GROUP), tl.load(piece + 7)
        row, head, _part, live = lines
        sight = line // GROUP, in_tile, first_position, oldest
        table, head_pages = page_table + tl.load(piece + 3) * TABLE_WIDTH, layer_pages + kv_head * PAGE * DIM
        page, segment_end = steps.find_page(table, first_tile, in_tile, end, PAGE), tl.load(segment_ends + first_tile)
        if EARLY and round_ == 0:
            first = tl.maximum(first_tile * KEY_TILE, oldest)
            _prefetch(head_pages, table, first, end, VALUES, DIM, PADDED_DIM, PAGE, PAGE_STRIDE)
            if in_turn:
                tl.extra.cuda.gdc_wait()
        query_at = qkv + ((row * (HEADS + 2 * KV_HEADS) + head) * DIM)[:, None] + column
        # Past L1, which without the wait might still hold the queries of the layer before.
        queries = tl.load(query_at, live[:, None] & in_head, 0.0, cache_modifier=".cg")
        queries = strands.of_queries(queries, FP8, WARP_GROUPS)
        if WARP_GROUPS:
            # Too few such programs share a processor to hide each other's wait for their next queries.
            later = tl.minimum(round_ + 1, rounds - 1)
            _prefetch_queries(qkv, members, hand, later, line, HEADS, KV_HEADS, DIM, PADDED_DIM)
        ones = tl.full((KEY_TILE, 16), 1.0, queries[0].dtype)
        peak, totals = tl.full((LINES,), NO_PEAK, tl.float32), tl.zeros((LINES, 16), tl.float32)
        mixed = strands.zeros(LINES, COLUMNS, FP8 and not WARP_GROUPS)
        merged = peak, tl.zeros((LINES,), tl.float32), mixed
        for tile in range(first_tile, end_tile):
            key = tile * KEY_TILE + in_tile
            key_at = (head_pages + page.to(tl.int64) * PAGE_STRIDE + key % PAGE * DIM)[:, None]
            # Carried from tile to tile, or Triton would spend half of its stages on this load.
            page = steps.find_page(table, tile + 1, in_tile, end, PAGE)
            readable = ((key < end) & (key >= oldest) if WINDOWED else key < end)[:, None]
            scores = strands.score(queries, strands.load(key_at, readable, 0, PADDED_DIM, DIM, FP8))
            values = strands.load(key_at + VALUES, readable, first_column, COLUMNS, DIM, len(mixed) > 1)
            scores = steps.hide(scores, tile, sight, LINES // GROUP, WINDOWED, FIRST_KEY)
            peak, keep, weights = steps.weigh(peak, scores, score_scale)
            totals = tl.dot(weights.to(ones.dtype), ones, totals * keep[:, None], input_precision="ieee")
            mixed = strands.mix(weights.to(ones.dtype), values, mixed, keep, WARP_GROUPS)
            if tile + 1 == tl.minimum(segment_end, end_tile):
                segment_end = tl.load(segment_ends + tile + 1)
                merged = strands.merge(*merged, peak, tl.max(totals, 1), mixed)
                peak = tl.full((LINES,), NO_PEAK, tl.float32)
        own_column, result = first_column + tl.arange(0, COLUMNS), strands.weave(merged[2])
        if steps.is_whole(piece):
            steps.store_result(
                out, target, lines, own_column, steps.divide(merged[1], result, value_scale, out), HEADS, DIM
            )
        else:
            steps.store_part(parts, lines, own_column, merged[0], merged[1], result, HEADS, PADDED_DIM)
    await_previous(EARLY, False)


@triton.jit
def join(
    span: tl.tensor, work: tl.tensor, parts: tl.tensor, value_scale: tl.tensor, out: tl.tensor, target: tl.tensor,
    HEADS: tl.constexpr, DIM: tl.constexpr, PADDED_DIM: tl.constexpr, LINES: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """Merge the parts of the rows that were split, `LINES` heads to a program."""
    AT_ONCE: tl.constexpr = 8  # loads in flight; merging an absent part changes no bit
    release_next(EARLY)
    head, column = tl.program_id(0) * LINES + tl.arange(0, LINES), tl.arange(0, PADDED_DIM)
    joins, count, live = work + tl.load(span), tl.load(span + 1), head < HEADS
    for index in range(tl.program_id(1), count, tl.num_programs(1)):
        words = joins + index * JOIN_WORDS
        row, first_part, end_part = tl.load(words).to(tl.int64), tl.load(words + 1), tl.load(words + 2)
        await_previous(EARLY, True)
        peak, total = tl.full((LINES,), NO_PEAK, tl.float32), tl.zeros((LINES,), tl.float32)
        mixed = tl.zeros((LINES, PADDED_DIM), tl.float32)
        for first in range(first_part, end_part, AT_ONCE):
            for step in tl.static_range(AT_ONCE):
                there = live & (first + step < end_part)
                at = parts + ((first + step) * HEADS + head) * (PADDED_DIM + PART_EXTRA)
                other = tl.load(at + PADDED_DIM, there, NO_PEAK), tl.load(at + PADDED_DIM + 1, there, 0.0)
                other_mixed = tl.load(at[:, None] + column[None, :], there[:, None], 0.0)
                peak, total, mixed = steps.merge(peak, total, mixed, *other, other_mixed)
        result = steps.divide(total, mixed, value_scale, out)
        steps.store_result(out, target, (row, head, first_part, live), column, result, HEADS, DIM)
    await_previous(EARLY, False)
