"""Finding a head's numbers in the step's rows and in the pages."""

from typing import NamedTuple

from ekiden.worker.kernels.cpu.native.pointers import Pointer, element_bytes, prefetch
from ekiden.worker.kernels.cpu.native.target import inlined
from ekiden.worker.kernels.cpu.program import PANEL, Heads

# The least that one entry of the TLB covers.
_TRANSLATED_BYTES = 4096


class Segment(NamedTuple):
    """Consecutive tokens of one KV head of one sequence."""

    slot: int
    head: int
    start: int
    size: int


@inlined
def qkv_head(layer: Heads, row: int, head: int) -> Pointer:
    """Heads are numbered through the queries, the keys and the values."""
    return layer.qkv + (row * (layer.heads + 2 * layer.kv_heads) + head) * layer.head_dim


@inlined
def in_page(layer: Heads, slot: int, head: int, position: int) -> Pointer:
    """Where the tokens from `position` on begin, if it begins a strip of keys or a pair of values.

    Heads are numbered through the keys and the values.
    """
    return layer.keys + offset_in_arena(layer, slot, head, position)


@inlined
def offset_in_arena(layer: Heads, slot: int, head: int, position: int) -> int:
    page: int = layer.page_table[slot * layer.table_width + (position >> layer.block_bits)]
    token = (head << layer.block_bits) + (position & (1 << layer.block_bits) - 1)
    return page * layer.page_stride + token * layer.head_dim


@inlined
def window_start(layer: Heads, position: int) -> int:
    """The first token of the oldest strip of keys that a row at `position` sees any of."""
    return max(position + 1 - layer.window, 0) & -layer.key_columns


@inlined
def in_reading_order(layer: Heads, segment: Segment, following: Segment, tokens: int) -> Pointer:
    """The place that many tokens into the segment's keys, then its values, then those of the following one."""
    if tokens >= 2 * padded_size(segment):
        segment, tokens = following, tokens - 2 * padded_size(segment)
    head = segment.head
    if tokens >= padded_size(segment):
        head, tokens = head + layer.kv_heads, tokens - padded_size(segment)
    return in_page(layer, segment.slot, head, segment.start + min(tokens, segment.size - 1))


@inlined
def padded_size(segment: Segment) -> int:
    """Keys are read in whole tiles."""
    return (segment.size + PANEL - 1) & -PANEL


@inlined
def warm_translations(layer: Heads, segment: Segment) -> None:
    """Pages are scattered, and a miss in the TLB would stall the prefetching of their contents."""
    block = 1 << layer.block_bits
    for token in range(0, segment.size, block):
        keys = in_page(layer, segment.slot, segment.head, segment.start + token)
        for offset in range(
            0, min(block, segment.size - token) * layer.head_dim, _TRANSLATED_BYTES // element_bytes(keys)
        ):
            prefetch(keys + offset)
            prefetch(keys + (layer.kv_heads * block * layer.head_dim + offset))
