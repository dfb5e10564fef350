"""Which tile a matrix product uses. The choice changes its speed, never its bits."""

from typing import NamedTuple

from triton import cdiv

from ekiden.worker.kernels.cuda.launch import Gpu


class Tile(NamedTuple):
    rows: int
    outputs: int
    inputs: int
    stages: int
    warps: int = 4
    persistent: bool = False
    ahead: int = 512


# Deep enough to fill a processor's shared memory. With dependent launch, programs that could share a processor
# crowd onto those that the kernel before left first.
_FEW_ROWS = Tile(16, 32, 256, 8)
_MANY_ROWS = [
    Tile(128, 256, 64, 4, 8, True),
    Tile(128, 128, 64, 6, 8, True),
    Tile(64, 128, 128, 4, 4, True),
    Tile(64, 64, 128, 6, 4, True),
    Tile(64, 32, 128, 8, 4, True),
]
# What loading a row of a tile's operand costs, counted in outputs computed, if nothing hides it and if all does.
# Fitted on an H100.
_BARE_LOAD_COST, _HIDDEN_LOAD_COST = 64, 8


def fit(gpu: Gpu, tile: Tile, input_bytes: int, output_bytes: float) -> Tile:
    """The tile with no more stages than fit in shared memory beside its result."""
    room = gpu.shared_bytes - 1024 - int(tile.rows * tile.outputs * output_bytes) * tile.persistent
    return tile._replace(stages=min(tile.stages, room // ((tile.rows + tile.outputs) * tile.inputs * input_bytes)))


def choose_tile(gpu: Gpu, rows: int, outputs: int, input_bytes: int, output_bytes: float) -> Tile:
    if input_bytes == 4:
        return Tile(16, 64, 32, 3)
    if rows <= _FEW_ROWS.rows:
        return fit(gpu, _FEW_ROWS, input_bytes, output_bytes)

    def cost(tile: Tile) -> int:
        waves = cdiv(cdiv(rows, tile.rows) * cdiv(outputs, tile.outputs), gpu.processors)
        loads = tile.rows + tile.outputs
        return int(waves * (max(tile.rows * tile.outputs, _BARE_LOAD_COST * loads) + _HIDDEN_LOAD_COST * loads))

    fitted = [fit(gpu, tile, input_bytes, output_bytes) for tile in _MANY_ROWS]
    return min((tile for tile in fitted if tile.stages >= 3), key=cost)


class AttentionTile(NamedTuple):
    lines: int
    warps: int
    stages: int

    @property
    def options(self) -> dict[str, int]:
        return {"LINES": self.lines, "num_warps": self.warps, "num_stages": self.stages}


def attention_tiles(gpu: Gpu, group: int, head_dim: int, element_bytes: int) -> tuple[AttentionTile, AttentionTile]:
    """The tiles for decoding and for prompts."""
    lines = max(16, 1 << (group - 1).bit_length())
    if element_bytes == 4 or head_dim > 128:
        return (AttentionTile(lines, 4, 1),) * 2
    roomy = gpu.shared_bytes > 160 * 1024
    return AttentionTile(lines, 4, 5), AttentionTile(max(lines, 128), 8, 5) if roomy else AttentionTile(
        max(lines, 64), 4, 3
    )
