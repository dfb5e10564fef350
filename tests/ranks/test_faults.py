"""Workers of several ranks under overload and cancellation, and with a rank that dies or freezes."""

import os
import random
import signal

import psutil
import pytest

from ekiden.core.errors import StartupError
from tests.cluster.helpers import outputs, seeded, start, total, wait_clean, workers, write_checkpoint
from tests.front.helpers import eventually
from tests.support.backends import CPU

pytestmark = pytest.mark.slow

BACKEND = {**CPU, "cpu_threads": 1}
LAYOUTS = {
    "TP": {"tensor_parallel_size": 2},
    "PP": {"pipeline_parallel_size": 2},
    "attention DP": {"tensor_parallel_size": 2, "enable_attention_dp": True},
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"))


@pytest.mark.parametrize(("layout", "role"), [("TP", "generation"), ("PP", "context"), ("attention DP", "generation")])
def test_overload_cancellations_and_a_killed_rank(model, layout, role):
    rng, requests = random.Random(0), [seeded(seed, 20 + 15 * seed, 30) for seed in range(24)]
    with start(model, BACKEND, kv={"max_tokens": 1024}, prefill=1, decode=1, **LAYOUTS[layout]) as llm:
        wanted = [llm.generate(*request, cache_salt="alone").outputs for request in requests[::4]]
        [victim], generated = workers(llm, role), total(llm, "generated_tokens")
        [rank] = psutil.Process(victim["pid"]).children()
        results = [llm.generate_async(*request) for request in requests * 2]
        eventually(lambda: total(llm, "generated_tokens") > generated + 60)
        for result in rng.sample([result for at, result in enumerate(results) if at % 4], 15):
            result.abort()
        rank.kill()
        eventually(lambda: victim["id"] not in [worker["id"] for worker in workers(llm)])
        assert [result.result().outputs for result in results][::4] == wanted * 2
        assert not psutil.pid_exists(victim["pid"])
        wait_clean(llm, 2)
        before = total(llm, "fetched_tokens")
        assert outputs(llm, [seeded(99, 300)]) and total(llm, "fetched_tokens") == before + 288


def test_a_burst_of_handoffs_does_not_fill_the_line_between_ranks(model):
    options = {"max_num_tokens": 8192, "max_batch_size": 1024, "watchdog_timeout_sec": 20, **LAYOUTS["TP"]}
    with start(model, BACKEND, prefill=1, decode=1, **options) as llm:
        before = [worker["id"] for worker in workers(llm)]
        outputs(llm, [seeded(seed, 17, 2) for seed in range(1000)])
        assert [worker["id"] for worker in workers(llm)] == before and total(llm, "fetched_tokens") == 1000 * 16


def test_a_frozen_rank_ends_its_worker_and_the_request_goes_on(model):
    with start(model, BACKEND, watchdog_timeout_sec=3, tensor_parallel_size=2) as llm:
        wanted = llm.generate(*seeded(0, 50), cache_salt="alone").outputs
        [rank] = psutil.Process(workers(llm)[0]["pid"]).children()
        os.kill(rank.pid, signal.SIGSTOP)
        assert llm.generate(*seeded(0, 50)).outputs == wanted
        assert not rank.is_running() or rank.status() == psutil.STATUS_ZOMBIE


def test_a_split_that_the_model_cannot_take_stops_start_up_by_name(model):
    with pytest.raises(StartupError, match=r"layers \(4\) cannot be divided among 5 ranks"):
        start(model, BACKEND, pipeline_parallel_size=5)
