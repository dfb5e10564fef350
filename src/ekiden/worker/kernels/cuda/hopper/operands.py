"""A product's operands on their way through a ring of shared memory.

An operand is a tuple: its tiles and their buffers, and then the same for its scales if it has one for each block.
"""

import triton.experimental.gluon.language as gl
import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma, warpgroup_mma, warpgroup_mma_wait
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from ekiden.worker.kernels.cuda.fp8 import BLOCK, add_block

# A strip is the widest row that one copy can lay out for the matrix unit. In FP8 it is a block.
STRIP_BYTES = 128
# A stage of scales must start at a multiple of 128 bytes.
_LEAST_STAGE_SCALES = 32
# For weights that a step reads once. Otherwise they push out of L2 what every layer uses again, such as the residual.
_EVICT_FIRST = tl.constexpr(gl.CachePolicy(eviction_policy="evict_first"))


def strips(matrix: Tensor, rows: int, inputs: int) -> TensorDescriptor:
    """The matrix as [strip, row, input], so that one copy brings a whole tile."""
    width = STRIP_BYTES // matrix.element_size()
    layout = gl.NVMMASharedLayout(STRIP_BYTES, element_bitwidth=8 * matrix.element_size(), rank=3)
    view = matrix.unflatten(1, (-1, width)).transpose(0, 1)
    return TensorDescriptor.from_tensor(view, [inputs // width, rows, width], layout)


def scale_tiles(scales: Tensor, rows: int, inputs: int, uniform: bool) -> TensorDescriptor | Tensor:
    """The scales, [blocks, rows], that go with such tiles. Those of whole rows need no ring."""
    if len(scales) == 1:
        return scales
    if uniform and rows <= BLOCK.value:
        rows = 2  # the others repeat them
    blocks, layout = inputs // STRIP_BYTES, gl.NVMMASharedLayout(swizzle_byte_width=0, element_bitwidth=32)
    return TensorDescriptor.from_tensor(scales, [blocks, max(rows, _LEAST_STAGE_SCALES // blocks)], layout)


@gluon.constexpr_function
def sums_layout(height: int, width: int, scaling: str | None) -> gl.NVMMADistributedLayout:
    """That of the warp-group instruction, with a warp for each 16 lines. Operands with scales are in FP8."""
    return gl.NVMMADistributedLayout([3, 0], [height // 16, 1], [16, width, 32 if scaling else 16])


@gluon.jit
def _buffered(tiles: tl.tensor, STAGES: tl.constexpr) -> tuple[tl.tensor, ...]:
    return tiles, gl.allocate_shared_memory(tiles.dtype, [STAGES] + tiles.block_shape, tiles.layout)  # noqa: RUF005


@gluon.jit
def staged(tiles: tl.tensor, scales: tl.tensor, STAGES: tl.constexpr, SCALING: tl.constexpr) -> tl.tensor:
    operand = _buffered(tiles, STAGES)
    if SCALING == "blocks":
        operand += _buffered(scales, STAGES)
    return operand


@gluon.jit
def expect(left: tl.tensor, right: tl.tensor, filled: tl.tensor) -> None:
    SCALE_BYTES: tl.constexpr = left[2].block_type.nbytes + right[2].block_type.nbytes if len(left) > 2 else 0
    mbarrier.expect(filled, left[0].block_type.nbytes + right[0].block_type.nbytes + SCALE_BYTES)


@gluon.jit
def copy(
    operand: tl.tensor, step: tl.tensor, first: tl.tensor, stage: tl.tensor, filled: tl.tensor,
    wanted: tl.tensor = True, READ_ONCE: tl.constexpr = False,
) -> None:  # fmt: skip
    """Fetch the tile that starts at row `first` and is `step` tiles along K."""
    POLICY: tl.constexpr = _EVICT_FIRST if READ_ONCE else None
    first_strip = step * operand[1].shape[1]
    tma.async_load(operand[0], [first_strip, first, 0], filled, operand[1].index(stage), wanted, cache_policy=POLICY)
    if len(operand) > 2:
        tma.async_load(operand[2], [first_strip, first], filled, operand[3].index(stage), wanted, cache_policy=POLICY)


@gluon.jit
def strip(operand: tl.tensor, stage: tl.tensor, INDEX: tl.constexpr) -> tl.tensor:
    tile = operand[1].index(stage)
    return tile.reshape([tile.shape[0] * tile.shape[1], tile.shape[2]]).slice(INDEX * tile.shape[1], tile.shape[1])


@gluon.jit
def uniform_scales(
    operand: tl.tensor, stage: tl.tensor, FIRST: tl.constexpr, COUNT: tl.constexpr, LAYOUT: tl.constexpr
) -> tl.tensor:
    """`COUNT` scales that repeat the two at `FIRST`. The compiler keeps just those, and their products."""
    scales = operand[3].index(stage)
    scales = scales.reshape([scales.numel])
    even, odd = scales.slice(FIRST, 1).load(LAYOUT), scales.slice(FIRST + 1, 1).load(LAYOUT)
    return gl.where(gl.arange(0, COUNT, LAYOUT) % 2 == 0, even, odd)


@gluon.jit
def strip_scales(operand: tl.tensor, stage: tl.tensor, INDEX: tl.constexpr, LAYOUT: tl.constexpr) -> tl.tensor:
    ROWS: tl.constexpr = operand[1].shape[2]
    FETCHED: tl.constexpr = operand[3].shape[2]
    if FETCHED < ROWS:
        scales = uniform_scales(operand, stage, INDEX * FETCHED, ROWS, LAYOUT)
    else:
        tile = operand[3].index(stage)
        scales = tile.reshape([tile.numel]).slice(INDEX * FETCHED, ROWS).load(LAYOUT)
    return scales


@gluon.jit
def start_adding(left: tl.tensor, right: tl.tensor, stage: tl.tensor, sums: tl.tensor) -> tl.tensor:
    """Have the matrix unit add a stage to the sums, which must then be awaited."""
    STRIPS: tl.constexpr = left[1].shape[1]
    for index in gl.static_range(STRIPS):
        sums = warpgroup_mma(strip(left, stage, index), strip(right, stage, index).permute([1, 0]), sums, is_async=True)
    return sums


@gluon.jit
def add_blocks(left: tl.tensor, right: tl.tensor, stage: tl.tensor, sums: tl.tensor) -> tl.tensor:
    STRIPS: tl.constexpr = left[1].shape[1]
    SUMS: tl.constexpr = sums.type.layout
    pending, scales = (), ()
    for index in gl.static_range(STRIPS):
        blocks = strip(left, stage, index), strip(right, stage, index).permute([1, 0])
        started = warpgroup_mma(*blocks, gl.zeros_like(sums), use_acc=False, is_async=True)
        pending += (started,)  # type: ignore[assignment]
    for index in gl.static_range(STRIPS):
        left_scales = strip_scales(left, stage, index, gl.SliceLayout(1, SUMS))
        right_scales = strip_scales(right, stage, index, gl.SliceLayout(0, SUMS))
        scales += ((left_scales, right_scales),)  # type: ignore[assignment]
    for index in gl.static_range(STRIPS):
        sums = add_block(sums, warpgroup_mma_wait(STRIPS - 1 - index, deps=[pending[index]]), *scales[index])
    return sums
