from collections import Counter

import pytest

from tests.simulation.cluster import simulate
from tests.simulation.sabotage import SABOTAGES, first_failure
from tests.simulation.world import FAULTS

EXPECTED = [
    *FAULTS,
    *("fetch", "miss", "move", "preemption", "exit", "reload", "draft"),
    *("the lease expired", "the owner needed the pages", "it does not fit beside the owner's own fetches"),
]
# Tried first, as each is the first to catch some broken rule, and the search for it takes many seconds.
RARE_SEEDS = (196, 390, 573)


@pytest.mark.slow
def test_a_thousand_seeds_of_faults():
    seen = sum(map(simulate, range(1000)), Counter())
    assert [event for event in EXPECTED if seen[event] < 10] == []


@pytest.mark.slow
def test_a_seed_replays_exactly():
    assert [simulate(seed) for seed in range(20)] == [simulate(seed) for seed in range(20)]


@pytest.mark.slow
@pytest.mark.parametrize("name", SABOTAGES)
def test_a_broken_rule_is_caught(name):
    assert first_failure(name, [*RARE_SEEDS, *range(5000)])
