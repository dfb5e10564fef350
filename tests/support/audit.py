"""What must hold of an engine's pages between any two events."""

from collections import Counter

from ekiden.core.handoff.fetcher import Phase
from ekiden.core.sequence import State


def audit_pages(engine, slots=None):
    scheduler, pool = engine._scheduler, engine.cache.pool
    holders = [*scheduler.running, *scheduler._leaving]
    holds = Counter(page for sequence in holders for page in [*sequence.pages, *sequence.copy_sources])
    for fetch in engine.fetcher.fetches.values():
        holds.update(fetch.targets.values() if fetch.phase is Phase.QUARANTINED else ())
    assert pool.holders == [holds[page] for page in range(pool.size)], "a hold has no owner, or an owner no hold"
    assert sorted([*holds, *pool._free, *pool._idle]) == list(range(pool.size)), "a page is lost, or in two states"

    assert pool.published == {block: page for page, block in pool._blocks.items()}
    assert set(pool._idle) <= set(pool._blocks)
    assert not set(pool._free) & set(pool._blocks)
    indexed = [(parent, tokens, group) for (parent, group), children in pool._children.items() for tokens in children]
    assert sorted(indexed) == sorted(pool.published)
    assert all(children == sorted(children) for children in pool._children.values())
    assert set(pool.unsaved) <= set(pool._idle) and pool.held_by_group.total() == len(holds)

    for sequence in holders:
        room = min(run.end for run in sequence.runs) * engine.cache.block_size
        assert room >= sequence.scheduled >= sequence.computed, "a sequence's counters are out of order"
        for page in [page for run in sequence.runs for index, page in run.numbered() if index >= sequence.sealed]:
            assert holds[page] == 1 and page not in pool._blocks, "a page still to be written is not private"
    assert all(sequence.in_flight for sequence in scheduler._leaving), "a stopped sequence keeps its pages"
    assert all(sequence.state is State.RUNNING for sequence in scheduler.running)
    assert sorted([*scheduler._free_slots, *(sequence.slot for sequence in holders)]) == list(
        slots or range(scheduler._options.max_batch_size)
    )
    assert set(engine.cache._computing.values()) <= set(holders)
