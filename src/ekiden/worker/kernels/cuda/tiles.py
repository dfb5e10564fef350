"""Which tile a matrix product uses. The choice changes its speed, never its bits."""

from typing import Literal, NamedTuple

from torch import Tensor
from triton import cdiv

from ekiden.worker.kernels.cuda.fp8 import BLOCK, WeightScales
from ekiden.worker.kernels.cuda.hopper.operands import STRIP_BYTES
from ekiden.worker.kernels.cuda.launch import Gpu


class Tile(NamedTuple):
    kernel: Literal["streaming", "preloading", "persistent", "many_rows"]
    rows: int
    outputs: int
    inputs: int
    stages: int
    warps: int = 4


_FEW_ROWS = Tile("streaming", 16, 32, 256, 4)
_MOST_PRELOADING_ROWS = 32
_STAGE_WEIGHTS = 8192
_LEAST_STAGES = 4
_MANY_ROWS = [
    Tile("persistent", 128, 256, 64, 4, 8),
    Tile("persistent", 128, 128, 64, 6, 8),
    Tile("persistent", 64, 128, 128, 4),
    Tile("persistent", 64, 64, 128, 6),
    Tile("persistent", 64, 32, 128, 8),
]
_HOPPER_ROWS = [
    Tile("many_rows", 128, 256, 64, 4, 8),
    Tile("many_rows", 128, 128, 64, 6, 8),
    Tile("many_rows", 128, 64, 64, 8, 8),
    Tile("many_rows", 64, 128, 128, 4),
    Tile("many_rows", 64, 64, 128, 6),
    Tile("many_rows", 64, 32, 128, 9),
]
# In FP8 a tile is whole blocks deep, and just one in the portable kernels.
_FEW_FP8_ROWS = Tile("streaming", 16, 64, BLOCK.value, 6)
_MANY_FP8_ROWS = [Tile("persistent", 128, 128, BLOCK.value, 3, 8), Tile("persistent", 64, 64, BLOCK.value, 4)]
_HOPPER_FP8_ROWS = [
    Tile("many_rows", 128, 256, BLOCK.value, 4, 8),
    Tile("many_rows", 128, 128, BLOCK.value, 6, 8),
    Tile("many_rows", 128, 64, 2 * BLOCK.value, 4, 8),
    Tile("many_rows", 64, 64, 2 * BLOCK.value, 6),
]
# What loading a row of a tile's operand costs, counted in outputs computed, if nothing hides it and if all does.
# Fitted on an H100.
_BARE_LOAD_COST, _HIDDEN_LOAD_COST, _HIDDEN_FP8_LOAD_COST = 64, 8, 32


def _stage_bytes(rows: int, outputs: int, inputs: int, input_bytes: int) -> int:
    """In FP8 that includes a scale for each block."""
    return (rows + outputs) * inputs * input_bytes * (66 if input_bytes == 1 else 64) // 64


def fit(gpu: Gpu, tile: Tile, input_bytes: int, output_bytes: float) -> Tile:
    """The tile with no more stages than fit in shared memory beside its result."""
    result_bytes = {
        "streaming": 0,
        "preloading": tile.outputs * 4,
        "persistent": tile.outputs * output_bytes,
        "many_rows": 128,  # it lays them out a piece at a time
    }[tile.kernel]
    room = gpu.shared_bytes - 1024 - int(tile.rows * result_bytes)
    most = room // _stage_bytes(tile.rows, tile.outputs, tile.inputs, input_bytes)
    return tile._replace(stages=min(tile.stages, most))


def _preloading_tile(gpu: Gpu, rows: int, outputs: int, inputs: int) -> Tile:
    """What a product leaves free, of processors and of their shared memory, lets the next kernels start loading."""

    def waves(width: int) -> int:
        return int(cdiv(outputs, width * gpu.processors))

    if waves(64) > 1:
        # Two programs to a processor, so that one loads while the other starts or ends.
        width, share = min((64, 32), key=lambda width: (rows + width) * waves(width)), 0.48
    elif inputs > outputs:
        # A long sum is slow to add in order: one program on every processor, too large for a second to crowd it.
        width, share = next(width for width in (16, 32, 64) if waves(width) == 1), 0.64
    else:
        # A short one needs only a third of the processors.
        width = next((width for width in (64, 32) if 3 * cdiv(outputs, width) >= gpu.processors), 16)
        share = 1.0 if width == 64 else 0.64
    depth = _STAGE_WEIGHTS // width
    stages = max(int(share * gpu.shared_bytes) // (2 * (rows + width) * depth), _LEAST_STAGES)
    return Tile("preloading", rows, width, depth, min(stages, cdiv(inputs, depth)))


def _preloading_fp8_tile(gpu: Gpu, rows: int, outputs: int, inputs: int) -> Tile:
    """The matrix unit takes 64 outputs at least, but adds fast enough for half of the processors to fill the bus."""
    width, depth = 64, (4 if rows == 8 else 2) * BLOCK.value  # as many blocks at once as registers allow
    # A long sum leaves room beside it, or it could not start until the product before had left its processor.
    share = 0.48 if cdiv(outputs, width) > gpu.processors else 0.66 if inputs > outputs else 1.0
    stages = int(share * gpu.shared_bytes) // _stage_bytes(rows, width, depth, 1)
    return Tile("preloading", rows, width, depth, min(stages, cdiv(inputs, depth)))


def choose_tile(gpu: Gpu, rows: int, weight: Tensor, scales: WeightScales | None, output_bytes: float) -> Tile:
    (outputs, inputs), input_bytes = weight.shape, weight.element_size()
    if input_bytes == 4:
        return Tile("streaming", 16, 64, 32, 3)
    in_strips = gpu.hopper and inputs * input_bytes % STRIP_BYTES == 0
    if in_strips and rows <= _MOST_PRELOADING_ROWS:
        choose = _preloading_fp8_tile if scales else _preloading_tile
        return fit(gpu, choose(gpu, max(rows, 8), outputs, inputs), input_bytes, output_bytes)
    if rows <= _FEW_ROWS.rows:
        return fit(gpu, _FEW_FP8_ROWS if scales else _FEW_ROWS, input_bytes, output_bytes)
    tiles = (_HOPPER_FP8_ROWS if in_strips else _MANY_FP8_ROWS) if scales else _HOPPER_ROWS if in_strips else _MANY_ROWS
    if scales and scales.scaling == "blocks" and not scales.uniform:
        tiles = [tile for tile in tiles if tile.outputs <= BLOCK.value]

    def cost(tile: Tile) -> int:
        waves = cdiv(cdiv(rows, tile.rows) * cdiv(outputs, tile.outputs), gpu.processors)
        loads, hidden_cost = tile.rows + tile.outputs, _HIDDEN_FP8_LOAD_COST if scales else _HIDDEN_LOAD_COST
        return int(waves * (max(tile.rows * tile.outputs, _BARE_LOAD_COST * loads) + hidden_cost * loads))

    fitted = [fit(gpu, tile, input_bytes, output_bytes) for tile in tiles]
    return min((tile for tile in fitted if tile.stages >= 3), key=cost)
