"""Which layers share a KV page.

A page holds one block of tokens for a group of layers with the same attention window. All pages have one size, so the
groups draw on one pool.
"""

from collections import Counter
from functools import cache
from typing import NamedTuple

# The part of the pool that may go to filling up groups. Smaller groups waste less, but take more bookkeeping.
MAX_PADDING = 0.1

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

    def pages_needed(self, tokens: int, block_size: int) -> int:
        """For one sequence to reach this length, whatever it finds cached: a window of hits and one to fill."""
        blocks = -(-tokens // block_size)
        return sum(min(blocks, 2 * window_blocks(window, block_size)) if window else blocks for window in self.windows)


def window_blocks(window: int, block_size: int) -> int:
    """The most blocks that one query's keys can lie in."""
    return -(-(window - 1) // block_size) + 1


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
        group, index = divmod(windows[:layer].count(window), size)
        places.append(Place(groups.index(window) + group, index, window))
    return PageLayout(size, groups, tuple(places))
