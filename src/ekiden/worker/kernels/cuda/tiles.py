"""Which tile a matrix product uses. The choice changes its speed, never its bits."""

from typing import NamedTuple

from ekiden.worker.kernels.cuda.launch import Gpu


class Tile(NamedTuple):
    rows: int
    outputs: int
    inputs: int
    stages: int
    warps: int = 4
    persistent: bool = False
    ahead: int = 512


_WIDE_TILES = [
    Tile(128, 256, 64, 4, 8, True),
    Tile(128, 128, 64, 5, 8, True),
    Tile(64, 128, 64, 6, 4, True),
    Tile(64, 64, 64, 8, 4, True),
]


def fit(gpu: Gpu, tile: Tile, input_bytes: int, output_bytes: float) -> Tile:
    """The tile with no more stages than fit in shared memory beside its result."""
    room = gpu.shared_bytes - 1024 - int(tile.rows * tile.outputs * output_bytes) * tile.persistent
    return tile._replace(stages=min(tile.stages, room // ((tile.rows + tile.outputs) * tile.inputs * input_bytes)))


def choose_tile(gpu: Gpu, rows: int, outputs: int, inputs: int, input_bytes: int, output_bytes: float) -> Tile:
    if input_bytes == 4:
        return Tile(16, 64, 32, 3)
    if rows <= 32:
        tile = Tile(rows, 32, 256, 5) if outputs < 64 * gpu.processors else Tile(rows, 64, 128, 5)
        return fit(gpu, tile, input_bytes, output_bytes)

    def cost(tile: Tile) -> float:
        waves = -(-(-(-rows // tile.rows) * -(-outputs // tile.outputs)) // gpu.processors)
        return waves * max(tile.rows * tile.outputs, 80 * (tile.rows + tile.outputs))

    fitted = [fit(gpu, tile, input_bytes, output_bytes) for tile in _WIDE_TILES]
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
    return AttentionTile(lines, 4, 5), AttentionTile(max(lines, 128), 8, 5)
