"""The steps of attention that give prefill, decode and split histories the same bits.

Keys are taken a tile at a time, and tiles are grouped in segments at fixed absolute positions. Each segment is
reduced from scratch and the segments are merged in order, whether one program does them all or each has its own.
Keys outside a line's window weigh nothing, and a tile or a segment of only such keys changes no bit.
A line is one query head of one token. The lines of a piece of work share a KV head, which is read once for them all.
"""

import triton
import triton.language as tl

from ekiden.worker.kernels.cuda.fp8 import own_scales, to_fp8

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
def open_span(span: tl.tensor, work: tl.tensor, KV_HEADS: tl.constexpr) -> tuple[tl.tensor, ...]:
    """This program's hand of pieces, the number of rounds in which it gets one, and the members.

    A piece counts once for each KV head. The longest come first, and some may be so long that they have programs to
    themselves. The other programs that have a seat are dealt the rest.
    """
    count, alone = tl.load(span + 1) * KV_HEADS, tl.load(span + 3) * KV_HEADS
    seat, seats = tl.program_id(0) - alone, tl.minimum(tl.load(span + 4) * KV_HEADS, tl.num_programs(0)) - alone
    rounds = tl.where(seat < 0, 1, tl.cdiv(tl.maximum(count - tl.program_id(0), 0), seats))
    return (work + tl.load(span), count, seat, seats), tl.where(seat < seats, rounds, 0), work + tl.load(span + 2)


@triton.jit
def in_turn(span: tl.tensor) -> tl.tensor:
    """Whether the narrow kernel waits for the wide one. If not, that holds it back until the inputs are there."""
    return tl.load(span + 5) == 0


@triton.jit
def deal(hand: tl.tensor, round_: tl.tensor, KV_HEADS: tl.constexpr) -> tuple[tl.tensor, ...]:
    """A piece and a KV head. Every second round is dealt backwards, which evens out the loads."""
    pieces, count, seat, seats = hand
    forwards = tl.program_id(0) + round_ * seats
    index = tl.where(round_ % 2 == 1, tl.minimum(forwards - seat + seats, count) - 1 - seat, forwards)
    return pieces + index // KV_HEADS * PIECE_WORDS, index % KV_HEADS


@triton.jit
def open_piece(piece: tl.tensor) -> tuple[tl.tensor, ...]:
    """Its first position, its first and end tile, and the end of the keys that it reads."""
    first_position, end_tile = tl.load(piece + 2), tl.load(piece + 5)
    end = tl.minimum(first_position + tl.load(piece + 1), end_tile * KEY_TILE)
    return first_position, tl.load(piece + 4), end_tile, end


@triton.jit
def open_lines(
    all_members: tl.tensor, piece: tl.tensor, kv_head: tl.tensor, line: tl.tensor, GROUP: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Each line's row, head and part (if the piece has members), and whether it is in use."""
    token, members = line // GROUP, tl.load(piece + 6)
    live = token < tl.load(piece + 1)
    member, listed = all_members + (members + token * MEMBER_WORDS), live & (members >= 0)
    row = tl.where(members >= 0, tl.load(member, listed, 0), tl.load(piece) + token)
    return row.to(tl.int64), kv_head * GROUP + line % GROUP, tl.load(member + 1, listed, 0), live


@triton.jit
def find_page(table: tl.tensor, tile: tl.tensor, in_tile: tl.tensor, end: tl.tensor, PAGE: tl.constexpr) -> tl.tensor:
    """The page of a tile, or of each of its keys if pages are smaller."""
    key = tile * KEY_TILE if PAGE >= KEY_TILE else tile * KEY_TILE + in_tile
    return tl.load(table + key // PAGE, key < end, 0)


@triton.jit
def hide(
    scores: tl.tensor, tile: tl.tensor, sight: tl.tensor, TOKENS: tl.constexpr, WINDOWED: tl.constexpr,
    FIRST_KEY: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Rule out the keys that a line may not see. `token` numbers the lines' tokens within a piece of up to `TOKENS`."""
    token, in_tile, first_position, oldest = sight
    # A key is `start + skip`. In the matrix unit's layout a thread has one start, and its skips need no registers.
    start, skip = ((in_tile & 6) + tile * KEY_TILE)[None, :], (in_tile & ~6)[None, :]
    if tile >= first_position // KEY_TILE:
        scores = tl.where(skip <= (first_position + token)[:, None] - start, scores, -float("inf"))
    if WINDOWED and tile * KEY_TILE < oldest + TOKENS:
        scores = tl.where(skip >= (oldest + token)[:, None] - start, scores, -float("inf"))
    if FIRST_KEY and tile == 0:
        # A line at a hidden position sees that alone.
        first_seen = tl.minimum(first_position + token, FIRST_KEY)
        scores = tl.where(skip >= first_seen[:, None] - start, scores, -float("inf"))
    return scores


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
def is_whole(piece: tl.tensor) -> tl.tensor:
    """Whether it yields results rather than parts."""
    return tl.load(piece + 6) < 0


@triton.jit
def divide(total: tl.tensor, mixed: tl.tensor, value_scale: tl.tensor, out: tl.tensor) -> tl.tensor:
    return (mixed * (value_scale / total)[:, None]).to(out.dtype.element_ty)


@triton.jit
def store_result(
    out: tl.tensor, target: tl.tensor, lines: tl.tensor, column: tl.tensor, result: tl.tensor, HEADS: tl.constexpr,
    DIM: tl.constexpr,
) -> None:  # fmt: skip
    """Unless `target` is `NO_TARGET`, the result goes there in FP8. If its scale is not fixed, a head is a block."""
    row, head, _, live = lines
    rounded, scales, stride, fixed = target
    if rounded is not None:
        out = rounded
        if fixed is None:
            scale = own_scales(result.to(tl.float32))
            tl.store(scales + head * stride + row, scale, live)
            result = to_fp8(result.to(tl.float32), scale[:, None])
        else:
            result = to_fp8(result.to(tl.float32), fixed)
    at = out + ((row * HEADS + head) * DIM)[:, None] + column[None, :]
    tl.store(at, result, live[:, None] & (column < DIM)[None, :])


@triton.jit
def store_part(
    parts: tl.tensor, lines: tl.tensor, column: tl.tensor, peak: tl.tensor, total: tl.tensor, mixed: tl.tensor,
    HEADS: tl.constexpr, PADDED_DIM: tl.constexpr,
) -> None:  # fmt: skip
    _, head, part, live = lines
    at = parts + (part * HEADS + head) * (PADDED_DIM + PART_EXTRA)
    tl.store(at[:, None] + column[None, :], mixed, live[:, None])
    tl.store(at + PADDED_DIM, peak, live)
    tl.store(at + PADDED_DIM + 1, total, live)
