"""Where a rank finds its part of a page among the ranks of a worker that is split another way."""

from itertools import product
from typing import NamedTuple

from ekiden.core.ranks.split import Shard
from ekiden.core.spec import ModelSpec


class Range(NamedTuple):
    """Bytes within a page."""

    theirs: int
    ours: int
    size: int


def page_ranges(spec: ModelSpec, owners: list[Shard], reader: Shard, group: int, slab: int) -> dict[int, list[Range]]:
    """By index into `owners`. A slab is the bytes of one head's keys, or values, in one layer."""
    found: dict[int, list[Range]] = {}
    layouts = [owner.layout(spec) for owner in owners]
    for layer, place in zip(reader.layers, reader.layout(spec).places, strict=True):
        for half, head in product(range(2), reader.kv_heads) if place.group == group else ():
            index = next(at for at, owner in enumerate(owners) if layer in owner.layers and head in owner.kv_heads)
            their_place = layouts[index].places[layer - owners[index].layers.start]
            theirs = _offset(owners[index], their_place.in_page, half, head) * slab
            _extend(found.setdefault(index, []), Range(theirs, _offset(reader, place.in_page, half, head) * slab, slab))
    return found


def _offset(shard: Shard, in_page: int, half: int, head: int) -> int:
    return (2 * in_page + half) * len(shard.kv_heads) + head - shard.kv_heads.start


def _extend(ranges: list[Range], new: Range) -> None:
    if ranges and new.theirs - ranges[-1].theirs == new.ours - ranges[-1].ours == ranges[-1].size:
        ranges[-1] = ranges[-1]._replace(size=ranges[-1].size + new.size)
    else:
        ranges.append(new)
