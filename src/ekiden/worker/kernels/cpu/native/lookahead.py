"""Fetching the next attention's pages during the matmuls before it.

With many sequences decoding, a matmul is bound by arithmetic and attention by memory. So each thread spends the
bandwidth that its matmuls leave on the history of the spans that it will be dealt, which then waits in the L3 cache.
"""

import numpy as np

from ekiden.worker.kernels.cpu.native.pages import in_page
from ekiden.worker.kernels.cpu.native.pointers import Pointer, pointer_to, read
from ekiden.worker.kernels.cpu.native.target import kernel
from ekiden.worker.kernels.cpu.native.task import Upcoming
from ekiden.worker.kernels.cpu.program import HEADER_WORDS, Attention

# The words of a thread's cursor.
_ENTRY, _SPAN, _POSITION, _OFFSET, _FETCHED = range(5)
# Elements for one thread and one layer. More would leave the cache again before its turn.
_LIMIT = 2 << 20


@kernel
def next_history(upcoming: Upcoming, wanted: int, like: Pointer) -> tuple[Pointer, int]:
    """The next run of at most `wanted` elements to prefetch, and its length, which is 0 when there is no more."""
    cursor, entry = upcoming.cursor, upcoming.attention
    if not entry:
        return like, 0
    if cursor[_ENTRY] != entry:
        cursor[_ENTRY], cursor[_SPAN] = entry, upcoming.first_span
        cursor[_POSITION] = cursor[_OFFSET] = cursor[_FETCHED] = 0
    op = read(pointer_to(entry, np.int64) + HEADER_WORDS, Attention, like)
    layer, block = op.layer, 1 << op.layer.block_bits
    size = 2 * layer.kv_heads * block * layer.head_dim
    while cursor[_SPAN] < upcoming.end_span and cursor[_FETCHED] < _LIMIT:
        row, offset = op.spans[cursor[_SPAN]], cursor[_OFFSET]
        decodes = op.spans[cursor[_SPAN] + 1] == row + 1
        # A page is fetched whole, if at least half of it is in use.
        if not decodes or cursor[_POSITION] + block // 2 > layer.positions[row]:
            cursor[_SPAN], cursor[_POSITION], cursor[_OFFSET] = cursor[_SPAN] + 1, 0, 0
        elif offset == size:
            cursor[_POSITION], cursor[_OFFSET] = cursor[_POSITION] + block, 0
        else:
            length = min(wanted, size - offset)
            cursor[_OFFSET] += length
            cursor[_FETCHED] += length
            return in_page(layer, layer.slots[row], np.int64(0), cursor[_POSITION]) + offset, length
    return like, 0
