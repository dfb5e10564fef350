"""Fetching the next attention's pages during the matmuls before it.

With many sequences decoding, a matmul is bound by arithmetic and attention by memory. So each thread spends the
bandwidth that its matmuls leave on the history of the spans that it will be dealt, which then waits in the L3 cache.
"""

import numpy as np

from ekiden.worker.kernels.cpu.native.pages import offset_in_arena, window_start
from ekiden.worker.kernels.cpu.native.pointers import address_of, read
from ekiden.worker.kernels.cpu.native.target import kernel
from ekiden.worker.kernels.cpu.native.task import Upcoming
from ekiden.worker.kernels.cpu.program import HEADER_BYTES, Attention

# The words of a thread's cursor.
_ENTRY, _SPAN, _POSITION, _OFFSET, _FETCHED = range(5)
# Bytes for one thread and one layer. More would leave the cache again before its turn.
_LIMIT = 4 << 20


@kernel
def next_history(upcoming: Upcoming, wanted: int) -> tuple[int, int]:
    """The address and length of the next run of at most `wanted` bytes to prefetch, or zeros if there is no more."""
    cursor, entry = upcoming.cursor, upcoming.attention
    if not entry:
        return 0, 0
    if cursor[_ENTRY] != entry:
        cursor[_ENTRY], cursor[_SPAN] = entry, upcoming.first_span
        cursor[_POSITION] = cursor[_OFFSET] = cursor[_FETCHED] = 0
    op = read(entry + HEADER_BYTES, Attention)
    layer, block = op.layer, 1 << op.layer.block_bits
    size = 2 * layer.kv_heads * block * layer.head_dim * layer.element_bytes
    while cursor[_SPAN] < upcoming.end_span and cursor[_FETCHED] < _LIMIT:
        row, offset = op.spans[cursor[_SPAN]], cursor[_OFFSET]
        decodes = op.spans[cursor[_SPAN] + 1] == row + 1
        cursor[_POSITION] = max(cursor[_POSITION], window_start(layer, layer.positions[row]) & -block)
        # A page is fetched whole, if at least half of it is in use.
        if not decodes or cursor[_POSITION] + block // 2 > layer.positions[row]:
            cursor[_SPAN], cursor[_POSITION], cursor[_OFFSET] = cursor[_SPAN] + 1, 0, 0
        elif offset == size:
            cursor[_POSITION], cursor[_OFFSET] = cursor[_POSITION] + block, 0
        else:
            length = min(wanted, size - offset)
            cursor[_OFFSET] += length
            cursor[_FETCHED] += length
            page = offset_in_arena(layer, layer.slots[row], np.int64(0), cursor[_POSITION])
            return address_of(layer.keys) + page * layer.element_bytes + offset, length
    return 0, 0
