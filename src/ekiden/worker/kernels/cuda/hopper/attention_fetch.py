"""The warps that bring attention's queries, keys and values into shared memory, ahead of those that use them."""

import triton.experimental.gluon.language as gl
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon.language.nvidia.hopper import async_copy, fence_async_shared, mbarrier

from ekiden.worker.kernels.cuda import attention_steps as steps
from ekiden.worker.kernels.cuda import attention_strands as strands
from ekiden.worker.kernels.cuda.attention_steps import KEY_TILE
from ekiden.worker.kernels.cuda.hopper.ring import await_empty


@gluon.constexpr_function
def by_rows(columns: int, each: int, warps: int) -> gl.BlockedLayout:
    """A thread has `each` neighbouring columns of a row."""
    across = columns // each
    return gl.BlockedLayout([1, each], [32 // across, across], [warps, 1], [1, 0])


@gluon.jit
def _fetch_queries(
    buffers: tl.tensor, turn: tl.tensor, members: tl.tensor, piece: tl.tensor, kv_head: tl.tensor, qkv: tl.tensor,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr,
) -> None:  # fmt: skip
    queries, ring = buffers
    LINES: tl.constexpr = queries.shape[1]
    ROWS: tl.constexpr = by_rows(queries.shape[2], 8, gl.num_warps())
    line = gl.arange(0, LINES, gl.SliceLayout(1, ROWS))
    column = gl.arange(0, queries.shape[2], gl.SliceLayout(0, ROWS))[None, :]
    stage, bits = await_empty(ring, turn), qkv.to(tl.pointer_type(queries.dtype))
    for half in range(2):
        row, head, _part, live = steps.open_lines(members, piece, kv_head, half * LINES + line, HEADS // KV_HEADS)
        at = bits + ((row * (HEADS + 2 * KV_HEADS) + head) * DIM)[:, None] + column
        async_copy.async_load(queries.index(2 * stage + half), at, live[:, None] & (column < DIM))
    async_copy.mbarrier_arrive(ring[0].index(stage), increment_count=False)


@gluon.jit
def _widen(words: tl.tensor) -> tl.tensor:
    """To the two strands side by side. The values need no such order, but their stores then meet in no bank."""
    even, odd = strands.of_words(words)
    return strands.side_by_side(even, odd)[0]


@gluon.jit
def fetch(
    todo: tl.tensor, query_buffers: tl.tensor, tile_buffers: tl.tensor, page_table: tl.tensor, layer_pages: tl.tensor,
    qkv: tl.tensor, HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, PAGE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr, TABLE_WIDTH: tl.constexpr, WINDOWED: tl.constexpr,
) -> None:  # fmt: skip
    """An FP8 cache passes through registers, where it is widened. Any other is copied."""
    hand, rounds, members = todo
    keys, values, ring = tile_buffers
    FP8: tl.constexpr = layer_pages.dtype.element_ty.is_fp8()
    VALUES: tl.constexpr = KV_HEADS * PAGE * DIM  # from a key to its value
    WIDTH: tl.constexpr = keys.shape[2]
    PACKED: tl.constexpr = 2 if FP8 else 1  # numbers in a 16-bit word
    ROWS: tl.constexpr = by_rows(WIDTH // PACKED, 8, gl.num_warps())
    in_tile = gl.arange(0, KEY_TILE, gl.SliceLayout(1, ROWS))
    word, turn = gl.arange(0, WIDTH // PACKED, gl.SliceLayout(0, ROWS))[None, :], 0
    for round_ in range(rounds):
        piece, kv_head = steps.deal(hand, round_, KV_HEADS)
        _position, first_tile, end_tile, end = steps.open_piece(piece)
        table, oldest = page_table + gl.load(piece + 3) * TABLE_WIDTH, gl.load(piece + 7)
        page = steps.find_page(table, first_tile, in_tile, end, PAGE)
        _fetch_queries(query_buffers, round_, members, piece, kv_head, qkv, HEADS, KV_HEADS, DIM)
        for tile in range(first_tile, end_tile):
            key = tile * KEY_TILE + in_tile
            key_at = (layer_pages + page.to(gl.int64) * PAGE_STRIDE + (kv_head * PAGE + key % PAGE) * DIM)[:, None]
            page = steps.find_page(table, tile + 1, in_tile, end, PAGE)
            readable = ((key < end) & (key >= oldest) if WINDOWED else key < end)[:, None] & (word < DIM // PACKED)
            if FP8:
                words_at = key_at.to(tl.pointer_type(gl.int16)) + word
                key_words = gl.load(words_at, readable, 0, cache_modifier=".cg")
                value_words = gl.load(words_at + VALUES // 2, readable, 0, cache_modifier=".cg")
                stage = await_empty(ring, turn)
                keys.index(stage).store(_widen(key_words))
                values.index(stage).store(_widen(value_words))
                fence_async_shared()
                gl.barrier()
                mbarrier.arrive(ring[0].index(stage))
            else:
                stage = await_empty(ring, turn)
                async_copy.async_load(keys.index(stage), key_at + word, readable)
                async_copy.async_load(values.index(stage), key_at + word + VALUES, readable)
                async_copy.mbarrier_arrive(ring[0].index(stage), increment_count=False)
            turn += 1
