"""Which layers share a KV page.

A page holds one block of tokens for a group of layers with the same attention window. All pages have one size, so the
groups draw on one pool.
"""

import sys
from bisect import bisect_right
from collections import Counter
from functools import cache
from typing import NamedTuple

# The part of the pool that may go to filling up groups. Smaller groups waste less, but take more bookkeeping.
MAX_PADDING = 0.1
# Bounds the bookkeeping for a tiny model on a large device.
MAX_PAGES = 2**20

# How many keys a query sees, its own included. None is all of them.
Window = int | None


class Place(NamedTuple):
    """Where a layer's keys and values are."""

    group: int
    in_page: int  # its number among the layers of a page
    window: Window


class PageLayout(NamedTuple):
    layers_per_page: int
    windows: tuple[Window, ...]  # by group, the widest first
    places: tuple[Place, ...]  # by layer

    def on_one_page(self) -> "PageLayout":
        """For groups that are all given the same pages."""
        places = tuple(place._replace(in_page=layer) for layer, place in enumerate(self.places))
        return PageLayout(len(places), self.windows, places)

    def of_layers(self, layers: range) -> "PageLayout":
        """For a pipeline stage. The groups stay, so that a page means the same blocks on every stage."""
        filled, places = Counter[int](), []
        for place in self.places[layers.start : layers.stop]:
            places.append(place._replace(in_page=filled[place.group]))
            filled[place.group] += 1
        return PageLayout(max(filled.values()), self.windows, tuple(places))

    def most_pages(self, max_tokens: int | None, block_size: int) -> int:
        """Of a pool, however much memory there is."""
        return max_tokens // block_size * len(self.windows) if max_tokens else MAX_PAGES

    def pages_needed(self, tokens: int, block_size: int) -> int:
        """For one sequence to reach this length, whatever it finds cached: a window of hits and one to fill."""
        blocks = -(-tokens // block_size)
        return sum(min(blocks, 2 * blocks_behind(window, block_size) + 2) for window in self.windows)

    def longest_sequence(self, pages: int, block_size: int, context: int) -> int:
        return bisect_right(range(1, context + 1), pages, key=lambda tokens: self.pages_needed(tokens, block_size))


def blocks_behind(window: Window, block_size: int) -> int:
    """How many earlier blocks a block's first token sees. At least one, so that a prefix always has a page."""
    return max(-(-(window - 1) // block_size), 1) if window else sys.maxsize


@cache
def arrange_pages(windows: tuple[Window, ...]) -> PageLayout:
    """From the window of each layer."""
    counts = Counter(windows)

    def padding(size: int) -> int:
        return sum(-count % size for count in counts.values())

    size = max(size for size in range(1, max(counts.values()) + 1) if padding(size) <= MAX_PADDING * len(windows))
    widest_first = sorted(counts, key=lambda window: -(window or float("inf")))
    groups = tuple(window for window in widest_first for _ in range(0, counts[window], size))
    places = []
    for layer, window in enumerate(windows):
        # Dealt out in turn, so that any run of layers fills the groups evenly.
        index, group = divmod(windows[:layer].count(window), groups.count(window))
        places.append(Place(groups.index(window) + group, index, window))
    return PageLayout(size, groups, tuple(places))
