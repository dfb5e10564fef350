"""Finding a head's numbers."""

from ekiden.worker.kernels.cpu.native.pointers import Pointer
from ekiden.worker.kernels.cpu.native.target import inlined
from ekiden.worker.kernels.cpu.program import Heads


@inlined
def qkv_head(layer: Heads, row: int, head: int) -> Pointer:
    """Heads are numbered through the queries, the keys and the values."""
    return layer.qkv + (row * (layer.heads + 2 * layer.kv_heads) + head) * layer.head_dim


@inlined
def head_in_page(layer: Heads, slot: int, position: int, head: int) -> Pointer:
    """The strips of the block that holds a position. Heads are numbered through the keys and the values."""
    page = layer.page_table[slot * layer.table_width + (position >> layer.block_bits)]
    return layer.keys + (page * layer.page_stride + (head * layer.head_dim << layer.block_bits))
