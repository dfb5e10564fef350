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
    registers: int | None = None


def attention_tiles(
    gpu: Gpu, group: int, head_dim: int, dtype: torch.dtype, fp8_cache: bool
) -> tuple[AttentionTile, AttentionTile]:
    """The tiles for decoding and for prompts. Fitted on an H100."""
    lines = max(16, 1 << (group - 1).bit_length())
    # A line has two sums. With many lines, those of more columns would not fit in registers.
    columns = min(head_dim, 128)
    if dtype == torch.float32:
        return (AttentionTile(lines, columns, 4, 1, side_by_side=2),) * 2
    narrow = AttentionTile(lines, head_dim, 4, 3 if head_dim == columns or fp8_cache else 2, side_by_side=2)
    if fp8_cache and head_dim == columns:
        narrow = narrow._replace(side_by_side=4, registers=128)
    if gpu.shared_bytes > (160 if head_dim == columns else 220) * 1024:
        return narrow, AttentionTile(max(lines, 128), columns, 8, 3)
    return narrow, AttentionTile(max(lines, 64), columns, 4, 2, side_by_side=2)
