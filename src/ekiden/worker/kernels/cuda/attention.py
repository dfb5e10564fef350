"""Paged attention with the same bits for prefill, decode and split decode.

Keys are taken a tile at a time, and tiles are grouped in segments at fixed absolute positions. Each segment is
reduced from scratch and the segments are merged in order, whether one program does them all or each has its own.
"""

import triton
import triton.language as tl

from ekiden.worker.kernels.cuda.launch import await_inputs

KEY_TILE = tl.constexpr(64)
# A piece of work is these words: first row, tokens, first position, slot, first tile, end tile, part (or -1), unused.
PIECE_WORDS = tl.constexpr(8)
# A join is these: first row, tokens, first part, parts.
JOIN_WORDS = tl.constexpr(4)
# A part's row holds the weighted values, then the peak and the total weight, padded to keep rows aligned.
PART_EXTRA = tl.constexpr(4)
# Below any score, but finite: the difference of two empty peaks must be 0, not NaN.
NO_PEAK = tl.constexpr(-1e30)


@triton.jit
def _merge(
    peak: tl.tensor, total: tl.tensor, mixed: tl.tensor, other_peak: tl.tensor, other_total: tl.tensor,
    other_mixed: tl.tensor,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    new_peak = tl.maximum(peak, other_peak)
    keep, add = tl.exp2(peak - new_peak), tl.exp2(other_peak - new_peak)
    return new_peak, tl.fma(other_total, add, total * keep), tl.fma(other_mixed, add[:, None], mixed * keep[:, None])


@triton.jit
def _add_tile(
    peak: tl.tensor, totals: tl.tensor, mixed: tl.tensor, scores: tl.tensor, values: tl.tensor, SCALE: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    new_peak = tl.maximum(peak, tl.max(scores, 1) * SCALE)
    keep = tl.exp2(peak - new_peak)[:, None]
    weights = tl.exp2(tl.fma(scores, SCALE, -new_peak[:, None])).to(values.dtype)
    # The total goes through the matrix unit too: the order of `tl.sum` would depend on the tile's shape.
    totals = tl.dot(weights, tl.full((KEY_TILE, 16), 1.0, values.dtype), totals * keep, input_precision="ieee")
    return new_peak, totals, tl.dot(weights, values, mixed * keep, input_precision="ieee")


@triton.jit
def _empty(LINES: tl.constexpr, PADDED_DIM: tl.constexpr) -> tuple[tl.tensor, ...]:
    peak = tl.full((LINES,), NO_PEAK, tl.float32)
    return peak, tl.zeros((LINES, 16), tl.float32), tl.zeros((LINES, PADDED_DIM), tl.float32)


@triton.jit
def attend(
    piece_count: tl.tensor, pieces: tl.tensor, segment_ends: tl.tensor, page_table: tl.tensor, layer_pages: tl.tensor,
    qkv: tl.tensor, out: tl.tensor, parts: tl.tensor, HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr, PAGE: tl.constexpr, PAGE_STRIDE: tl.constexpr, TABLE_WIDTH: tl.constexpr,
    LINES: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """A line is one query head of one token. A piece's lines share a KV head, which is read once for them all."""
    GROUP: tl.constexpr = HEADS // KV_HEADS
    SCALE: tl.constexpr = 1.4426950408889634 / DIM**0.5  # to base 2
    line, column = tl.arange(0, LINES), tl.arange(0, PADDED_DIM)[None, :]
    in_head = (column < DIM) | (DIM == PADDED_DIM)
    work = tl.load(piece_count) * KV_HEADS
    await_inputs(EARLY)
    for index in range(tl.program_id(0), work, tl.num_programs(0)):
        piece, kv_head = pieces + index // KV_HEADS * PIECE_WORDS, index % KV_HEADS
        tokens, first_position, end_tile = tl.load(piece + 1), tl.load(piece + 2), tl.load(piece + 5)
        row, head = (tl.load(piece) + line // GROUP).to(tl.int64), kv_head * GROUP + line % GROUP
        live, position = line // GROUP < tokens, first_position + line // GROUP
        query_at = qkv + ((row * (HEADS + 2 * KV_HEADS) + head) * DIM)[:, None] + column
        queries = tl.load(query_at, live[:, None] & in_head, 0.0)
        table = page_table + tl.load(piece + 3) * TABLE_WIDTH
        peak, totals, mixed = _empty(LINES, PADDED_DIM)
        all_peak, all_total, all_mixed = peak, tl.zeros((LINES,), tl.float32), mixed
        for tile in range(tl.load(piece + 4), end_tile):
            key = tile * KEY_TILE + tl.arange(0, KEY_TILE)
            written = key < first_position + tokens
            if PAGE >= KEY_TILE:
                page = tl.load(table + tile * KEY_TILE // PAGE)
            else:
                page = tl.load(table + key // PAGE, written, 0)
            key_rows = layer_pages + page.to(tl.int64) * PAGE_STRIDE + (kv_head * PAGE + key % PAGE) * DIM
            key_at, readable = key_rows[:, None] + column, written[:, None] & in_head
            scores = tl.dot(queries, tl.trans(tl.load(key_at, readable, 0.0)), input_precision="ieee")
            values = tl.load(key_at + KV_HEADS * PAGE * DIM, readable, 0.0)
            if tile >= first_position // KEY_TILE:
                scores = tl.where(key[None, :] <= position[:, None], scores, -float("inf"))
            peak, totals, mixed = _add_tile(peak, totals, mixed, scores, values, SCALE)
            if (tl.load(segment_ends + tile) != 0) | (tile + 1 == end_tile):
                all_peak, all_total, all_mixed = _merge(all_peak, all_total, all_mixed, peak, tl.max(totals, 1), mixed)
                peak, totals, mixed = _empty(LINES, PADDED_DIM)
        part = -1 if parts is None else tl.load(piece + 6)
        if part < 0:
            result = (all_mixed / all_total[:, None]).to(queries.dtype)
            tl.store(out + ((row * HEADS + head) * DIM)[:, None] + column, result, live[:, None] & in_head)
        elif parts is not None:
            part_rows = parts + ((part * KV_HEADS + kv_head) * LINES + line) * (PADDED_DIM + PART_EXTRA)
            tl.store(part_rows[:, None] + column, all_mixed, live[:, None])
            tl.store(part_rows + PADDED_DIM, all_peak, live)
            tl.store(part_rows + PADDED_DIM + 1, all_total, live)


@triton.jit
def join(
    join_count: tl.tensor, joins: tl.tensor, parts: tl.tensor, out: tl.tensor, HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr, DIM: tl.constexpr, PADDED_DIM: tl.constexpr, LINES: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """Merge the segments of the pieces that were split."""
    GROUP: tl.constexpr = HEADS // KV_HEADS
    AT_ONCE: tl.constexpr = 8  # loads in flight; merging an absent part changes no bit
    line, column = tl.arange(0, LINES), tl.arange(0, PADDED_DIM)[None, :]
    index, kv_head = tl.program_id(0), tl.program_id(1)
    wanted, words = index < tl.load(join_count), joins + index * JOIN_WORDS
    row, live = (tl.load(words) + line // GROUP).to(tl.int64), line // GROUP < tl.load(words + 1)
    first_part, end_part = tl.load(words + 2), tl.load(words + 2) + tl.load(words + 3)
    await_inputs(EARLY)
    if wanted:
        peak, _, mixed = _empty(LINES, PADDED_DIM)
        total = tl.zeros((LINES,), tl.float32)
        for first in range(first_part, end_part, AT_ONCE):
            for step in tl.static_range(AT_ONCE):
                there = live & (first + step < end_part)
                part_rows = parts + (((first + step) * KV_HEADS + kv_head) * LINES + line) * (PADDED_DIM + PART_EXTRA)
                other_peak = tl.load(part_rows + PADDED_DIM, there, NO_PEAK)
                other_total = tl.load(part_rows + PADDED_DIM + 1, there, 0.0)
                other_mixed = tl.load(part_rows[:, None] + column, there[:, None], 0.0)
                peak, total, mixed = _merge(peak, total, mixed, other_peak, other_total, other_mixed)
        out_at = out + ((row * HEADS + kv_head * GROUP + line % GROUP) * DIM)[:, None] + column
        tl.store(out_at, (mixed / total[:, None]).to(out.dtype.element_ty), live[:, None] & (column < DIM))
