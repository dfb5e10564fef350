"""Small random checkpoints, written by transformers so that their layout is the real one."""

import copy
import json

import torch
import transformers

transformers.logging.disable_progress_bar()  # a bar starts a thread that never ends

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"

# Sizes that divide into no tile evenly.
_SHARED = {"vocab_size": 1003, "num_hidden_layers": 2, "max_position_embeddings": 4096, "eos_token_id": 2}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 50000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 256,
}
YARN_ROPE = {"rope_type": "yarn", "rope_theta": 50000.0, "factor": 4.0, "original_max_position_embeddings": 1024}
FAMILIES = {
    "Llama": {
        "hidden_size": 96,
        "intermediate_size": 200,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "head_dim": 32,
        "rope_parameters": LLAMA3_ROPE,
    },
    "Qwen2": {
        "hidden_size": 336,
        "intermediate_size": 136,
        "num_attention_heads": 7,
        "num_key_value_heads": 1,
        "tie_word_embeddings": True,
    },
    "Qwen3": {
        "hidden_size": 72,
        "intermediate_size": 264,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 128,
    },
    # One window for all layers.
    "Mistral": {
        "hidden_size": 104,
        "intermediate_size": 152,
        "num_attention_heads": 6,
        "num_key_value_heads": 3,
        "head_dim": 48,
        "sliding_window": 100,
        "rope_parameters": YARN_ROPE,
    },
    # Three full layers and eight with a window make three groups of four, the first of them padded.
    "Gemma3": {
        "hidden_size": 88,
        "intermediate_size": 120,
        "num_hidden_layers": 11,
        "num_attention_heads": 4,
        "num_key_value_heads": 1,
        "head_dim": 32,
        "query_pre_attn_scalar": 48,
        "sliding_window": 40,
        "layer_types": ["full_attention" if layer % 3 == 2 else "sliding_attention" for layer in range(11)],
        "rope_parameters": {
            "full_attention": {"rope_type": "linear", "rope_theta": 1e6, "factor": 8.0},
            "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
        },
    },
    # The middle layer has a plain MLP.
    "Qwen3Moe": {
        "hidden_size": 136,
        "intermediate_size": 104,
        "num_hidden_layers": 3,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 32,
        "num_experts": 11,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 152,
        "mlp_only_layers": [1],
    },
    "Mixtral": {
        "hidden_size": 96,
        "intermediate_size": 72,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "num_local_experts": 5,
        "num_experts_per_tok": 2,
    },
}


def family_config(family, **changes):
    name = "Gemma3TextConfig" if family == "Gemma3" else f"{family}Config"
    return getattr(transformers, name)(**copy.deepcopy({**_SHARED, **FAMILIES[family], **changes}))


def random_model(family, **changes):
    """A float32 model in which every bias and norm weight matters, and whose distributions are far from flat."""
    return randomize(getattr(transformers, f"{family}ForCausalLM")(family_config(family, **changes)))


def randomize(model):
    generator, norm_mean = torch.Generator().manual_seed(0), 0.0 if "gemma" in model.config.model_type else 1.0
    for name, parameter in model.eval().named_parameters():
        mean, deviation = (norm_mean, 0.2) if "norm" in name else (0.0, 1.5 * parameter.shape[-1] ** -0.5)
        # Values that bfloat16 holds exactly, so that every dtype loads the same model.
        parameter.data = parameter.data.normal_(mean, deviation, generator=generator).bfloat16().float()
    if experts := getattr(model.config, "num_local_experts", None):
        _keep_routers_from_ties(model, experts, generator)
    return model


@torch.no_grad()
def _keep_routers_from_ties(model, experts, generator):
    """Near a tie, any rounding sends a token to another expert, and that error would drown all others.

    So each token carries evenly spaced marks in a few channels that no layer writes, and routers read mostly those.
    """
    channels = slice(37, 37 + experts)
    for name, parameter in model.named_parameters():
        if "embed_tokens" in name:
            ranks = torch.rand(len(parameter), experts, generator=generator).argsort(1)
            parameter[:, channels] = (ranks - experts // 2) / 16
        elif "o_proj.weight" in name or "down_proj" in name:
            parameter[..., channels, :] = 0
        elif "post_attention_layernorm" in name:
            parameter[channels] = 1
        elif name.endswith(".gate.weight"):
            parameter /= 64
            parameter[:, channels] = 16 * torch.eye(experts)[torch.randperm(experts, generator=generator)]


def save_random_model(folder, family, max_shard_size="1GB", **changes):
    random_model(family, **changes).save_pretrained(folder, max_shard_size=max_shard_size)
    return folder


def edit_json(path, **changes):
    """Set keys in a JSON file; None removes one."""
    values = {**json.loads(path.read_text()), **changes}
    path.write_text(json.dumps({key: value for key, value in values.items() if changes.get(key, 0) is not None}))


def logprobs_of(model, tokens):
    """What a transformers model gives each token after the first."""
    ids = torch.tensor([tokens], device=model.device)
    with torch.no_grad():
        return model(ids).logits[0, :-1].float().log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0].cpu()
