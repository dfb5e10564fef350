import asyncio

import numpy as np
import pytest

from ekiden.core.config import parse_options
from ekiden.core.errors import EkidenError
from ekiden.core.spec import apply_options, parse_spec
from ekiden.tools.bench.percentiles import PERCENTILES, percentiles
from ekiden.tools.bench.report import summarize
from ekiden.tools.bench.roofline import Ceilings, Roofline
from ekiden.tools.bench.workload import Timing, Workload, measure


def llama(vocab, hidden, mlp, layers, heads, kv_heads, **changes):
    sizes = {"vocab_size": vocab, "hidden_size": hidden, "intermediate_size": mlp, "num_hidden_layers": layers}
    attention = {"num_attention_heads": heads, "num_key_value_heads": kv_heads}
    return parse_spec({"architectures": ["LlamaForCausalLM"], **sizes, **attention, **changes})


SMOLLM_ON_CPU = Roofline(llama(49152, 576, 1536, 30, 9, 3), "bfloat16", Ceilings(81, 1057))
LLAMA_8B_ON_H100 = Roofline(llama(128256, 4096, 14336, 32, 32, 8), "bfloat16", Ceilings(3200, 690_000))
# 1,792 weights in its layer and 1,600 in its head; 32 KV elements a token; 64 operations a pair of positions.
TOY = llama(100, 16, 16, 1, 1, 1)
ONLY_READS = Roofline(TOY, "float32", Ceilings(4e-9, 1e9))  # one element a second
ONLY_ARITHMETIC = Roofline(TOY, "float32", Ceilings(1e9, 1e-9))  # one operation a second


@pytest.mark.parametrize(
    ("roofline", "workload", "tokens_per_s"),
    [
        (SMOLLM_ON_CPU, Workload(1024, 1, 4, 1), 4250 / 1024),
        (SMOLLM_ON_CPU, Workload(128, 128, 64, 32), 1940),
        (SMOLLM_ON_CPU, Workload(1024, 128, 16, 16), 408),
        (LLAMA_8B_ON_H100, Workload(128, 128, 2048, 2048), 20_000),
    ],
)
def test_limits_of_real_models(roofline, workload, tokens_per_s):
    limit = workload.requests * workload.output_len / roofline.run_seconds(workload)
    assert limit == pytest.approx(tokens_per_s, rel=0.015)


def test_limits_of_one_stream():
    assert 1 / SMOLLM_ON_CPU.decode_step_seconds(Workload(128, 128, 1, 1), 1) == pytest.approx(297, rel=0.01)
    assert LLAMA_8B_ON_H100.decode_step_seconds(Workload(128, 512, 1, 1), 1) == pytest.approx(4.7e-3, rel=0.01)


def test_weights_are_read_once_a_step_even_in_a_short_last_wave():
    reads = 2 * 3 * (1792 + 1600) + 3 * (11 + 12) * 32
    assert ONLY_READS.run_seconds(Workload(10, 3, requests=3, concurrency=2)) == pytest.approx(reads)


def test_a_shared_prefix_is_computed_once_and_read_once_a_step():
    workload = Workload(2, 2, requests=6, concurrency=6, prefix_len=10, prefixes=2)
    reads = 1792 + 2 * (1792 + 1600) + (2 * 2 * 10 + 6 * 3) * 32
    assert ONLY_READS.run_seconds(workload) == pytest.approx(reads)
    pairs = 2 * sum(range(1, 11)) + 6 * (11 + 12 + 13)
    operations = 2 * (2 * 10 + 6 * 3) * 1792 + 2 * 6 * 2 * 1600 + 64 * pairs
    assert ONLY_ARITHMETIC.run_seconds(workload) == pytest.approx(operations)


def toy_costs(workload, spec=TOY, **options):
    """Bytes read and operations done."""
    spec = apply_options(spec, parse_options(options))
    return [Roofline(spec, "float32", Ceilings(*rates)).run_seconds(workload) for rates in [(1e-9, 1e9), (1e9, 1e-9)]]


def test_a_window_bounds_the_keys():
    workload = Workload(2, 4, requests=3, concurrency=3, prefix_len=3, prefixes=1)
    # The prompts read 3 shared keys. The steps after them see 3, 4 and 4 keys of their own, and 1, 0 and 0 shared ones.
    reads = 1792 + 4 * (1792 + 1600) + (3 + 3 * 11 + 1) * 32
    pairs = (1 + 2 + 3) + 3 * 5 * 4
    operations = 2 * (3 + 3 * 5) * 1792 + 2 * 3 * 4 * 1600 + 64 * pairs
    assert toy_costs(workload, kv_cache_config={"max_attention_window": [4]}) == pytest.approx([4 * reads, operations])


