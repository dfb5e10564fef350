"""The steps of attention that give prefill, decode and split histories the same bits.

Keys are taken a tile at a time, and tiles are grouped in segments at fixed absolute positions. Each segment is
reduced from scratch and the segments are merged in order, whether one program does them all or each has its own.
Keys outside a line's window weigh nothing, and a tile or a segment of only such keys changes no bit.
A line is one query head of one token. The lines of a piece of work share a KV head, which is read once for them all.
"""

import triton
import triton.language as tl

KEY_TILE = tl.constexpr(64)
# A piece is these words: first row, tokens, first position, slot, first tile, end tile, where its members are, and the
# start of its first token's window, which may be negative.
# With no members (-1) it yields the results of consecutive rows. Otherwise it yields a part of each member.
PIECE_WORDS = tl.constexpr(8)
# A member is a row and a part.
MEMBER_WORDS = tl.constexpr(2)
# A join is a row, its first part and its end part.
JOIN_WORDS = tl.constexpr(3)
# A part's line holds the weighted values, then the peak and the total weight, padded to keep lines aligned.
PART_EXTRA = tl.constexpr(4)
# Below any score, but finite: the difference of two empty peaks must be 0, not NaN.
NO_PEAK = tl.constexpr(-1e30)


@triton.jit
def open_piece(pieces: tl.tensor, index: tl.tensor, KV_HEADS: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The piece's words, its KV head, first position, first and end tile, and the end of the keys that it reads."""
    piece = pieces + index // KV_HEADS * PIECE_WORDS
    first_position, end_tile = tl.load(piece + 2), tl.load(piece + 5)
    end = tl.minimum(first_position + tl.load(piece + 1), end_tile * KEY_TILE)
    return piece, index % KV_HEADS, first_position, tl.load(piece + 4), end_tile, end


@triton.jit
def open_lines(
    all_members: tl.tensor, piece: tl.tensor, kv_head: tl.tensor, line: tl.tensor, GROUP: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Each line's row, head and part (if the piece has members), and whether it is in use."""
    token, members = line // GROUP, tl.load(piece + 6)
    live = token < tl.load(piece + 1)
    member, listed = all_members + members + token * MEMBER_WORDS, live & (members >= 0)
    row = tl.where(members >= 0, tl.load(member, listed, 0), tl.load(piece) + token)
    return row.to(tl.int64), kv_head * GROUP + line % GROUP, tl.load(member + 1, listed, 0), live


@triton.jit
def find_page(table: tl.tensor, tile: tl.tensor, in_tile: tl.tensor, end: tl.tensor, PAGE: tl.constexpr) -> tl.tensor:
    """The page of a tile, or of each of its keys if pages are smaller."""
    key = tile * KEY_TILE if PAGE >= KEY_TILE else tile * KEY_TILE + in_tile
    return tl.load(table + key // PAGE, key < end, 0)


@triton.jit
def weigh(peak: tl.tensor, scores: tl.tensor, scale: tl.tensor) -> tuple[tl.tensor, ...]:
    """The new peak, the factor for what was summed under the old one, and the tile's weights, all to base 2.

    Callers total the weights in the matrix unit: the order of `tl.sum` would depend on the tile's shape.
    """
    new_peak = tl.maximum(peak, tl.max(scores, 1) * scale)
    keep = tl.where(peak == NO_PEAK, 0.0, tl.exp2(peak - new_peak))  # so a segment starts with just a new peak
    return new_peak, keep, tl.exp2(tl.fma(scores, scale, -new_peak[:, None]))


@triton.jit
def merge(
    peak: tl.tensor, total: tl.tensor, mixed: tl.tensor, other_peak: tl.tensor, other_total: tl.tensor,
    other_mixed: tl.tensor,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    new_peak = tl.maximum(peak, other_peak)
    keep, add = tl.exp2(peak - new_peak), tl.exp2(other_peak - new_peak)
    return new_peak, tl.fma(other_total, add, total * keep), tl.fma(other_mixed, add[:, None], mixed * keep[:, None])


@triton.jit
def store_result(
    out: tl.tensor, line: tl.tensor, column: tl.tensor, live: tl.tensor, total: tl.tensor, mixed: tl.tensor,
    value_scale: tl.tensor, DIM: tl.constexpr,
) -> None:  # fmt: skip
    result = (mixed * (value_scale / total)[:, None]).to(out.dtype.element_ty)
    tl.store(out + (line * DIM)[:, None] + column, result, live[:, None] & (column < DIM))


@triton.jit
def close_piece(
    piece: tl.tensor, lines: tl.tensor, column: tl.tensor, peak: tl.tensor, total: tl.tensor, mixed: tl.tensor,
    out: tl.tensor, parts: tl.tensor, value_scale: tl.tensor, HEADS: tl.constexpr, DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
) -> None:  # fmt: skip
    row, head, part, live = lines
    if tl.load(piece + 6) < 0:
        store_result(out, row * HEADS + head, column, live, total, mixed, value_scale, DIM)
    else:
        at = parts + (part * HEADS + head) * (PADDED_DIM + PART_EXTRA)
        tl.store(at[:, None] + column, mixed, live[:, None])
        tl.store(at + PADDED_DIM, peak, live)
        tl.store(at + PADDED_DIM + 1, total, live)
