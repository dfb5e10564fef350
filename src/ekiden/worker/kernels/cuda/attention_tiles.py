"""Which tiles attention uses. The choice changes its speed, never its bits."""

from typing import NamedTuple

from ekiden.worker.kernels.cuda.launch import Gpu


class AttentionTile(NamedTuple):
    lines: int
    warps: int
    stages: int


def attention_tiles(gpu: Gpu, group: int, head_dim: int, element_bytes: int) -> tuple[AttentionTile, AttentionTile]:
    """The tiles for decoding and for prompts."""
    lines = max(16, 1 << (group - 1).bit_length())
    if element_bytes == 4 or head_dim > 128:
        return (AttentionTile(lines, 4, 1),) * 2
    narrow = AttentionTile(lines, 4, 3)
    if gpu.shared_bytes > 160 * 1024:
        return narrow, AttentionTile(max(lines, 128), 8, 3)
    return narrow, AttentionTile(max(lines, 64), 4, 2)
