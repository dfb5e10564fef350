"""A prefix that several requests share is read once for them all, and gives each the bits that it gets alone."""

import pytest

from tests.support.backends import cases, is_interpreted
from tests.support.checkpoints import save_random_model
from tests.support.driver import drive, random_tokens, request

TRITON = [case for case in cases("bfloat16", "float16") if case.values[0]["kernels"] == "cuda"]


def tree_of_prompts(trunk, branch, requests):
    """All start alike, then go one of two ways, then their own."""
    return [
        random_tokens(0, trunk, 100) + random_tokens(1 + index % 2, branch, 100) + random_tokens(3 + index, index, 100)
        for index in range(requests)
    ]


@pytest.mark.parametrize("options", TRITON)
def test_shared_prefixes_change_no_bit(tmp_path, options):
    small, block = is_interpreted(options), {"float16": 16, "bfloat16": 128}[options["dtype"]]
    sizes = (
        {"num_hidden_layers": 1, "num_attention_heads": 7, "num_key_value_heads": 1, "head_dim": 16} if small else {}
    )
    save_random_model(tmp_path, "Qwen3", hidden_size=64, intermediate_size=32, vocab_size=100, **sizes)
    prompts = tree_of_prompts(260, 130, 4) if small else tree_of_prompts(1100, 2000, 150)
    submits = [request(prompt, max_tokens=3 if small else 40, logprobs=2) for prompt in prompts]
    limits = {"max_batch_size": 256, "kv": {"tokens_per_block": block, "max_tokens": 100_000}}
    with drive(tmp_path, **limits, **options) as driver:
        cutter = driver.worker.runner.ops.cutters[None]
        alone = driver.restart().run_each(submits)
        assert cutter.shared_parts == 0
        # A second time with the slots and pages dealt out differently.
        for order in (1, -1):
            before = cutter.shared_parts
            assert driver.restart().run(submits[::order]) == alone[::order]
            assert cutter.shared_parts > before
