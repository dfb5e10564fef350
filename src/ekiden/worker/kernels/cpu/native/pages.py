"""Finding a head's numbers in the step's rows and in the pages."""

from typing import NamedTuple

from ekiden.worker.kernels.cpu.native.pointers import Pointer, prefetch
from ekiden.worker.kernels.cpu.native.target import inlined
from ekiden.worker.kernels.cpu.program import PANEL, Heads

# 4 KiB of 16-bit elements: the least that one entry of the TLB covers.
_TRANSLATED = 2048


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
    page = layer.page_table[slot * layer.table_width + (position >> layer.block_bits)]
    token = (head << layer.block_bits) + (position & (1 << layer.block_bits) - 1)
    return layer.keys + (page * layer.page_stride + token * layer.head_dim)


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
        for offset in range(0, min(block, segment.size - token) * layer.head_dim, _TRANSLATED):
            prefetch(keys + offset)
            prefetch(keys + (layer.kv_heads * block * layer.head_dim + offset))
