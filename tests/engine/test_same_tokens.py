"""The first promise: the same tokens and logprob bits on every path."""

import json
from itertools import combinations

import pytest

from tests.support.backends import CUDA, cases, is_interpreted, needs_gpu
from tests.support.checkpoints import save_random_model
from tests.support.driver import drive, random_tokens, request

FEATURES = ("batched", "chunked", "warm", "partial", "preempted", "overlapped")
EVERY_COMBINATION = [set(chosen) for size in range(1, 7) for chosen in combinations(FEATURES, size)]
STYLES = [
    {},
    {"temperature": 1.0, "seed": 1},
    {"temperature": 0.8, "top_k": 20, "top_p": 0.9, "seed": 2, "repetition_penalty": 1.3},
    {"presence_penalty": 0.5, "frequency_penalty": 0.3, "logit_bias": ((5, 2.0), (6, -100.0))},
    {"temperature": 1.2, "min_p": 0.05, "seed": 3, "min_tokens": 9, "stop_token_ids": tuple(range(0, 100, 2))},
    {"temperature": 0.9, "top_p": 0.5, "seed": 4, "prompt_logprobs": 2},
]


def workload(lengths, max_tokens, vocab_size=1003):
    return [
        request(
            random_tokens(index, length, vocab_size), max_tokens=max_tokens, logprobs=3, **STYLES[index % len(STYLES)]
        )
        for index, length in enumerate(lengths)
    ]


def run_with(driver, features, submits, chunk=37):
    """Run the requests with exactly these features on, and check that each of them fired."""
    block = driver.worker.info.tokens_per_block
    longest = max(submits, key=lambda submit: submit.prompt_len)
    driver.restart(
        pages=(longest.prompt_len + longest.sampling.max_tokens) // block + 1 if "preempted" in features else None,
        kv={"enable_block_reuse": bool(features & {"warm", "partial"}), "enable_partial_reuse": "partial" in features},
        max_batch_size=len(submits) if "batched" in features else 1,
        max_num_tokens=chunk if "chunked" in features else driver.worker.runner.ops.setup.max_rows,
        enable_chunked_prefill="chunked" in features,
        disable_overlap_scheduler="overlapped" not in features,
    )
    shared = (2 * block if "warm" in features else 0) + (7 if "partial" in features else 0)
    if shared:
        driver.run([request([*submits[0].tokens[:shared], submits[0].tokens[shared] ^ 1, 3], max_tokens=1)])
    plans = driver.watch_plans()
    ids = [driver.submit(submit) for submit in submits]
    if "preempted" in features:
        while len(driver.outputs[ids[0]].tokens) < 2:
            driver.step()
        driver.submit(request(longest.tokens[::-1], priority=1.0, max_tokens=1))
    driver.drain()
    outputs = [driver.outputs[id_] for id_ in ids]

    first_chunk = plans[0].ends[0]
    assert outputs[0].cached_tokens == shared
    assert {
        "batched": max(len(plan.slots) for plan in plans) > 1,
        "chunked": first_chunk < submits[0].prompt_len,
        "warm": outputs[0].cached_tokens >= block,
        "partial": bool(plans[0].page_copies),
        "preempted": driver.stats.preemptions > 0,
        "overlapped": driver.stats.overlapped_steps > 0,
    } == {feature: feature in features for feature in FEATURES}
    return outputs


@pytest.mark.parametrize("family", ["Llama", "Qwen2", "Qwen3"])
@pytest.mark.parametrize("options", cases("bfloat16", "float16", "float32", interpreted=False))
def test_every_combination_of_features(checkpoint, family, options):
    submits = workload([150, 1, 64, 65, 31, 140, 600, 5], max_tokens=20)
    with drive(checkpoint(family), kv={"tokens_per_block": 16}, **options) as driver:
        plain = driver.plain(submits)
        for features in EVERY_COMBINATION:
            assert run_with(driver, features, submits) == plain, features


@pytest.mark.parametrize("options", [case for case in cases("float16") if is_interpreted(case.values[0])])
def test_all_features_at_once_in_the_interpreter(tmp_path, options):
    """The interpreter is too slow for every combination."""
    save_random_model(tmp_path, "Qwen3", hidden_size=40, intermediate_size=24, head_dim=16, vocab_size=100)
    submits = workload([131, 3, 17, 9, 2, 20, 170], max_tokens=4, vocab_size=100)
    with drive(tmp_path, kv={"tokens_per_block": 16}, **options) as driver:
        assert run_with(driver, set(FEATURES), submits, chunk=29) == driver.plain(submits)


@pytest.mark.parametrize("options", cases("bfloat16", interpreted=False))
def test_block_size_changes_no_bit(checkpoint, options):
    submits, results = workload([300, 1, 129, 64, 2500, 77], max_tokens=20), []
    for block in (16, 32, 64, 128):
        with drive(checkpoint("Llama"), kv={"tokens_per_block": block}, **options) as driver:
            results.append(driver.run(submits))
    assert results[1:] == results[:-1]


@pytest.mark.parametrize("options", cases("bfloat16", interpreted=False))
def test_penalties_and_seeds_survive_overlap_chunking_and_memory_pressure(checkpoint, options):
    penalties = {"repetition_penalty": 1.2, "presence_penalty": 0.4, "frequency_penalty": 0.2}
    submits = [
        request(random_tokens(seed, 70), max_tokens=220, logprobs=1, temperature=0.7, seed=seed, **penalties)
        for seed in range(4)
    ]
    with drive(checkpoint("Qwen2"), kv={"tokens_per_block": 16}, **options) as driver:
        plain = driver.plain(submits)
        assert driver.restart(pages=40, max_num_tokens=24).run(submits) == plain
        assert driver.stats.preemptions >= 2
        assert driver.stats.overlapped_steps > 0


@needs_gpu
@pytest.mark.slow
@pytest.mark.parametrize(("hidden", "mlp", "head_dim"), [(4096, 14336, 128), (2048, 8192, 64)])
def test_full_size_layers_in_every_bucket(tmp_path, hidden, mlp, head_dim):
    """Tiles, splits and sampling stretches that small models never reach."""
    config = {
        "architectures": ["LlamaForCausalLM"],
        "vocab_size": 128256,
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_hidden_layers": 2,
        "num_attention_heads": hidden // head_dim,
        "num_key_value_heads": 8,
        "max_position_embeddings": 16384,
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    submits = workload([9000, 12000, 3000, *range(1, 600)], max_tokens=12, vocab_size=128256)
    sizes = {"max_num_tokens": 12288, "max_batch_size": 1024, "kv": {"max_tokens": 300_000}}
    with drive(tmp_path, load_format="dummy", dtype="bfloat16", **sizes, **CUDA) as driver:
        plain = driver.plain(submits[:30] + submits[-12:])
        for chunk in (30, 60, 120, 250, 380, 500, 1000, 2000, 12288):
            chosen = submits if chunk > 400 else submits[:30] + submits[-12:]
            outputs = driver.restart(max_num_tokens=chunk).run(chosen)
            assert outputs[:30] + outputs[-12:] == plain, chunk
        assert run_with(driver, set(FEATURES), submits[:30], chunk=777) == plain[:30]
