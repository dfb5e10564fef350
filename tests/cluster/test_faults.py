"""Real workers that are cancelled on, frozen and killed."""

import os
import random
import signal
import time
from contextlib import ExitStack

import psutil
import pytest

from ekiden import SamplingParams, WorkerError
from tests.cluster.helpers import BLOCK, outputs, seeded, start, total, wait_clean, workers
from tests.front.helpers import eventually, frozen

pytestmark = pytest.mark.slow

TRANSPORTS = pytest.mark.parametrize("transport", ["DEFAULT", "TCP"])


def disaggregated(model, backend, transport="DEFAULT", timeout_ms=60_000, **options):
    config = {"backend": transport, "kv_transfer_timeout_ms": timeout_ms}
    return start(model, backend, **{"prefill": 1, "decode": 1, "cache_transceiver_config": config, **options})


def assert_hands_off_again(llm, plain, count=2):
    wait_clean(llm, count)
    before, request = total(llm, "fetched_tokens"), seeded(7000, 300)
    assert outputs(llm, [request]) == outputs(plain, [request])
    assert total(llm, "fetched_tokens") > before
    wait_clean(llm, count)


@TRANSPORTS
def test_storms_of_cancellations_end_clean(model, backend, plain, transport):
    rng = random.Random(0)
    with disaggregated(model, backend, transport) as llm:
        [owner] = workers(llm, "context")
        with frozen(owner["pid"]):  # before the asks are read
            early = [llm.generate_async(*seeded(seed, 500)) for seed in range(20)]
            eventually(lambda: total(llm, "running", "generation") == 20)
            for result in early:
                result.abort()
            eventually(lambda: total(llm, "pages_held", "generation") == 0)
        kept = []
        for seed in range(100, 250):  # then at any stage
            request = seeded(seed, rng.randint(20, 900))
            result = llm.generate_async(*request)
            if seed % 10 == 0:
                kept.append((request, result))
            else:
                time.sleep(rng.expovariate(1 / 0.004))
                result.abort()
        assert [result.result().outputs for _, result in kept] == outputs(plain, [request for request, _ in kept])
        assert total(llm, "missed_fetches") == 0
        assert_hands_off_again(llm, plain)


@TRANSPORTS
@pytest.mark.parametrize("role", ["context", "generation"])
@pytest.mark.parametrize("moment", ["while pages flow", "after the last offer"])
def test_either_side_is_killed(model, backend, plain, transport, role, moment):
    requests = [seeded(seed, 2000, 40) for seed in range(10)]
    with disaggregated(model, backend, transport, inactive_timeout_sec=600) as llm, ExitStack() as pauses:
        # With the connection made, asks reach a frozen owner's socket.
        outputs(llm, [seeded(99, BLOCK + 1)])
        pids = {worker["role"]: worker["pid"] for worker in workers(llm)}
        with frozen(pids["context"]):
            results = [llm.generate_async(*request) for request in requests]
            eventually(lambda: total(llm, "running", "generation") == len(requests))
            # Another round trip, so that the reader has had the time to send them.
            outputs(llm, [seeded(98, 1)])
            if moment == "after the last offer":
                pauses.enter_context(frozen(pids["generation"]))
        due = 1 if moment == "while pages flow" else 1999 // BLOCK * BLOCK
        eventually(lambda: total(llm, "computed_tokens", "context") >= BLOCK + due)
        os.kill(victim := pids.pop(role), signal.SIGKILL)
        pauses.close()
        assert [result.result().outputs for result in results] == outputs(plain, requests)
        if moment == "after the last offer":
            counts = total(llm, "missed_fetches"), llm.cluster_info()["moved_requests"]
            assert counts == {"context": (10, 0), "generation": (0, 10)}[role]
        assert_hands_off_again(llm, plain)
        assert set(pids.values()) < {worker["pid"] for worker in workers(llm)}, "the survivor was restarted"
        assert not psutil.pid_exists(victim)


@pytest.mark.parametrize("role", ["context", "generation"])
def test_either_side_is_frozen_until_the_front_gives_it_up(model, backend, plain, role):
    requests = [seeded(seed, 600, 20) for seed in range(6)]
    with disaggregated(model, backend, inactive_timeout_sec=2) as llm:
        [victim] = workers(llm, role)
        with frozen(victim["pid"]):
            assert outputs(llm, requests) == outputs(plain, requests)
            wait_clean(llm, 1)
            if role == "context":
                assert total(llm, "missed_fetches") == len(requests)
                outputs(llm, [seeded(99, 100)])
                assert llm.cluster_info()["local_prefills"] == 1
        assert_hands_off_again(llm, plain)


def test_a_fetch_from_a_frozen_owner_times_out_by_itself(model, backend, plain):
    with disaggregated(model, backend, timeout_ms=500, inactive_timeout_sec=600) as llm:
        with frozen(workers(llm, "context")[0]["pid"]):
            for seed in range(2):
                assert outputs(llm, [seeded(seed, 300)]) == outputs(plain, [seeded(seed, 300)])
            assert total(llm, "missed_fetches") == 1, "the second request should have avoided that peer"
        wait_clean(llm, 2)


def test_a_stream_moves_off_a_dead_worker_without_a_changed_bit(model, backend, plain):
    prompt, _ = seeded(0, 300)
    params = SamplingParams(
        max_tokens=3000, temperature=1.0, seed=5, frequency_penalty=0.5, logprobs=2, prompt_logprobs=1, ignore_eos=True
    )
    with disaggregated(model, backend, decode=2) as llm:
        result = llm.generate_async(prompt, params, streaming=True)
        next(iter(result))
        [victim] = [worker for worker in workers(llm, "generation") if worker["routed_requests"]]
        os.kill(victim["pid"], signal.SIGKILL)
        assert result.result().outputs == plain.generate(prompt, params).outputs
        assert llm.cluster_info()["moved_requests"] == 1
        assert result.timings.worker != victim["id"]
        wait_clean(llm, 3)


def test_shutdown_racing_admission_strands_nothing(model, backend):
    with disaggregated(model, backend) as llm:
        pids = [worker["pid"] for worker in workers(llm)]
        results = [llm.generate_async(*seeded(seed, 1000, 2000)) for seed in range(60)]
        eventually(lambda: total(llm, "computed_tokens"))
    for result in results[-10:]:
        with pytest.raises(WorkerError, match="shut down"):
            result.result(timeout=10)
    assert not any(map(psutil.pid_exists, pids))
