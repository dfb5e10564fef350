"""Variants of one small checkpoint: each either matches transformers or is refused by name."""

import json

import pytest
import torch
from safetensors.torch import save_file

from tests.model.helpers import assert_matches, assert_refused, edit_tensors, our_logprobs
from tests.support.checkpoints import LLAMA3_ROPE, edit_json, random_model, save_random_model
from tests.support.driver import random_tokens

INDEX = "model.safetensors.index.json"


@pytest.fixture
def sharded(tmp_path):
    save_random_model(tmp_path, "Llama", max_shard_size="300KB")
    return tmp_path, json.loads((tmp_path / INDEX).read_text())["weight_map"]


SCALING = {key: value for key, value in LLAMA3_ROPE.items() if key not in ("rope_theta", "rope_type")}


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_parameters": LLAMA3_ROPE},
        {"rope_theta": 50000.0, "rope_scaling": {"rope_type": "llama3", **SCALING}},
        {"rope_theta": 50000, "rope_scaling": {"type": "llama3", **SCALING}},
        {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}},
        {"rope_theta": 1e6},
        {"rope_parameters": LLAMA3_ROPE, "original_max_position_embeddings": 64},
        {},
    ],
)
@pytest.mark.slow
def test_rope_in_every_spelling_at_long_positions(copy_of, rope):
    folder = copy_of("Llama")
    edit_json(folder / "config.json", **{"rope_parameters": None, **rope})
    assert_matches(folder, length=3000)


def test_rope_per_layer_type(copy_of):
    folder, unused = copy_of("Qwen3"), {"rope_type": "default", "rope_theta": 10.0}
    edit_json(folder / "config.json", rope_parameters={"sliding_attention": unused, "full_attention": LLAMA3_ROPE})
    # Transformers' Qwen3 reads only the flat form.
    assert_matches(folder, random_model("Qwen3", rope_parameters=LLAMA3_ROPE), length=2000)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rope_parameters": {"rope_type": "longrope"}}, "RoPE type 'longrope'"),
        ({"rope_parameters": None, "rope_scaling": {"type": "dynamic", "factor": 2}}, "RoPE type 'dynamic'"),
        ({"rope_parameters": {"full_attention": {"rope_type": "odd"}}}, "RoPE type 'odd'"),
        ({"rope_parameters": {"sliding_attention": {"rope_theta": 5.0}}}, "full_attention"),
        ({"rope_parameters": {"rope_type": "llama3"}}, "factor"),
        ({"architectures": ["GPT2LMHeadModel"]}, "'GPT2LMHeadModel' is not supported"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization 'awq'"),
        ({"model_type": "granite"}, "model type 'granite'"),
        ({"is_causal": False}, "is_causal"),
        ({"rope_parameters": {"rope_theta": 0}}, "> 1"),
        ({"hidden_act": "gelu"}, "activation 'gelu'"),
        ({"layer_types": ["full_attention", "sliding_attention"]}, "'sliding_attention'"),
        ({"layer_types": ["full_attention", "linear_attention"]}, "layer type 'linear_attention'"),
        ({"hidden_size": None}, "hidden_size"),
        ({"num_key_value_heads": 3}, "cannot share"),
        ({"intermediate_size": 272}, r"gate_proj.weight' has shape \[264, 72\].*\[272, 72\]"),
        ({"num_hidden_layers": 1, "layer_types": None}, "no use for tensor 'model.layers.1."),
        ({"dtype": "float64"}, "'float64' is not supported"),
        ({"vocab_size": 2**30, "hidden_size": 2**20}, "too little memory"),
    ],
)
def test_configs_that_would_give_wrong_results_are_refused(copy_of, changes, message):
    folder = copy_of("Qwen3")
    edit_json(folder / "config.json", **changes)
    assert_refused(folder, message)


@pytest.mark.parametrize("head", ["absent", "equal", "different", "alone"])
def test_tied_embeddings(copy_of, head):
    def store_head(tensors):
        assert "lm_head.weight" not in tensors
        table = tensors["model.embed_tokens.weight"]
        if head != "absent":
            tensors["lm_head.weight"] = -table if head == "different" else table
        if head == "alone":
            del tensors["model.embed_tokens.weight"]

    folder = copy_of("Qwen2")
    edit_tensors(folder / "model.safetensors", store_head)
    assert_matches(folder)


def test_shards_are_chosen_by_the_index(sharded):
    folder, files = sharded
    assert len(set(files.values())) > 2
    save_file({"model.norm.weight": torch.zeros(96)}, folder / "model-00009-of-00009.safetensors")
    save_file({"layers.0.wq": torch.zeros(1)}, folder / "consolidated.safetensors")
    assert_matches(folder, random_model("Llama"))


@pytest.mark.parametrize("damage", ["missing", "truncated"])
def test_a_bad_shard_is_named(sharded, damage):
    folder, files = sharded
    shard = folder / files["model.norm.weight"]
    shard.unlink() if damage == "missing" else shard.write_bytes(shard.read_bytes()[:-100])
    assert_refused(folder, f"cannot read .*{shard.name}")


def test_a_folder_without_weights_is_refused_unless_they_are_dummies(copy_of):
    folder = copy_of("Llama")
    (folder / "model.safetensors").unlink()
    assert_refused(folder, "neither model.safetensors nor")
    assert our_logprobs(folder, random_tokens(0, 9), load_format="dummy").std() > 0.1


DOWN = "model.layers.1.mlp.down_proj"


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda tensors: tensors.pop(f"{DOWN}.weight"), f"lacks tensor '{DOWN}.weight'"),
        (lambda tensors: tensors.pop("lm_head.weight"), "lacks tensor 'lm_head.weight'"),
        (lambda tensors: tensors.update({f"{DOWN}.weight_scale": torch.ones(1)}), f"no use for.*{DOWN}.weight_scale"),
        (lambda tensors: tensors.update({f"{DOWN}.bias": torch.ones(96)}), f"no use for.*{DOWN}.bias"),
        (lambda tensors: tensors.update({f"{DOWN}.weight": torch.ones(96, 200).to(torch.float8_e4m3fn)}), "float8"),
    ],
)
def test_no_tensor_is_missing_or_unused_silently(copy_of, edit, message):
    folder = copy_of("Llama")
    edit_tensors(folder / "model.safetensors", edit)
    assert_refused(folder, message)


def test_stored_rope_frequencies_are_harmless(copy_of):
    folder, name = copy_of("Llama"), "model.layers.0.self_attn.rotary_emb.inv_freq"
    edit_tensors(folder / "model.safetensors", lambda tensors: tensors.update({name: torch.ones(16)}))
    assert_matches(folder, random_model("Llama"))


def test_a_pool_without_room_for_a_page_is_refused(checkpoint):
    assert_refused(checkpoint("Llama"), "too little memory for the KV cache", kv={"free_gpu_memory_fraction": 1e-9})
