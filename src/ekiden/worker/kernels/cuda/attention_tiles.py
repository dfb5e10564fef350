"""Which tiles attention uses. The choice changes its speed, never its bits. Fitted on an H100."""

from typing import NamedTuple

import torch

from ekiden.worker.kernels.cuda.launch import Gpu

# A line has two sums. With many lines, those of more columns would not fit in registers.
_MOST_COLUMNS = 128
# Steps up to this size seldom fill the largest tile.
_MOST_ROWS_OF_DRAFTS = 128
_MOST_UNCROWDED_ROWS = 32


class AttentionTile(NamedTuple):
    lines: int
    columns: int  # of a head's values
    warps: int
    stages: int
    side_by_side: int = 2  # programs that keep a processor busy
    registers: int | None = None
    specialized: bool = False  # Hopper's kernel, where `warps` only fetch


def narrow_tile(group: int, head_dim: int, dtype: torch.dtype, fp8_cache: bool) -> AttentionTile:
    """For decoding."""
    lines = max(16, 1 << (group - 1).bit_length())
    if dtype == torch.float32:
        return AttentionTile(lines, min(head_dim, _MOST_COLUMNS), 4, 1)
    if fp8_cache and head_dim <= 128:
        return AttentionTile(lines, head_dim, 4, 3, side_by_side=4, registers=128)
    return AttentionTile(lines, head_dim, 4, 3 if fp8_cache or head_dim <= 128 else 2)


def crowded_tile(narrow: AttentionTile, rows: int) -> AttentionTile:
    """For decoding in a step with up to so many rows. Many short histories need a third program to hide their waits."""
    if rows > _MOST_UNCROWDED_ROWS and narrow == AttentionTile(16, 128, 4, 3):
        return narrow._replace(side_by_side=3, registers=168)
    return narrow


def wide_tile(gpu: Gpu, narrow: AttentionTile, dtype: torch.dtype, fp8_cache: bool, rows: int) -> AttentionTile:
    """For the prompts, long drafts and shared prefixes of a step with up to so many rows."""
    if dtype == torch.float32:
        return narrow
    columns = min(narrow.columns, _MOST_COLUMNS)
    if rows > _MOST_ROWS_OF_DRAFTS and gpu.hopper and narrow.columns in (64, 128) and narrow.lines <= 128:
        # Fewer fetching warps would start with 256 registers, which `many_rows.REGISTERS` warns of.
        return AttentionTile(128, columns, 8, 4, side_by_side=1, registers=128, specialized=True)
    if rows > _MOST_ROWS_OF_DRAFTS and gpu.shared_bytes > (160 if columns == narrow.columns else 220) * 1024:
        return AttentionTile(max(narrow.lines, 128), columns, 8, 3, side_by_side=1)
    return AttentionTile(max(narrow.lines, 64), columns, 4, 3 if fp8_cache else 2)
