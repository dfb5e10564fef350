"""A client cannot tell a cluster of real workers from one worker."""

import psutil
import pytest

from ekiden import SamplingParams
from tests.cluster.helpers import BLOCK, outputs, seeded, start, total, wait_clean, workers
from tests.support.driver import random_tokens

pytestmark = pytest.mark.slow

LENGTHS = [1, BLOCK, BLOCK + 1, 2 * BLOCK, 2 * BLOCK + 1, 199, 1500]
SHAPES = [
    {},
    {"temperature": 1.0, "seed": 1, "n": 3},
    {"temperature": 0.8, "top_k": 20, "top_p": 0.9, "min_p": 0.01, "seed": 2, "repetition_penalty": 1.3},
    {"presence_penalty": 0.5, "frequency_penalty": 0.3, "logit_bias": {5: 2.0}},
    {"prompt_logprobs": 3},
    {"prompt_logprobs": 0, "max_tokens": 0},
    {"max_tokens": 1},
    {"logit_bias": {2: 100.0}},  # EOS at the first token
    {"logit_bias": {2: 100.0}, "min_tokens": 4},
    {"logit_bias": {70: 100.0}, "stop": "b"},  # a stop string at the first token
]


def has_tcp_link(reader):
    return any(line.status == psutil.CONN_ESTABLISHED for line in psutil.Process(reader["pid"]).net_connections("tcp"))


@pytest.mark.parametrize("transport", ["DEFAULT", "TCP"])
def test_every_request_shape_through_each_transport(model, backend, plain, transport):
    requests = [
        (random_tokens(f"{length} {index}", length), SamplingParams(**{"max_tokens": 9, "logprobs": 2, **shape}))
        for length in LENGTHS
        for index, shape in enumerate(SHAPES)
    ]
    wanted = outputs(plain, requests)
    assert [(one.length, one.finish_reason) for [one] in wanted[-3:]] == [(1, "stop"), (5, "stop"), (1, "stop")]
    with start(model, backend, prefill=1, decode=1, cache_transceiver_config={"backend": transport}) as llm:
        assert outputs(llm, requests) == wanted
        assert has_tcp_link(*workers(llm, "generation")) == (transport == "TCP")
        wait_clean(llm, 2)
        whole_blocks = sum((len(prompt) - 1) // BLOCK * BLOCK for prompt, _ in requests)
        assert total(llm, "fetched_tokens") == whole_blocks
        assert total(llm, "missed_fetches") == total(llm, "generated_tokens", "context") == 0

        # Warm on the decode worker; prompt logprobs alone need a fetch again.
        assert outputs(llm, requests) == wanted
        result = llm.generate(*seeded(0, 700))
        assert result.cached_tokens <= 1, "what a peer computed for this request is not reuse"
        assert result.timings.transfer_ms > 0


def test_two_by_two_under_memory_pressure(model, backend, plain):
    stems = [random_tokens(stem, 300) for stem in "abc"]
    requests = [seeded(seed, 40, 150) for seed in range(30)]
    requests = [(stems[index % 3][: 20 * index] + prompt, params) for index, (prompt, params) in enumerate(requests)]
    with start(model, backend, kv={"max_tokens": 1024}, prefill=2, decode=2) as llm:
        assert outputs(llm, requests) == outputs(plain, requests)
        wait_clean(llm, 4)
        assert all(worker["fetched_tokens"] for worker in workers(llm, "generation"))
        assert all(worker["computed_tokens"] for worker in workers(llm, "context"))
        assert total(llm, "preemptions") > 0


def test_a_worker_takes_a_cached_prefix_from_its_peer(model, backend, plain):
    prefix = random_tokens(0, 1024)
    requests = [(prefix + prompt, params) for prompt, params in (seeded(1, 9), seeded(2, 9))]
    with start(model, backend, workers=2, router="load_balancing") as llm:
        first, second = (llm.generate(*request) for request in requests)
        assert first.timings.worker != second.timings.worker
        assert [first.outputs, second.outputs] == outputs(plain, requests)
        assert second.cached_tokens == total(llm, "fetched_tokens") == 1024
        assert total(llm, "computed_tokens") == 1024 + 2 * 9


def test_a_short_prompt_is_not_fetched_when_disaggregation_is_conditional(model, backend, plain):
    conditional = {"conditional_disagg_config": {"max_local_prefill_length": 100}}
    with start(model, backend, prefill=1, decode=1, **conditional) as llm:
        for length, fetched in [(100, 0), (101, 96)]:
            assert outputs(llm, [seeded(length, length)]) == outputs(plain, [seeded(length, length)])
            assert total(llm, "fetched_tokens") == fetched
