"""Cuts a step's attention into pieces of work for the kernels. The cut changes its speed, never its bits."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ekiden.core.layout import Window
from ekiden.worker.kernels.cuda.attention_steps import JOIN_WORDS, KEY_TILE, MEMBER_WORDS, PIECE_WORDS
from ekiden.worker.kernels.cuda.seating import Seating, seat
from ekiden.worker.kernels.ops import Batch, Ints, Setup

Array = NDArray[Any]

_ROW, _TOKENS, _POSITION, _SLOT, _FIRST_TILE, _END_TILE, _MEMBERS, _OLDEST = range(8)
_NOTHING = np.zeros((0, 1), np.int32)
# Bounds the memory for parts. Rows that would need more are left whole.
_MAX_PARTS, _PARTS_PER_SEQUENCE = 16384, 64
# A history is split only for a share of this many tiles, since every part is written and read again.
_LEAST_SHARED_TILES = 4
# What opening and closing a piece costs, in tiles.
_PIECE_COST = 2
# A draft is quicker in narrow pieces, which each read the history, if they are two or if that reads few keys again.
_MOST_KEYS_READ_AGAIN = 4096
# The least lengths of a first part. Each is a segment bound, and they are few, so that sequences agree on one to share.
_LEAD_TILES = np.array([2, 4, 8, 16, 32])
# A few sequences keep their cut until one enters a new tile. With drafts, they take turns at several.
_MOST_REMEMBERED_ROWS, _MOST_REMEMBERED_CUTS = 32, 64


class Width(NamedTuple):
    """One of the two attention kernels."""

    tokens: int  # in a piece
    parallel: int  # pieces that keep the whole GPU busy
    short: int  # tiles of a history that is never worth splitting
    beside: float = 0  # if the narrow kernel can run beside this one: what a tile of that costs, in tiles of this


class Work(NamedTuple):
    members: Ints
    wide: Ints  # many tokens each: of a prompt, or of sequences that share their keys
    narrow: Ints  # a few tokens each
    joins: Ints
    seating: Seating  # of the wide pieces


def segment_bounds(positions: int, window: Window) -> Ints:
    """Each segment's first tile, then an end past the last position. These bounds are part of what fixes the bits.

    Early segments are short, so that a short history can still occupy many processors; later ones are long, so that
    a prompt spends little time merging. They stop growing where a window is full.
    """
    bounds, last_growing = [0], ((window or positions) - 1) // KEY_TILE.value
    while bounds[-1] * KEY_TILE.value < positions:
        octave = 1 << min(bounds[-1], last_growing).bit_length()
        bounds.append(bounds[-1] + min(max(octave // 8, 2), 32))
    return np.array(bounds, np.int32)


class Cutter:
    """For all the layers that have one window."""

    def __init__(self, setup: Setup, window: Window, narrow: Width) -> None:
        self.bounds = segment_bounds(setup.max_positions, window)
        self.window, self.narrow = window, narrow
        self.max_parts = min(_MAX_PARTS, _PARTS_PER_SEQUENCE * setup.max_sequences)
        self.shared_parts = 0  # that were read together with another sequence's, and so cost no read
        # A page stands for all the tokens up to its end, so sequences share a segment if they share its last page.
        self._last_blocks = (self.bounds[1:] * KEY_TILE.value - 1) // setup.tokens_per_block
        self._last_pages = np.full((setup.max_sequences, len(self._last_blocks)), -1, np.int32)
        self._remembered: dict[tuple[object, ...], Work] = {}

    def note_pages(self, slots: Ints, blocks: Ints, pages: Ints) -> None:
        """Those of any one group will do: sequences that share its page have equal keys and values in the others."""
        self._remembered.clear()
        segments = self._last_blocks.searchsorted(blocks)
        last = self._last_blocks[segments] == blocks
        self._last_pages[slots[last], segments[last]] = pages[last]

    def most_words(self, rows: int) -> int:
        return int(rows * (PIECE_WORDS + JOIN_WORDS).value + self.max_parts * (PIECE_WORDS + MEMBER_WORDS).value)

    def cut(self, batch: Batch, wide: Width) -> Work:
        """The result is good until the next call."""
        if self.window or len(batch.slots) > _MOST_REMEMBERED_ROWS:
            return self._cut(batch, wide)
        key = wide, batch.slots.tobytes(), (batch.positions // KEY_TILE.value).tobytes()
        if (work := self._remembered.get(key)) is None:
            if len(self._remembered) == _MOST_REMEMBERED_CUTS:
                self._remembered.clear()
            work = self._remembered[key] = self._cut(batch, wide)
        for pieces in filter(len, (work.wide, work.narrow)):
            pieces[:, _POSITION] = batch.positions[pieces[:, _ROW]]
        return work

    def _cut(self, batch: Batch, wide: Width) -> Work:
        pieces = _whole_histories(batch, self.narrow.tokens, wide.tokens, self.window)
        members = joins = _NOTHING
        tiles = pieces[:, _END_TILE] - pieces[:, _FIRST_TILE]
        groups = self._groups(pieces, tiles // 4)
        sharers = np.bincount(groups)[groups]
        split = self._too_long(pieces, tiles, wide) | (sharers > 1)
        if split.any():
            first_segments, counts = self._parts_of(pieces, self._leads(pieces, tiles, groups, sharers, wide))
            split &= (counts * pieces[:, _TOKENS] * split).cumsum() <= self.max_parts
            parts, members, joins = self._split(pieces[split], first_segments[split], counts[split], wide)
            pieces = np.concatenate([pieces[~split], parts])
        # Longest first, so that the GPU does not end on a long one.
        pieces = pieces[(pieces[:, _FIRST_TILE] - pieces[:, _END_TILE]).argsort(kind="stable")]
        is_wide = pieces[:, _TOKENS] > self.narrow.tokens
        costs = pieces[:, _END_TILE] - pieces[:, _FIRST_TILE] + _PIECE_COST
        seating = seat(costs[is_wide], wide.parallel, wide.beside * int(costs @ ~is_wide))
        return Work(members, pieces[is_wide], pieces[~is_wide], joins, seating)

    def _too_long(self, pieces: Ints, tiles: Array, wide: Width) -> Array:
        """The histories that would keep the other processors waiting."""
        is_wide = pieces[:, _TOKENS] > self.narrow.tokens
        wide_tiles = int(tiles @ is_wide)
        wide_limit = max(3 * wide_tiles // (2 * wide.parallel), wide.short)
        narrow_limit = max(2 * (int(tiles.sum()) - wide_tiles) // self.narrow.parallel, self.narrow.short)
        return tiles > np.where(is_wide, wide_limit, narrow_limit)

    def _groups(self, pieces: Ints, tiles: Array) -> Array:
        """For each single token, the first that has the same first so many tiles of history. Others name themselves."""
        firsts = np.arange(len(pieces))
        if len(pieces) > 1:
            segments = self.bounds.searchsorted(pieces[:, _FIRST_TILE] + np.maximum(tiles, _LEAST_SHARED_TILES)) - 1
            pages = self._shareable_pages(pieces, np.minimum(segments, len(self.bounds) - 2))
            known = np.flatnonzero(pages >= 0)
            _, first, group = np.unique(pages[known], return_index=True, return_inverse=True)
            firsts[known] = known[first][group]
        return firsts

    def _common_tiles(self, pieces: Ints, groups: Array, shared: Array) -> Array:
        """For the pieces that are `shared`: the tiles in the segments that their whole group has in common."""
        own, firsts = pieces[shared], groups[shared]
        segments = self.bounds.searchsorted(own[:, _POSITION] // KEY_TILE.value, "right") - 1
        pages = self._last_pages[:, : segments.max()]
        equal = (pages[own[:, _SLOT]] == pages[pieces[firsts, _SLOT]]).cumprod(1).sum(1)
        common = np.full(len(pieces), len(self.bounds))
        np.minimum.at(common, firsts, np.minimum(equal, segments))
        tiles: Array = self.bounds[common[firsts]]
        return tiles

    def _shareable_pages(self, pieces: Ints, segments: Array) -> Array:
        """The last page of a segment of each piece, or -1 unless that lies wholly before the piece's one token."""
        before = self.bounds[segments + 1] * KEY_TILE.value <= pieces[:, _POSITION]
        return np.where(before & (pieces[:, _TOKENS] == 1), self._last_pages[pieces[:, _SLOT], segments], -1)

    def _leads(self, pieces: Ints, tiles: Array, groups: Array, sharers: Array, wide: Width) -> Array:
        """The tiles in each history's first part. Merging starts from nothing, so that alone may hold several segments.

        It takes up to an eighth of the history; of one that is shared, as much as all its sharers have in common, up to
        a program's fair load.
        """
        leads: Array = _LEAD_TILES[_LEAD_TILES[1:].searchsorted(tiles // 8, "right")]
        if not self.window and (shared := sharers > self.narrow.tokens).any():
            common = self._common_tiles(pieces, groups, shared)
            others = (tiles + _PIECE_COST) @ np.where(pieces[:, _TOKENS] > self.narrow.tokens, 1, wide.beside)
            load = (others + common @ (1 / np.minimum(sharers[shared], wide.tokens) - wide.beside)) / wide.parallel
            fair = self.bounds[self.bounds.searchsorted(round(load), "right") - 1]
            leads[shared] = np.maximum(np.minimum(common, fair), leads[shared])
        return leads

    def _parts_of(self, pieces: Ints, leads: Array) -> tuple[Array, Array]:
        """The segment that ends the first part of each history, and its number of parts."""
        first_segments = self.bounds.searchsorted(pieces[:, _FIRST_TILE] + leads - 1) - 1
        return first_segments, self.bounds.searchsorted(pieces[:, _END_TILE]) - first_segments

    def _split(self, whole: Ints, first_segments: Array, counts: Array, wide: Width) -> tuple[Ints, Ints, Ints]:
        """A piece for each part of these histories, with the members and the joins."""
        tokens = whole[:, _TOKENS]
        part_counts = counts.repeat(tokens)
        end_parts = part_counts.cumsum()
        rows = whole[:, _ROW].repeat(tokens) + _ranges(tokens)
        joins = np.column_stack([rows, end_parts - part_counts, end_parts]).astype(np.int32)

        owners, places = np.arange(len(whole)).repeat(counts), _ranges(counts)
        pieces, segments = whole[owners], first_segments[owners] + places
        pieces[:, _FIRST_TILE] = np.where(places > 0, self.bounds[segments], pieces[:, _FIRST_TILE])
        pieces[:, _END_TILE] = np.minimum(pieces[:, _END_TILE], self.bounds[segments + 1])
        # Parts with equal labels read the same keys, unless the label is negative.
        labels = 2 * self._shareable_pages(pieces, segments) + (places > 0)
        if self.window:
            # A part in which a window starts is its token's alone. The rest need no mask, whoever joins them.
            labels[pieces[:, _OLDEST] >= np.maximum(pieces[:, _FIRST_TILE] * KEY_TILE.value, 1)] = -1
            pieces[labels >= 0, _OLDEST] = -wide.tokens
        order = labels.argsort(kind="stable")
        owners, places, labels, pieces = owners[order], places[order], labels[order], pieces[order]
        sizes = pieces[:, _TOKENS]
        members = joins[(tokens.cumsum() - tokens)[owners].repeat(sizes) + _ranges(sizes), :2]
        members[:, 1] += places.repeat(sizes)

        # Neighbours with equal labels become one piece. Its first member's position lies past all of its keys.
        run_starts = np.flatnonzero((labels < 0) | (np.diff(labels, prepend=-1) != 0))
        leaders = np.flatnonzero(_ranges(np.diff(run_starts, append=len(labels))) % wide.tokens == 0)
        first_members = (sizes.cumsum() - sizes)[leaders]
        self.shared_parts += len(pieces) - len(leaders)
        pieces = pieces[leaders]
        pieces[:, _TOKENS] = np.diff(first_members, append=len(members))
        pieces[:, _MEMBERS] = first_members * MEMBER_WORDS.value
        return pieces, members, joins


def needed_for(rows: Ints, pieces: Ints) -> Ints:
    """The pieces that hold one of these sorted rows, and all that have members, since those may be any rows."""
    holds = rows.searchsorted(pieces[:, _ROW]) < rows.searchsorted(pieces[:, _ROW] + pieces[:, _TOKENS])
    needed: Ints = pieces[holds | (pieces[:, _MEMBERS] >= 0)]
    return needed


def _ranges(counts: Array) -> Array:
    """`range(count)` for each count, joined."""
    joined: Array = np.arange(counts.sum()) - (counts.cumsum() - counts).repeat(counts)
    return joined


def _whole_histories(batch: Batch, narrow: int, wide: int, window: Window) -> Ints:
    """A piece for each run of a sequence's tokens, of up to `narrow` or up to `wide`."""
    first_rows, counts = batch.starts[:-1], batch.starts[1:] - batch.starts[:-1]
    if counts.max(initial=0) > narrow:
        keys = np.minimum(batch.positions[first_rows], window) if window else batch.positions[first_rows]
        repeats = (counts - 1) // narrow
        cheap = (counts <= wide) & ((repeats <= 1) | (repeats * keys <= _MOST_KEYS_READ_AGAIN))
        sizes = np.where(cheap, narrow, wide)
        runs = -(-counts // sizes)
        sizes = sizes.repeat(runs)
        skipped = _ranges(runs) * sizes
        first_rows, counts = first_rows.repeat(runs) + skipped, np.minimum(counts.repeat(runs) - skipped, sizes)
    pieces = np.zeros((len(counts), PIECE_WORDS.value), np.int32)
    positions = batch.positions[first_rows]
    pieces[:, _ROW], pieces[:, _TOKENS], pieces[:, _POSITION] = first_rows, counts, positions
    pieces[:, _SLOT], pieces[:, _MEMBERS] = batch.slots[first_rows], -1
    pieces[:, _END_TILE] = (positions + counts + (KEY_TILE.value - 1)) // KEY_TILE.value
    if window:
        pieces[:, _OLDEST] = positions + 1 - window
        pieces[:, _FIRST_TILE] = np.maximum(pieces[:, _OLDEST], 0) // KEY_TILE.value
    return pieces
