"""What each family's config.json and tensor names can vary in, against transformers."""

import json

import msgspec
import pytest
import torch
import transformers
from safetensors.torch import load_file

from ekiden.core.errors import StartupError
from ekiden.core.spec import ModelSpec, parse_spec
from ekiden.worker.model.rope import rotation_table
from tests.model.helpers import assert_matches, assert_refused, edit_tensors
from tests.support.checkpoints import YARN_ROPE, edit_json, family_config, random_model, randomize, save_random_model

slow = pytest.mark.slow
SIZES = {"vocab_size": 64, "hidden_size": 256, "intermediate_size": 64, "num_hidden_layers": 30}
GEMMA_4B = {
    "architectures": ["Gemma3ForConditionalGeneration"],
    "model_type": "gemma3",
    "torch_dtype": "bfloat16",
    "text_config": {
        "model_type": "gemma3_text",
        "hidden_size": 2560,
        "intermediate_size": 10240,
        "num_hidden_layers": 34,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        "sliding_window": 1024,
    },
}


def spec_of(family, **changes):
    return parse_spec(family_config(family).to_dict() | {"architectures": [f"{family}ForCausalLM"], **changes})


def sparse(family, model_type, **keys):
    heads = {"num_attention_heads": 8} | ({"num_key_value_heads": 8} if model_type in ("qwen2", "qwen3") else {})
    return {"architectures": [f"{family}ForCausalLM"], "model_type": model_type, **SIZES, **heads, **keys}


@slow
@pytest.mark.parametrize(
    "config",
    [
        GEMMA_4B,
        sparse("Gemma3", "gemma3_text"),
        sparse("Gemma3", "gemma3_text", sliding_window_pattern=4, rope_local_base_freq=500, rope_theta=7000),
        sparse("Llama", "llama", sliding_window=9),
        sparse("Mistral", "mistral"),
        sparse("Mistral", "mistral", sliding_window=None),
        sparse("Mixtral", "mixtral"),
        sparse("Qwen2", "qwen2", sliding_window=9, max_window_layers=3),
        sparse("Qwen2", "qwen2", use_sliding_window=True),
        sparse("Qwen3", "qwen3", use_sliding_window=True, sliding_window=9, max_window_layers=3),
        sparse("Qwen3Moe", "qwen3_moe"),
    ],
)
def test_a_sparse_config_means_what_transformers_spells_out(config):
    spelled_out = transformers.AutoConfig.for_model(**json.loads(json.dumps(config))).to_dict()
    spec = parse_spec(config)
    assert spec == parse_spec(spelled_out)
    assert msgspec.json.decode(msgspec.json.encode(spec), type=ModelSpec) == spec


@slow
@pytest.mark.parametrize(
    ("family", "changes", "windows"),
    [
        ("Qwen2", {"use_sliding_window": True, "sliding_window": 40, "max_window_layers": 1}, (None, 40)),
        (
            "Qwen3",
            {"use_sliding_window": True, "sliding_window": 7, "layer_types": ["sliding_attention", "full_attention"]},
            (7, None),
        ),
        ("Qwen3Moe", {"use_sliding_window": True, "sliding_window": 40, "norm_topk_prob": True}, (40,) * 3),
        ("Qwen3Moe", {"decoder_sparse_step": 2, "mlp_only_layers": []}, (None,) * 3),
        ("Mixtral", {"sliding_window": 100, "num_experts_per_tok": 5}, (100, 100)),
    ],
)
def test_variants(tmp_path, family, changes, windows):
    save_random_model(tmp_path, family, **changes)
    assert parse_spec(json.loads((tmp_path / "config.json").read_text())).windows == windows
    assert_matches(tmp_path, length=200)


@slow
def test_the_option_overrides_the_models_windows(checkpoint):
    kinds = ["sliding_attention", "full_attention"]
    windowed = random_model("Qwen3", use_sliding_window=True, sliding_window=40, layer_types=kinds)
    assert_matches(checkpoint("Qwen3"), windowed, length=200, kv={"max_attention_window": [40, 10**6]})


@slow
@pytest.mark.parametrize("family", ["Qwen3Moe", "Mixtral"])
def test_experts_fused_into_one_tensor(tmp_path, family):
    model = random_model(family)
    model.save_pretrained(tmp_path, save_original_format=False)
    assert "model.layers.0.mlp.experts.gate_up_proj" in load_file(tmp_path / "model.safetensors")
    assert_matches(tmp_path, model)


