"""Reads of parts of pages, as between workers that are split differently."""

import random

import numpy as np
import pytest
import torch

from ekiden.worker.memory import spans
from ekiden.worker.memory.exporter import Exporter
from tests.memory.peers import HOST, PAGES, Reader, make_arena, words
from tests.support.backends import needs_gpu

LAYER_BYTES = 12 * 1024


def random_ranges(rng, their_bytes, start, stop, most_bytes):
    """They lie between `start` and `stop` in our page, and leave gaps."""
    ranges = []
    while start + (size := 256 * rng.randint(1, most_bytes // 256)) <= stop:
        ranges.append((256 * rng.randint(0, (their_bytes - size) // 256), start, size))
        start += size + rng.choice([0, 256])
    rng.shuffle(ranges)
    return ranges


def apply(expected, arena, pairs, ranges):
    theirs, (sources, targets) = words(arena), map(list, zip(*pairs, strict=True))
    for source, target, size in np.array(ranges) // 8:
        expected[targets, target : target + size] = theirs[sources, source : source + size]


@pytest.mark.parametrize(("count", "most_bytes"), [(1, 32768), (PAGES - 2, 32768), (PAGES - 2, 512)])
@pytest.mark.parametrize(("tcp_only", "guarded"), [(False, False), (True, False), (True, True)])
@pytest.mark.parametrize(
    ("theirs", "ours"),
    [("cpu", "cpu")]
    + [pytest.param(*pair, marks=needs_gpu) for pair in [("cuda", "cuda"), ("cuda", "cpu"), ("cpu", "cuda")]],
)
def test_two_ranks_fill_their_parts_of_the_same_pages(
    keep, new_folder, theirs, ours, tcp_only, guarded, count, most_bytes
):
    """The last case takes more than one batch of spans."""
    rng, folder, reader = random.Random(0), new_folder(), keep(Reader(tcp_only, device=ours, layers=32))
    expected, targets, half, size = words(reader.arena), rng.sample(range(PAGES), count), 16 * LAYER_BYTES, 0
    for rank, layers in enumerate([3, 33]):
        arena, pairs = make_arena(rank, theirs, layers=layers), [(rng.randrange(PAGES), page) for page in targets]
        ranges = random_ranges(rng, arena.page_bytes, rank * half, (rank + 1) * half, most_bytes)
        source = keep(Exporter(arena, folder, None, guarded, name=f"rank-{rank}")).source
        reader.copier.read("ticket", "owner", HOST, source, pairs, ranges)
        apply(expected, arena, pairs, ranges)
        size += count * sum(size for *_, size in ranges)
    assert reader.collect(2) == [("ticket", True)] * 2
    assert torch.equal(words(reader.arena), expected)
    assert reader.copier.bytes_by_transport == {"shared" if theirs == ours and not tcp_only else "tcp": size}


@pytest.mark.parametrize("tcp_only", [False, True], ids=["shared", "tcp"])
def test_a_bad_range_fails_the_read_and_nothing_is_written(export, keep, tcp_only):
    reader, small, large = keep(Reader(tcp_only, layers=2)), export(1, layers=1).source, export(2, layers=3).source
    assert not reader.read(small, [(1, 1)], ranges=[(LAYER_BYTES - 256, 0, 512)])
    assert not reader.read(large, [(1, 1)], ranges=[(0, 2 * LAYER_BYTES - 256, 512)])
    for bad in [(-256, 0, 256), (0, -256, 256), (256, 256, -256), (0, 0, 0), (8, 0, 256), (0, 8, 256), (0, 0, 1 << 70)]:
        assert not reader.read(small, [(1, 1)], ranges=[(0, 0, 256), bad])
    assert reader.read(small, [(1, 1)], ranges=[])
    assert reader.holds(1, [])


def test_batches_are_as_large_as_both_limits_allow(monkeypatch):
    monkeypatch.setattr(spans, "MAX_SPANS", 3)
    table = np.array([(0, 0, size) for size in (4, 6, 11, 1, 1, 1, 1, 9, 1)])
    assert [batch[:, spans.SIZE].tolist() for batch in spans.batches(table, 10)] == [
        [4, 6],
        [11],
        [1, 1, 1],
        [1, 9],
        [1],
    ]