@pytest.mark.parametrize(("weights", "head_bytes", "head_speedup"), [("fp8", 4 * 1600, 1), ("int8", 1600, 4)])
def test_8_bit_weights_and_cache(weights, head_bytes, head_speedup):
    reads = 2 * (1792 + head_bytes) + 11 * 32
    operations = 2 * 11 * 1792 / 4 + 2 * 2 * 1600 / head_speedup + 64 * sum(range(12))
    costs = toy_costs(Workload(10, 2, 1, 1), quantization=weights, kv_cache_config={"dtype": "fp8"})
    assert costs == pytest.approx([reads, operations])


@pytest.mark.parametrize(("tokens", "experts_read"), [(1, 2), (2, 3.5), (100, 8)])
def test_only_chosen_experts_count(tokens, experts_read):
    mixtral = llama(100, 16, 16, 1, 1, 1, architectures=["MixtralForCausalLM"])
    shared = 1024 + 8 * 16 + 1600
    reads, operations = 4 * (shared + experts_read * 768), tokens * (2 * (shared + 2 * 768) + 64)
    assert toy_costs(Workload(1, 1, tokens, tokens), mixtral) == pytest.approx([reads, operations])


@pytest.mark.parametrize("rate", [0, -1, float("inf"), float("nan")])
def test_impossible_ceilings_are_refused(rate):
    with pytest.raises(EkidenError, match="ceilings"):
        Ceilings(1, rate)


def test_statistics():
    # The second request's last arrival brought two tokens.
    timings = [Timing(10, [11, 12, 13, 14], 6, 4, 0), Timing(11, [14, 15, 20], 6, 4, 5)]
    report = summarize(Workload(6, 4, 2, 2), 0, timings, None)
    assert (report.duration_s, report.output_tokens_per_s, report.total_tokens_per_s) == (10, 0.8, 2)
    assert (report.ttft_ms.p50, report.ttft_ms.p90, report.ttft_ms.p99) == pytest.approx((2000, 2800, 2980))
    assert (report.itl_ms.p50, report.itl_ms.p90) == pytest.approx((1000, 3400))
    assert (report.tpot_ms.p50, report.cached_tokens, report.limit) == (1500, 5, None)


@pytest.mark.parametrize("size", [1, 2, 3, 50])
def test_counted_values_give_the_percentiles_of_listed_ones(size):
    random = np.random.default_rng(size)
    values, counts = random.random(size), random.integers(1, 4, size)
    assert percentiles(values, counts) == pytest.approx(np.percentile(np.repeat(values, counts), PERCENTILES))
    assert percentiles(values) == pytest.approx(np.percentile(values, PERCENTILES))


def test_shares_of_the_limit():
    prefill, step = 1792 + 1600, 1792 + 1600 + 11 * 32
    timing = Timing(0, [10_000, 10_000 + 4 * step], 10, 2, 0)
    limit = summarize(Workload(10, 2, 1, 8), 0, [timing], ONLY_READS).limit
    assert (limit.share, limit.tpot_share) == pytest.approx(((prefill + step) / timing.arrivals[-1], 0.25))
    assert summarize(Workload(10, 2, 2, 2), 0, [timing, timing], ONLY_READS).limit.tpot_share is None


def test_one_token_has_no_pace():
    report = summarize(Workload(6, 1, 1, 1), 0, [Timing(0, [2], 6, 1, 0)], ONLY_READS)
    assert report.itl_ms is report.tpot_ms is report.limit.tpot_ms is None


def drive(workload, seed=0):
    """The prompts sent, the warm-up's included, and the most requests that were in flight together."""
    prompts, in_flight = [], [0]

    async def send(prompt, output_len):
        prompts.append(tuple(prompt))
        in_flight.append(in_flight[-1] + 1)
        await asyncio.sleep(0)
        in_flight.append(in_flight[-1] - 1)
        return Timing(0, [1], len(prompt), output_len, 0)

    assert len(asyncio.run(measure(send, workload, 1000, seed))) == workload.requests < len(prompts)
    return prompts, max(in_flight)


@pytest.mark.parametrize(("concurrency", "expected"), [(1, 1), (7, 7), (100, 20)])
def test_concurrency(concurrency, expected):
    assert drive(Workload(8, 4, 20, concurrency))[1] == expected


def test_prompts_are_seeded_and_shared_with_no_warm_up_seed_or_other_workload():
    workload = Workload(8, 4, 20, 5)
    assert drive(workload) == drive(workload)
    prompts = drive(workload)[0] + drive(workload, seed=1)[0] + drive(Workload(8, 5, 20, 5))[0]
    assert len({prompt[:3] for prompt in prompts}) == len(prompts)
    assert 990 < max(map(max, prompts)) < 1000


def test_shared_prefixes_are_cold_when_the_run_starts():
    prompts, _ = drive(Workload(4, 4, 12, 12, prefix_len=16, prefixes=3))
    warm_up, run = ({prompt[:16] for prompt in part} for part in (prompts[:-12], prompts[-12:]))
    assert len(run) == 3 and not run & warm_up
    assert {len(prompt) for prompt in prompts} == {20} and len(set(prompts)) == len(prompts)
