"""Logprobs against transformers."""

from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from ekiden.front.hub import download
from tests.support.backends import CPU, cases, is_interpreted
from tests.support.checkpoints import SMOLLM, logprobs_of, save_random_model
from tests.support.driver import drive, random_tokens, request

FAMILIES = ["Llama", "Qwen2", "Qwen3"]
FAMILIES += [pytest.param(family, marks=pytest.mark.slow) for family in ("Mistral", "Gemma3", "Qwen3Moe", "Mixtral")]


def our_logprobs(folder, prompt, max_tokens, options):
    """Of a prompt in chunks and of tokens sampled after it, so that both prefill and decode count."""
    with drive(folder, max_num_tokens=200, **options) as driver:
        [output] = driver.run([request(prompt, max_tokens=max_tokens, temperature=1.0, logprobs=0, prompt_logprobs=0)])
    return prompt + output.tokens, torch.tensor([score.logprob for score in output.prompt_scores + output.scores])


def their_logprobs(folder, tokens, dtype, device="cpu"):
    return logprobs_of(AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).to(device), tokens)


def assert_no_worse_than_transformers(folder, tokens, ours, options):
    exact = their_logprobs(folder, tokens, torch.float32, options["device"])
    theirs = their_logprobs(folder, tokens, getattr(torch, options["dtype"]), options["device"])
    our_error, their_error = (ours - exact).abs().mean(), (theirs - exact).abs().mean()
    print(f"mean error {our_error:.2e}, transformers' {their_error:.2e}")
    assert our_error <= 1.2 * their_error


def assert_close_in_float32(folder, tokens, ours, options):
    error = (ours - their_logprobs(folder, tokens, torch.float32, options["device"])).abs().max()
    print(f"largest error {error:.1e} over {len(ours)} positions")
    assert error < 5e-3


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("options", cases("float32", reference=True, interpreted=False))
def test_float32_on_random_checkpoints(checkpoint, family, options):
    tokens, ours = our_logprobs(checkpoint(family), random_tokens(0, 1200), 60, options)
    assert_close_in_float32(checkpoint(family), tokens, ours, options)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("options", cases("bfloat16", "float16", interpreted=False))
def test_half_precision_on_random_checkpoints(checkpoint, family, options):
    tokens, ours = our_logprobs(checkpoint(family), random_tokens(0, 1200), 60, options)
    assert_no_worse_than_transformers(checkpoint(family), tokens, ours, options)


@pytest.mark.parametrize("options", cases("bfloat16", "float32", interpreted=False))
def test_wider_model_with_every_bias(tmp_path, options):
    sizes = {"hidden_size": 1024, "intermediate_size": 2824, "num_attention_heads": 8, "head_dim": 80}
    save_random_model(tmp_path, "Llama", attention_bias=True, mlp_bias=True, vocab_size=9001, **sizes)
    tokens, ours = our_logprobs(tmp_path, random_tokens(0, 600), 20, options)
    check = assert_close_in_float32 if options["dtype"] == "float32" else assert_no_worse_than_transformers
    check(tmp_path, tokens, ours, options)


@pytest.mark.parametrize("options", [case for case in cases("float16", "float32") if is_interpreted(case.values[0])])
def test_interpreted_triton(tmp_path, options):
    family = {"float16": "Qwen2", "float32": "Qwen3"}[options["dtype"]]
    sizes = {"hidden_size": 144, "intermediate_size": 40, "num_attention_heads": 3, "num_key_value_heads": 1}
    save_random_model(tmp_path, family, head_dim=48, vocab_size=203, **sizes)
    tokens, ours = our_logprobs(tmp_path, random_tokens(0, 140, 203), 3, options)
    check = assert_close_in_float32 if options["dtype"] == "float32" else assert_no_worse_than_transformers
    check(tmp_path, tokens, ours, options)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_real_weights(dtype):
    options = {**CPU, "dtype": dtype}
    folder = download(SMOLLM, None, ["*.json", "model.safetensors"])
    prompt = AutoTokenizer.from_pretrained(folder).encode(Path(__file__).read_text())[:560]
    tokens, ours = our_logprobs(folder, prompt, 40, options)
    assert len(ours) == 599
    check = assert_close_in_float32 if options["dtype"] == "float32" else assert_no_worse_than_transformers
    check(folder, tokens, ours, options)
