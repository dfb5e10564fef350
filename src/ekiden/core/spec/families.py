"""The architectures, each as its departures from the plain decoder."""

import re
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple


class Family(NamedTuple):
    model_type: str
    defaults: Mapping[str, Any]  # what transformers assumes where config.json is silent
    fixed: Mapping[str, Any]  # what it assumes whatever the file says
    qkv_bias: bool = False  # even without `attention_bias`
    qk_norm: bool = False
    # Which layers have a window if `layer_types` does not say: all, those from `max_window_layers` on, or all but
    # every `sliding_window_pattern`th.
    sliding_layers: Literal["all", "last", "pattern"] = "all"
    reads_layer_types: bool = True
    has_experts: bool = False
    activation_key: str = "hidden_act"
    # Norms also follow attention and the MLP, norm weights are stored less 1, and embeddings are scaled.
    gemma: bool = False
    # Patterns in stored names, and what the decoder calls them.
    renames: Mapping[str, str] = {}
    # The start of names that belong to no text model.
    skipped: tuple[str, ...] = ()

    def rename(self, name: str) -> str:
        for pattern, replacement in self.renames.items():
            name = re.sub(pattern, replacement, name)
        return name


_NO_MLP_BIAS = {"mlp_bias": False}
_NO_BIAS = {"attention_bias": False, "mlp_bias": False}
_QWEN = {"max_position_embeddings": 32768, "use_sliding_window": False, "sliding_window": 4096}
_MISTRAL = {"max_position_embeddings": 131072, "num_key_value_heads": 8}

_GEMMA3 = Family(
    "gemma3_text",
    defaults={
        "vocab_size": 262208,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "hidden_activation": "gelu_pytorch_tanh",
        "max_position_embeddings": 131072,
        "tie_word_embeddings": True,
        "query_pre_attn_scalar": 256,
        "sliding_window": 4096,
        "rope_theta": 1e6,
        "rope_local_base_freq": 1e4,
    },
    fixed={**_NO_MLP_BIAS, "use_sliding_window": True},
    qk_norm=True,
    sliding_layers="pattern",
    activation_key="hidden_activation",
    gemma=True,
    renames={r"^(model\.)?language_model\.(model\.)?": "model.", r"^model\.lm_head": "lm_head"},
    skipped=("vision_tower.", "multi_modal_projector.", "model.vision_tower.", "model.multi_modal_projector."),
)

FAMILIES = {
    "LlamaForCausalLM": Family("llama", {"max_position_embeddings": 2048}, {"sliding_window": None}),
    "MistralForCausalLM": Family("mistral", {**_MISTRAL, "sliding_window": 4096}, _NO_BIAS),
    "MixtralForCausalLM": Family(
        "mixtral",
        defaults={**_MISTRAL, "rope_theta": 1e6, "rms_norm_eps": 1e-5, "num_experts": 8, "num_experts_per_tok": 2},
        fixed={**_NO_BIAS, "norm_topk_prob": True, "moe_intermediate_size": None},
        reads_layer_types=False,
        has_experts=True,
        renames={
            r"\.block_sparse_moe\b": ".mlp",
            r"\.w1\b": ".gate_proj",
            r"\.w3\b": ".up_proj",
            r"\.w2\b": ".down_proj",
        },
    ),
    "Qwen2ForCausalLM": Family("qwen2", _QWEN, _NO_BIAS, qkv_bias=True, sliding_layers="last"),
    "Qwen3ForCausalLM": Family("qwen3", {**_QWEN, "head_dim": 128}, _NO_MLP_BIAS, qk_norm=True, sliding_layers="last"),
    "Qwen3MoeForCausalLM": Family(
        "qwen3_moe",
        defaults={
            **_QWEN,
            "num_key_value_heads": 4,
            "num_experts": 128,
            "num_experts_per_tok": 8,
            "moe_intermediate_size": 768,
        },
        fixed=_NO_MLP_BIAS,
        qk_norm=True,
        reads_layer_types=False,
        has_experts=True,
    ),
    "Gemma3ForCausalLM": _GEMMA3,
    "Gemma3ForConditionalGeneration": _GEMMA3,
}
