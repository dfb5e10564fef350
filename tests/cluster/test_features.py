"""Windows, tiers and drafters in real workers."""

import pytest

from tests.cluster.helpers import outputs, seeded, start, start_plain, total, wait_clean, workers
from tests.front.helpers import write_model
from tests.support.checkpoints import save_random_model
from tests.support.drafters import save_eagle_head

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    return save_random_model(write_model(tmp_path_factory.mktemp("gemma")), "Gemma3")


@pytest.fixture(scope="module")
def plain(gemma, backend):
    with start_plain(gemma, backend) as llm:
        yield llm


def test_a_cluster_with_a_head_finds_its_pages_on_disk_after_a_restart(gemma, backend, plain, tmp_path):
    head = {"decoding_type": "Eagle3", "speculative_model": str(save_eagle_head(tmp_path / "head", gemma))}
    kv = {"disk_cache_size": 2**28, "disk_cache_path": str(tmp_path / "kv")}
    requests = [seeded(seed, 321, 60) for seed in range(4)]
    for fetched, cached in ((4 * 320, 0), (None, 320)):
        with start(gemma, backend, kv, prefill=1, decode=1, speculative_config=head | {"adaptive": False}) as llm:
            results = llm.generate(*map(list, zip(*requests, strict=True)))
            assert [result.outputs for result in results] == outputs(plain, requests)
            assert [result.cached_tokens for result in results] == [cached] * 4
            assert fetched in (None, total(llm, "fetched_tokens")) and total(llm, "accepted_tokens") > 0
            wait_clean(llm, 2)


@pytest.mark.parametrize("overlap", [True, False])
def test_pool_shares_follow_the_load(gemma, backend, plain, overlap):
    with start(gemma, backend, disable_overlap_scheduler=not overlap) as llm:
        shares = []
        for length in (20, 900):
            requests = [seeded(length + seed, length) for seed in range(4)]
            assert outputs(llm, requests) == outputs(plain, requests)
            shares.append(workers(llm)[0]["pool_shares"])
        assert shares[0]["40"] > 0.6 and shares[1]["full"] > 0.8 and total(llm, "preemptions") == 0
