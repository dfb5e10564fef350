"""The first promise: the same tokens and logprob bits on every path."""

import json
from functools import partial

import pytest

from tests.support.backends import CUDA, cases, is_interpreted, needs_gpu
from tests.support.checkpoints import save_random_model
from tests.support.driver import drive, random_tokens, request
from tests.support.features import EACH_AND_ALL, EVERY_COMBINATION, FEATURES, run_with, workload
from tests.support.relay import relay


@pytest.mark.parametrize("family", ["Llama", "Qwen2", "Qwen3"])
@pytest.mark.parametrize("options", cases("bfloat16", "float16", "float32", interpreted=False))
def test_every_combination_of_features(checkpoint, family, options):
    submits = workload([150, 1, 64, 65, 31, 140, 600, 5], max_tokens=20)
    with drive(checkpoint(family), kv={"tokens_per_block": 16}, **options) as driver:
        plain = driver.plain(submits)
        for features in EVERY_COMBINATION:
            assert run_with(driver, features, submits) == plain, features


FP8_CACHE = {"dtype": "fp8"}
MODELS = {
    "windows": ("Gemma3", {}, {}),
    "one window": ("Mistral", {}, {}),
    "given windows": ("Llama", {"max_attention_window": [130, 33]}, {}),
    "experts": ("Qwen3Moe", {}, {}),
    "few experts": ("Mixtral", {}, {}),
    "fp8": ("Gemma3", FP8_CACHE, {"quantization": "fp8"}),
    "fp8 experts": ("Qwen3Moe", FP8_CACHE, {"quantization": "fp8"}),
    "int8": ("Qwen3Moe", {}, {"quantization": "int8"}),
}


@pytest.mark.parametrize(
    ("options", "model"),
    [
        pytest.param(*case.values, model, id=f"{case.id}-{model}", marks=case.marks)
        for case in cases("bfloat16", interpreted=False)
        for model in MODELS
        if (case.values[0]["device"], model) != ("cuda", "int8")
    ],
)
def test_windows_experts_and_quantization_on_every_path(checkpoint, options, model):
    family, kv, extra = MODELS[model]
    submits = workload([150, 1, 64, 65, 31, 140, 600, 5], max_tokens=60)
    kv = {"tokens_per_block": 16, "host_cache_size": 2**26, **kv}
    start = partial(drive, checkpoint(family), kv=kv, **extra, **options)
    with start() as driver, start() as peer:
        plain = driver.plain(submits)
        for features in EACH_AND_ALL:
            assert run_with(driver, features, submits) == plain, features
        assert relay(peer, driver, submits, max_num_tokens=100) == plain
        # The peer takes the pages from its tier, and lends them.
        assert peer.restart(store=peer.worker.store).run(submits) == plain
        assert relay(peer, driver, submits, owner_store=peer.worker.store) == plain
        assert peer.stats.reloaded_tokens >= 592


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
