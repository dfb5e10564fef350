"""Cuts a step's attention into pieces of work for the kernels. The cut changes its speed, never its bits."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ekiden.worker.kernels.cuda.attention import KEY_TILE, PIECE_WORDS
from ekiden.worker.kernels.ops import Batch, Ints

_ROW, _TOKENS, _POSITION, _SLOT, _FIRST_TILE, _END_TILE, _PART = range(7)
_NO_PIECES = np.zeros((0, PIECE_WORDS.value), np.int32)


class Pieces(NamedTuple):
    wide: Ints  # many tokens each, for prompts
    narrow: Ints  # a few tokens each, or one segment of them
    joins: Ints


def segment_bounds(positions: int) -> Ints:
    """Each segment's first tile, then an end past the last position. These bounds are part of what fixes the bits.

    Early segments are short, so that a short history can still occupy many processors; later ones are long, so that
    a prompt spends little time merging.
    """
    bounds = [0]
    while bounds[-1] * KEY_TILE.value < positions:
        octave = 1 << bounds[-1].bit_length()
        bounds.append(bounds[-1] + min(max(octave // 8, 2), 32))
    return np.array(bounds, np.int32)


class Cutter:
    def __init__(self, positions: int, narrow_tokens: int, wide_tokens: int, parallel: int) -> None:
        """`parallel` pieces keep the whole GPU busy."""
        self.bounds = segment_bounds(positions)
        self.narrow_tokens, self.wide_tokens, self.parallel = narrow_tokens, wide_tokens, parallel
        self.max_joins = parallel
        self.max_parts = max(16 * parallel, len(self.bounds))

    def cut(self, batch: Batch, use_wide: bool) -> Pieces:
        first_rows, counts = batch.starts[:-1], batch.starts[1:] - batch.starts[:-1]
        wide = _NO_PIECES
        if use_wide and (is_wide := counts > self.narrow_tokens).any():
            wide = _pieces(batch, first_rows[is_wide], counts[is_wide], self.wide_tokens)
            first_rows, counts = first_rows[~is_wide], counts[~is_wide]
        return Pieces(wide, *self._split_long(_pieces(batch, first_rows, counts, self.narrow_tokens)))

    def _split_long(self, pieces: Ints) -> tuple[Ints, Ints]:
        """Give each segment its own piece where a whole history would keep the other processors waiting."""
        tiles = pieces[:, _END_TILE]
        fair_share = max(int(tiles.sum()) // self.parallel, int(self.bounds[1]))
        segments = self.bounds.searchsorted(tiles[tiles > fair_share][: self.max_joins])
        ends = segments.cumsum()
        split = int(ends.searchsorted(self.max_parts, "right"))
        if not split:
            return pieces, _NO_PIECES
        segments, first_parts = segments[:split], ends[:split] - segments[:split]
        parts = pieces[:split].repeat(segments, axis=0)
        parts[:, _PART] = np.arange(len(parts))
        segment = parts[:, _PART] - first_parts.repeat(segments)
        parts[:, _FIRST_TILE] = self.bounds[segment]
        parts[:, _END_TILE] = np.minimum(parts[:, _END_TILE], self.bounds[segment + 1])
        joins = pieces[:split, :4].copy()
        joins[:, 2], joins[:, 3] = first_parts, segments
        return np.concatenate([pieces[split:], parts[::-1]]), joins


def _pieces(batch: Batch, first_rows: Ints, counts: Ints, size: int) -> Ints:
    """Runs of up to `size` tokens, longest history first, so that the GPU does not end on a long one."""
    if counts.max(initial=0) > size:
        runs = -(-counts // size)
        skipped: NDArray[np.int64] = (np.arange(runs.sum()) - (runs.cumsum() - runs).repeat(runs)) * size
        first_rows, counts = first_rows.repeat(runs) + skipped, np.minimum(counts.repeat(runs) - skipped, size)
    pieces = np.zeros((len(counts), PIECE_WORDS.value), np.int32)
    positions = batch.positions[first_rows]
    end_tiles = (positions + counts + (KEY_TILE.value - 1)) // KEY_TILE.value
    pieces[:, _ROW], pieces[:, _TOKENS], pieces[:, _POSITION] = first_rows, counts, positions
    pieces[:, _SLOT], pieces[:, _END_TILE], pieces[:, _PART] = batch.slots[first_rows], end_tiles, -1
    ordered: Ints = pieces[(-end_tiles).argsort(kind="stable")]
    return ordered
