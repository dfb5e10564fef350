"""From `config.json` to a `ModelSpec`, refusing by name whatever the decoder would otherwise get silently wrong."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct, structs

from ekiden.core.config import Positive
from ekiden.core.errors import StartupError
from ekiden.core.spec.families import FAMILIES, Family
from ekiden.core.spec.model import Experts, ModelSpec
from ekiden.core.spec.quantization import parse_quantization
from ekiden.core.spec.rope import Factor, parse_rope

FULL, SLIDING = "full_attention", "sliding_attention"
ACTIVATIONS: dict[str, Literal["silu", "gelu_tanh"]] = {"silu": "silu", "gelu_pytorch_tanh": "gelu_tanh"}
Count = Annotated[int, Meta(ge=1, le=1024)]


class _Config(Struct):
    vocab_size: Positive
    hidden_size: Positive
    intermediate_size: Positive
    num_hidden_layers: Count
    num_attention_heads: Positive
    max_position_embeddings: Positive
    num_key_value_heads: Positive | None = None
    head_dim: Positive | None = None
    query_pre_attn_scalar: Factor | None = None
    rms_norm_eps: float = 1e-6
    tie_word_embeddings: bool = False
    attention_bias: bool | None = None
    mlp_bias: bool | None = None
    dtype: str | None = None
    torch_dtype: str | None = None
    layer_types: list[str] | None = None
    use_sliding_window: bool = True
    sliding_window: Annotated[int, Meta(ge=0)] | None = None
    max_window_layers: int = 28
    sliding_window_pattern: Positive = 6
    quantization_config: dict[str, Any] | None = None


class _Experts(Struct):
    num_experts: Count
    num_experts_per_tok: Count
    num_local_experts: Count | None = None  # the name that transformers 5 saves
    moe_intermediate_size: Positive | None = None
    norm_topk_prob: bool = False
    decoder_sparse_step: Positive = 1
    mlp_only_layers: set[int] | None = None


def parse_spec(values: Mapping[str, Any], modelopt: Mapping[str, Any] | None = None) -> ModelSpec:
    """`modelopt` is what `quantization.MODELOPT_FILE` holds, if there is one."""
    try:
        return _parse(values, modelopt)
    except msgspec.ValidationError as error:
        raise StartupError(f"config.json: {error}") from None


def _parse(values: Mapping[str, Any], modelopt: Mapping[str, Any] | None) -> ModelSpec:
    architectures = msgspec.convert(values.get("architectures") or [], list[str])
    architecture = next((name for name in architectures if name in FAMILIES), None)
    if architecture is None:
        found = ", ".join(architectures) or values.get("model_type")
        raise StartupError(f"architecture {found!r} is not supported; Ekiden runs {', '.join(FAMILIES)}")
    family = FAMILIES[architecture]
    values = {**family.defaults, **_text_model(values), **family.fixed}
    config = msgspec.convert(values, _Config)
    published = parse_quantization(config.quantization_config, modelopt)
    _refuse_lacking_features(values, family)
    layer_types = _layer_types(config, family)
    ropes = {kind: parse_rope(values, kind) for kind in set(layer_types)}
    head_dim = config.head_dim or config.hidden_size // config.num_attention_heads
    spec = ModelSpec(
        architecture=architecture,
        dtype=config.dtype or config.torch_dtype or "float32",
        vocab_size=config.vocab_size,
        context_length=max(config.max_position_embeddings, *(rope.extended_context for rope in ropes.values())),
        layers=config.num_hidden_layers,
        hidden_size=config.hidden_size,
        mlp_size=config.intermediate_size,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads or config.num_attention_heads,
        head_dim=head_dim,
        norm_eps=config.rms_norm_eps,
        ropes=tuple(ropes[kind] for kind in layer_types),
        windows=tuple(config.sliding_window if kind == SLIDING else None for kind in layer_types),
        attention_scale=(config.query_pre_attn_scalar or max(head_dim, 1)) ** -0.5,
        tied_head=config.tie_word_embeddings,
        qkv_bias=family.qkv_bias or bool(config.attention_bias),
        out_bias=bool(config.attention_bias),
        mlp_bias=bool(config.mlp_bias),
        qk_norm=family.qk_norm,
        activation=_activation(values, family),
        embedding_scale=config.hidden_size**0.5 if family.gemma else 1.0,
        branch_norms=family.gemma,
        norm_offset=float(family.gemma),
        experts=_experts(msgspec.convert(values, _Experts), config) if family.has_experts else None,
        fp8_cache=published.fp8_cache,
    )
    _refuse_odd_shapes(spec)
    modules = (module for linear in spec.layer_linears if not linear.only_whole for module in linear.modules())
    return structs.replace(spec, quantization=published.of_modules(modules, family.rename))


def _text_model(values: Mapping[str, Any]) -> Mapping[str, Any]:
    """A multimodal checkpoint describes its text model apart, except for how it is stored."""
    if values.get("model_type") != "gemma3":
        return values
    outer = ("dtype", "torch_dtype", "quantization_config", "tie_word_embeddings")
    text = msgspec.convert(values.get("text_config") or {}, dict[str, Any])
    return text | {key: values[key] for key in outer if values.get(key) is not None}


def _layer_types(config: _Config, family: Family) -> list[str]:
    has_window = bool(config.use_sliding_window and config.sliding_window)

    def slides(layer: int) -> bool:
        if family.sliding_layers == "pattern":
            return (layer + 1) % config.sliding_window_pattern > 0
        return has_window and (family.sliding_layers == "all" or layer >= config.max_window_layers)

    implied = [SLIDING if slides(layer) else FULL for layer in range(config.num_hidden_layers)]
    kinds = config.layer_types or implied
    if len(kinds) != len(implied):
        raise StartupError(f"config.json: layer_types names {len(kinds)} layers, and there are {len(implied)}")
    if unknown := [kind for kind in kinds if kind not in (FULL, SLIDING)]:
        raise StartupError(f"layer type {unknown[0]!r} is not supported; Ekiden has {FULL!r} and {SLIDING!r}")
    if SLIDING in kinds and not has_window:
        raise StartupError(f"config.json: there are layers of type {SLIDING!r}, but no sliding_window is in use")
    if kinds != implied and not family.reads_layer_types:
        raise StartupError(f"config.json: layer_types contradicts sliding_window, which {family.model_type} goes by")
    return kinds


def _activation(values: Mapping[str, Any], family: Family) -> Literal["silu", "gelu_tanh"]:
    name = msgspec.convert(values.get(family.activation_key, "silu"), str)
    if name not in ACTIVATIONS:
        raise StartupError(f"activation {name!r} is not supported; Ekiden has {' and '.join(map(repr, ACTIVATIONS))}")
    return ACTIVATIONS[name]


def _experts(given: _Experts, config: _Config) -> Experts | None:
    count = given.num_local_experts or given.num_experts
    active, step = given.num_experts_per_tok, given.decoder_sparse_step
    if active > count:
        raise StartupError(f"config.json: num_experts_per_tok is {active}, but there are {count} experts")
    layers = tuple(x for x in range(step - 1, config.num_hidden_layers, step) if x not in (given.mlp_only_layers or ()))
    size = given.moe_intermediate_size or config.intermediate_size
    return Experts(count, active, size, given.norm_topk_prob, layers) if layers else None


def _refuse_lacking_features(values: Mapping[str, Any], family: Family) -> None:
    # Transformers goes by the type, not by the architecture.
    if (model_type := values.get("model_type")) not in (None, family.model_type):
        raise StartupError(f"model type {model_type!r} is not supported; expected {family.model_type!r}")
    if values.get("is_causal") is False:
        raise StartupError("'is_causal: false' is not supported")
    for key in ("attn_logit_softcapping", "final_logit_softcapping", "use_bidirectional_attention"):
        if values.get(key):
            raise StartupError(f"{key!r} is not supported")


def _refuse_odd_shapes(spec: ModelSpec) -> None:
    if spec.heads % spec.kv_heads:
        raise StartupError(f"config.json: {spec.heads} attention heads cannot share {spec.kv_heads} KV heads evenly")
    for name, size, multiple in (
        ("hidden_size", spec.hidden_size, 8),
        ("intermediate_size", spec.mlp_size, 8),
        ("moe_intermediate_size", spec.experts.size if spec.experts else spec.mlp_size, 8),
        ("head_dim", spec.head_dim, 16),
    ):
        if size % multiple or not size:
            raise StartupError(f"config.json: {name} is {size}; the kernels need a multiple of {multiple}")
    if spec.head_dim > 256:
        raise StartupError(f"config.json: head_dim is {spec.head_dim}; the kernels take at most 256")
