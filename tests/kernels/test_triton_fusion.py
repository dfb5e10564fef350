"""Kernels that take on the work of the next change no bit."""

import json

import pytest
import torch

from tests.support.backends import CAN_INTERPRET, CUDA, HAS_GPU, INTERPRETED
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


@pytest.mark.slow
@pytest.mark.skipif(not (HAS_GPU or CAN_INTERPRET), reason="needs Triton")
@pytest.mark.parametrize(
    "scheme", [{"activation_scheme": "static"}, {"weight_block_size": [128, 128]}], ids=["fixed", "blocks"]
)
def test_fused_fp8_layers_change_no_bit(tmp_path, monkeypatch, scheme):
    from ekiden.worker.kernels.cuda import fusion

    heads, layers, length, rows = (32, 2, 1500, 4096) if HAS_GPU else (2, 1, 21, 16)
    config = {"architectures": ["LlamaForCausalLM"], "vocab_size": 1003, "hidden_size": 128, "intermediate_size": 256}
    config |= {"num_hidden_layers": layers, "num_attention_heads": heads, "num_key_value_heads": heads // 2}
    config |= {"head_dim": 128, "quantization_config": {"quant_method": "fp8", **scheme}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    options = (CUDA if HAS_GPU else INTERPRETED | {"dtype": "float16"}) | {
        "load_format": "dummy",
        "max_num_tokens": rows,
    }
    submits = [request(random_tokens(seed, length + seed), max_tokens=2, prompt_logprobs=1) for seed in range(2)]

    def run():
        with drive(tmp_path, kv={"dtype": "fp8"}, **options) as driver:
            kernels = [launch.kernel.fn.__name__ for _, launch in driver.worker.runner.ops._launches]
            chunks = (rows, 300, 30) if HAS_GPU else (rows,)
            return kernels, [driver.restart(max_num_tokens=chunk).run(submits) for chunk in chunks]

    kernels, outputs = run()
    assert "round_rows" not in kernels[kernels.index("join") :][:2]
    if HAS_GPU and torch.cuda.get_device_capability()[0] == 9 and "activation_scheme" in scheme:
        assert kernels.count("round_rows") == 1  # after the wanted rows have moved
    monkeypatch.setattr(fusion, "_makers", lambda *_: [])
    kernels, (plain, *_) = run()
    assert kernels.count("round_rows") == 4 * layers
    assert [output.reason for output in plain] == ["length"] * 2
    assert all(output == plain for output in outputs)
