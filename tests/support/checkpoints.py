"""Small random checkpoints, written by transformers so that their layout is the real one."""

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
}


def random_model(family, **changes):
    """A float32 model in which every bias and norm weight matters, and whose distributions are far from flat."""
    config = getattr(transformers, f"{family}Config")(**{**_SHARED, **FAMILIES[family], **changes})
    model = getattr(transformers, f"{family}ForCausalLM")(config).eval()
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        mean, deviation = (1.0, 0.2) if "norm" in name else (0.0, 1.5 * parameter.shape[-1] ** -0.5)
        # Values that bfloat16 holds exactly, so that every dtype loads the same model.
        parameter.data = parameter.data.normal_(mean, deviation, generator=generator).bfloat16().float()
    return model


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
