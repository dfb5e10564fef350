"""Which tiles attention uses. The choice changes its speed, never its bits."""

from typing import NamedTuple

import torch

from ekiden.worker.kernels.cuda.launch import Gpu


class AttentionTile(NamedTuple):
    lines: int
    columns: int  # of a head's values
    warps: int
    stages: int
    side_by_side: int = 1  # programs that keep a processor busy


def attention_tiles(
    gpu: Gpu, group: int, head_dim: int, dtype: torch.dtype, fp8_cache: bool
) -> tuple[AttentionTile, AttentionTile]:
    """The tiles for decoding and for prompts."""
    lines, roomy = max(16, 1 << (group - 1).bit_length()), gpu.shared_bytes > 160 * 1024
    # Two sums of more columns would not fit in registers beside many lines.
    columns = min(head_dim, 128)
    if dtype == torch.float32:
        return (AttentionTile(lines, columns, 4, 1),) * 2
    if head_dim > 128:
        narrow = AttentionTile(lines, head_dim, 4, 3 if roomy else 2, side_by_side=2)
        return narrow, AttentionTile(max(lines, 128), columns, 8, 3) if gpu.hopper else AttentionTile(
            max(lines, 64), columns, 4, 2
        )
    narrow = AttentionTile(lines, columns, 4, 3, side_by_side=2)
    return narrow, AttentionTile(max(lines, 128), columns, 8, 3) if roomy else AttentionTile(
        max(lines, 64), columns, 4, 2
    )