@slow
@pytest.mark.parametrize("original_format", [True, False])
def test_the_text_model_of_a_multimodal_gemma(tmp_path, original_format):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    text = family_config("Gemma3", num_hidden_layers=2, layer_types=["sliding_attention", "full_attention"])
    config = transformers.Gemma3Config(text_config=text, vision_config=vision)
    model = randomize(transformers.Gemma3ForConditionalGeneration(config))
    model.save_pretrained(tmp_path, save_original_format=original_format)
    assert any("vision_tower" in name for name in load_file(tmp_path / "model.safetensors"))
    assert_matches(tmp_path, model, length=100)


@slow
@pytest.mark.parametrize(
    ("body", "head"), [("language_model.model.", "language_model.lm_head"), ("model.language_model.", "lm_head")]
)
def test_gemma_layouts_with_a_stored_head(tmp_path, body, head):
    def rename(tensors):
        for name in list(tensors):
            tensors[name.replace("model.", body).replace("lm_head", head)] = tensors.pop(name)

    model = random_model("Gemma3", num_hidden_layers=1, layer_types=["full_attention"], tie_word_embeddings=False)
    model.save_pretrained(tmp_path)
    edit_tensors(tmp_path / "model.safetensors", rename)
    assert_matches(tmp_path, model)
    edit_tensors(tmp_path / "model.safetensors", lambda tensors: tensors.update({"model.norm.weight": torch.ones(88)}))
    assert_refused(tmp_path, "one tensor as both")


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "linear", "rope_theta": 1e4, "factor": 3.0},
        YARN_ROPE,
        YARN_ROPE | {"attention_factor": 0.8, "beta_fast": 8, "beta_slow": 2},
        YARN_ROPE | {"mscale": 1.5, "mscale_all_dim": 0.7, "truncate": False},
        YARN_ROPE | {"mscale": 1.5, "beta_fast": 4, "beta_slow": 4, "truncate": False},
        YARN_ROPE | {"rope_theta": 3.0},
        {"type": "yarn", "rope_theta": 1e6, "factor": 2.0},
    ],
)
def test_rotation_tables(rope):
    config = family_config("Llama", rope_parameters=rope)
    positions = torch.arange(2000)
    cos, sin = transformers.models.llama.modeling_llama.LlamaRotaryEmbedding(config)(torch.ones(1), positions[None])
    ours = rotation_table(spec_of("Llama", rope_parameters=rope).ropes[0], 32, len(positions), torch.device("cpu"))
    torch.testing.assert_close(ours, torch.cat([cos[0, :, :16], sin[0, :, :16]], 1), atol=5e-4, rtol=0)


@pytest.mark.parametrize(
    ("rope", "length"),
    [
        (YARN_ROPE | {"factor": 16.0}, 16384),
        (YARN_ROPE | {"factor": 2.0}, 4096),
        ({"rope_type": "linear", "factor": 8.0}, 4096),
    ],
)
def test_only_yarn_lengthens_the_context(rope, length):
    assert spec_of("Llama", rope_parameters=rope).context_length == length


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("Gemma3", {"final_logit_softcapping": 30.0}, "'final_logit_softcapping' is not"),
        ("Gemma3", {"attn_logit_softcapping": 50.0}, "'attn_logit_softcapping' is not"),
        ("Gemma3", {"use_bidirectional_attention": True}, "'use_bidirectional_attention' is not"),
        ("Gemma3", {"hidden_activation": "gelu"}, "activation 'gelu'"),
        ("Gemma3", {"num_hidden_layers": 12}, "names 11 layers"),
        ("Gemma3", {"num_hidden_layers": 10**9}, "<= 1024"),
        ("Mistral", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("Mistral", {"rope_parameters": YARN_ROPE | {"factor": -1}}, "factor"),
        ("Mixtral", {"num_experts_per_tok": 6}, "there are 5 experts"),
        ("Mixtral", {"sliding_window": 8, "layer_types": ["full_attention"] * 2}, "contradicts"),
        ("Qwen3Moe", {"moe_intermediate_size": 20}, "moe_intermediate_size is 20"),
    ],
)
def test_refusals(family, changes, message):
    with pytest.raises(StartupError, match=message):
        spec_of(family, **changes)


@slow
def test_experts_that_the_config_does_not_count_are_refused(copy_of):
    folder = copy_of("Mixtral")
    edit_json(folder / "config.json", num_local_experts=4)
    assert_refused(folder, r"block_sparse_moe.gate.weight' has shape \[5, 96\]")
