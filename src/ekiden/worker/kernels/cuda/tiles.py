"""Which tile a matrix product uses. The choice changes its speed, never its bits."""

from typing import Literal, NamedTuple

from torch import Tensor
from triton import cdiv

from ekiden.worker.kernels.cuda.fp8 import BLOCK, WeightScales
from ekiden.worker.kernels.cuda.hopper.matmul import STRIP
from ekiden.worker.kernels.cuda.launch import Gpu


class Tile(NamedTuple):
    kernel: Literal["streaming", "preloading", "persistent"]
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
# What loading a row of a tile's operand costs, counted in outputs computed, if nothing hides it and if all does.
# Fitted on an H100.
_BARE_LOAD_COST, _HIDDEN_LOAD_COST = 64, 8


def fit(gpu: Gpu, tile: Tile, input_bytes: int, output_bytes: float) -> Tile:
    """The tile with no more stages than fit in shared memory beside its result."""
    result_bytes = {"streaming": 0, "preloading": 4, "persistent": output_bytes}[tile.kernel]
    room = gpu.shared_bytes - 1024 - int(tile.rows * tile.outputs * result_bytes)
    return tile._replace(stages=min(tile.stages, room // ((tile.rows + tile.outputs) * tile.inputs * input_bytes)))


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


def choose_tile(gpu: Gpu, rows: int, weight: Tensor, scales: WeightScales | None, output_bytes: float) -> Tile:
    (outputs, inputs), input_bytes = weight.shape, weight.element_size()
    if scales:
        return Tile("streaming", 16, 64, BLOCK.value, 4) if rows <= 16 else Tile("persistent", 64, 128, BLOCK.value, 3)
    if input_bytes == 4:
        return Tile("streaming", 16, 64, 32, 3)
    if gpu.hopper and rows <= _MOST_PRELOADING_ROWS and inputs % STRIP.value == 0:
        return fit(gpu, _preloading_tile(gpu, max(rows, 8), outputs, inputs), input_bytes, output_bytes)
    if rows <= _FEW_ROWS.rows:
        return fit(gpu, _FEW_ROWS, input_bytes, output_bytes)

    def cost(tile: Tile) -> int:
        waves = cdiv(cdiv(rows, tile.rows) * cdiv(outputs, tile.outputs), gpu.processors)
        loads = tile.rows + tile.outputs
        return int(waves * (max(tile.rows * tile.outputs, _BARE_LOAD_COST * loads) + _HIDDEN_LOAD_COST * loads))

    fitted = [fit(gpu, tile, input_bytes, output_bytes) for tile in _MANY_ROWS]
    return min((tile for tile in fitted if tile.stages >= 3), key=cost)
