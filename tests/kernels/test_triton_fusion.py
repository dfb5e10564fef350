"""A small step on Hopper rotates and caches in the product that makes queries, keys and values."""

import pytest
import torch

from tests.support.backends import CUDA, HAS_GPU
from tests.support.checkpoints import save_random_model
from tests.support.driver import drive, random_tokens, request


@pytest.mark.slow
@pytest.mark.skipif(not HAS_GPU or torch.cuda.get_device_capability()[0] != 9, reason="needs a Hopper GPU")
@pytest.mark.parametrize(("dtype", "kv"), [("bfloat16", {"tokens_per_block": 16}), ("float16", {"dtype": "fp8"})])
def test_gpu_fused_rotation_changes_no_bit(tmp_path, monkeypatch, dtype, kv):
    from ekiden.worker.kernels.cuda import paged

    fused, absorb = [], paged.absorb_rope_write
    monkeypatch.setattr(paged, "absorb_rope_write", lambda *a, **k: fused.append(absorb(*a, **k)) or fused[-1])
    save_random_model(tmp_path, "Qwen2", hidden_size=192, num_attention_heads=36, num_key_value_heads=6, head_dim=64)
    submits = [request(random_tokens(seed, 150), max_tokens=4, logprobs=2, prompt_logprobs=1) for seed in range(3)]
    with drive(tmp_path, dtype=dtype, max_num_tokens=256, kv=kv, **CUDA) as driver:
        assert set(fused) == {True, False}
        plain = driver.plain(submits)
        for chunk in (1, 7, 13, 31):
            assert driver.restart(max_num_tokens=chunk).run(submits) == plain, chunk
