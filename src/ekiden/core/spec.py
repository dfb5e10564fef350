"""What a checkpoint's `config.json` says about its decoder."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
from msgspec import Meta, Struct

from ekiden.core.config import Positive
from ekiden.core.errors import StartupError
from ekiden.core.layout import Window


class Family(NamedTuple):
    """How an architecture departs from the plain decoder. A bias is fixed, or named by the key that turns it on."""

    model_type: str
    qkv_bias: bool | str = "attention_bias"
    out_bias: bool | str = "attention_bias"
    mlp_bias: bool | str = False
    qk_norm: bool = False
    # What transformers assumes when the file is silent.
    default_head_dim: int | None = None
    default_context: int = 32768


FAMILIES = {
    "LlamaForCausalLM": Family("llama", mlp_bias="mlp_bias", default_context=2048),
    "Qwen2ForCausalLM": Family("qwen2", qkv_bias=True, out_bias=False),
    "Qwen3ForCausalLM": Family("qwen3", qk_norm=True, default_head_dim=128),
}


class Llama3Scaling(Struct, frozen=True):
    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_max_position_embeddings: Positive


class Rope(Struct, frozen=True):
    theta: float
    llama3: Llama3Scaling | None = None


class Experts(Struct, frozen=True):
    count: int
    active: int  # for each token
    size: int  # of an expert's hidden layer
    normalize: bool  # whether the active experts' weights are scaled to sum to 1
    layers: tuple[int, ...]  # that have experts in place of the MLP


class ModelSpec(Struct, frozen=True, kw_only=True):
    architecture: str
    dtype: str
    vocab_size: int
    context_length: int
    layers: int
    hidden_size: int
    mlp_size: int
    heads: int
    kv_heads: int
    head_dim: int
    norm_eps: float
    ropes: tuple[Rope, ...]  # by layer
    windows: tuple[Window, ...]  # by layer
    attention_scale: float  # of the scores
    tied_head: bool
    qkv_bias: bool
    out_bias: bool
    mlp_bias: bool
    qk_norm: bool
    activation: Literal["silu", "gelu_tanh"] = "silu"
    embedding_scale: float = 1.0
    experts: Experts | None = None

    @property
    def qkv_size(self) -> int:
        return (self.heads + 2 * self.kv_heads) * self.head_dim

    @property
    def layer_weights(self) -> int:
        """Matrix elements in all layers together: each is read once a step and multiplied once a token."""
        return self.layers * self.hidden_size * (self.qkv_size + self.heads * self.head_dim + 3 * self.mlp_size)

    @property
    def head_weights(self) -> int:
        return self.vocab_size * self.hidden_size

    @property
    def kv_elements_per_token(self) -> int:
        return self.layers * 2 * self.kv_heads * self.head_dim


class _Config(Struct):
    vocab_size: Positive
    hidden_size: Positive
    intermediate_size: Positive
    num_hidden_layers: Positive
    num_attention_heads: Positive
    num_key_value_heads: Positive | None = None
    head_dim: Positive | None = None
    max_position_embeddings: Positive | None = None
    rms_norm_eps: float = 1e-6
    tie_word_embeddings: bool = False
    model_type: str | None = None
    is_causal: bool | None = None
    original_max_position_embeddings: Positive | None = None
    hidden_act: str = "silu"
    dtype: str | None = None
    torch_dtype: str | None = None
    rope_theta: float = 10000.0
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, Any] | None = None
    layer_types: list[str] | None = None
    use_sliding_window: bool = False
    sliding_window: int | None = 4096
    max_window_layers: int = 28
    quantization_config: dict[str, Any] | None = None


class _RopeByLayerType(Struct):
    full_attention: dict[str, Any]


def parse_spec(values: Mapping[str, Any]) -> ModelSpec:
    """Read `config.json`, refusing by name whatever the decoder would otherwise get silently wrong."""
    try:
        architectures = msgspec.convert(values.get("architectures") or [], list[str])
        architecture = next((name for name in architectures if name in FAMILIES), None)
        if architecture is None:
            found = ", ".join(architectures) or values.get("model_type")
            raise StartupError(f"architecture {found!r} is not supported; Ekiden runs {', '.join(FAMILIES)}")
        config = msgspec.convert(values, _Config)
        rope = _parse_rope(config)
    except msgspec.ValidationError as error:
        raise StartupError(f"config.json: {error}") from None
    family = FAMILIES[architecture]
    _refuse_lacking_features(config, family)

    def switch(rule: bool | str) -> bool:
        return rule if isinstance(rule, bool) else bool(values.get(rule))

    head_dim = config.head_dim or family.default_head_dim or config.hidden_size // config.num_attention_heads
    spec = ModelSpec(
        architecture=architecture,
        dtype=config.dtype or config.torch_dtype or "float32",
        vocab_size=config.vocab_size,
        context_length=config.max_position_embeddings or family.default_context,
        layers=config.num_hidden_layers,
        hidden_size=config.hidden_size,
        mlp_size=config.intermediate_size,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads or config.num_attention_heads,
        head_dim=head_dim,
        norm_eps=config.rms_norm_eps,
        ropes=(rope,) * config.num_hidden_layers,
        windows=(None,) * config.num_hidden_layers,
        attention_scale=max(head_dim, 1) ** -0.5,
        tied_head=config.tie_word_embeddings,
        qkv_bias=switch(family.qkv_bias),
        out_bias=switch(family.out_bias),
        mlp_bias=switch(family.mlp_bias),
        qk_norm=family.qk_norm,
    )
    _refuse_odd_shapes(spec)
    return spec


def _parse_rope(config: _Config) -> Rope:
    parameters = config.rope_scaling or config.rope_parameters or {}
    if any(isinstance(value, dict) for value in parameters.values()):
        parameters = msgspec.convert(parameters, _RopeByLayerType).full_attention
    theta = msgspec.convert(parameters.get("rope_theta", config.rope_theta), Annotated[float, Meta(gt=0)])
    kind = parameters.get("rope_type") or parameters.get("type") or "default"
    if kind not in ("default", "llama3"):
        raise StartupError(f"RoPE type {kind!r} is not supported; Ekiden has 'default' and 'llama3'")
    if config.original_max_position_embeddings:
        parameters = {**parameters, "original_max_position_embeddings": config.original_max_position_embeddings}
    return Rope(theta, msgspec.convert(parameters, Llama3Scaling) if kind == "llama3" else None)


def _refuse_lacking_features(config: _Config, family: Family) -> None:
    # Transformers goes by the type, not by the architecture.
    if config.model_type not in (None, family.model_type):
        raise StartupError(f"model type {config.model_type!r} is not supported; expected {family.model_type!r}")
    if config.is_causal is False:
        raise StartupError("'is_causal: false' is not supported")
    if config.quantization_config:
        raise StartupError(f"quantization {config.quantization_config.get('quant_method')!r} is not supported")
    if config.hidden_act != "silu":
        raise StartupError(f"activation {config.hidden_act!r} is not supported; Ekiden has 'silu'")
    windowed = config.use_sliding_window and config.sliding_window
    implied = ["sliding_attention"] if windowed and config.max_window_layers < config.num_hidden_layers else []
    for kind in config.layer_types or implied:
        if kind != "full_attention":
            raise StartupError(f"layer type {kind!r} is not supported; Ekiden has 'full_attention'")


def _refuse_odd_shapes(spec: ModelSpec) -> None:
    if spec.heads % spec.kv_heads:
        raise StartupError(f"config.json: {spec.heads} attention heads cannot share {spec.kv_heads} KV heads evenly")
    for name, size, multiple in (
        ("hidden_size", spec.hidden_size, 8),
        ("intermediate_size", spec.mlp_size, 8),
        ("head_dim", spec.head_dim, 16),
    ):
        if size % multiple or not size:
            raise StartupError(f"config.json: {name} is {size}; the kernels need a multiple of {multiple}")
    if spec.head_dim > 256:
        raise StartupError(f"config.json: head_dim is {spec.head_dim}; the kernels take at most 256")
