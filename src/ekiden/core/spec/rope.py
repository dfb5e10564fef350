"""Rotary embeddings, in the spellings of transformers 4 and 5."""

import math
from collections.abc import Mapping
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from ekiden.core.config import Positive
from ekiden.core.errors import StartupError

Factor = Annotated[float, Meta(gt=0, le=1e30)]


class LinearScaling(Struct, frozen=True, tag=True):
    factor: Factor


class Llama3Scaling(Struct, frozen=True, tag=True):
    factor: Factor
    low_freq_factor: Factor
    high_freq_factor: Factor
    original_max_position_embeddings: Positive


class YarnScaling(Struct, frozen=True, tag=True):
    factor: Annotated[float, Meta(gt=0, le=2**20)]
    original_max_position_embeddings: Positive
    attention_factor: Factor | None = None
    mscale: Annotated[float, Meta(ge=0)] = 0.0
    mscale_all_dim: Annotated[float, Meta(ge=0)] = 0.0
    beta_fast: Factor = 32.0
    beta_slow: Factor = 1.0
    truncate: bool = True

    @property
    def amplitude(self) -> float:
        """Of the cosines and sines."""
        growth = 0.1 * math.log(max(self.factor, 1))
        if self.mscale and self.mscale_all_dim:
            return self.attention_factor or (1 + growth * self.mscale) / (1 + growth * self.mscale_all_dim)
        return self.attention_factor or 1 + growth


Scaling = LinearScaling | Llama3Scaling | YarnScaling
_SCALINGS: dict[str, type[Scaling]] = {"linear": LinearScaling, "llama3": Llama3Scaling, "yarn": YarnScaling}


class Rope(Struct, frozen=True):
    theta: Annotated[float, Meta(gt=1, le=1e30)]
    scaling: Scaling | None = None

    @property
    def extended_context(self) -> int:
        """The length that YaRN is set up for. Its users add it to a config and leave the stated length as it was."""
        yarn = self.scaling
        return int(yarn.factor * yarn.original_max_position_embeddings) if isinstance(yarn, YarnScaling) else 0


class _Config(Struct):
    max_position_embeddings: Positive
    original_max_position_embeddings: Positive | None = None
    partial_rotary_factor: float | None = None
    rope_theta: float = 10000.0
    rope_local_base_freq: float | None = None
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, Any] | None = None


def parse_rope(values: Mapping[str, Any], layer_type: str) -> Rope:
    config = msgspec.convert(values, _Config)
    given = {key: value for key, value in _parameters(config, layer_type).items() if value is not None}
    kind = msgspec.convert(given.pop("rope_type", None) or given.get("type") or "default", str)
    given.pop("type", None)
    if kind != "default" and kind not in _SCALINGS:
        raise StartupError(f"RoPE type {kind!r} is not supported; Ekiden has default, {', '.join(_SCALINGS)}")
    if given.get("partial_rotary_factor", config.partial_rotary_factor) not in (None, 1):
        raise StartupError("'partial_rotary_factor' is not supported")
    key = "original_max_position_embeddings"
    original = config.original_max_position_embeddings or given.get(key, config.max_position_embeddings)
    given[key] = msgspec.convert(original, Positive)
    if kind == "yarn":
        given.setdefault("factor", config.max_position_embeddings / given[key])
    rope = msgspec.convert({"theta": given.get("rope_theta")}, Rope)
    return rope if kind == "default" else Rope(rope.theta, msgspec.convert(given, _SCALINGS[kind]))


def _parameters(config: _Config, layer_type: str) -> dict[str, Any]:
    own_base = config.rope_local_base_freq if layer_type == "sliding_attention" else None
    # Layers with a base of their own are not scaled with the rest.
    shared = {} if own_base else config.rope_scaling or config.rope_parameters or {}
    by_type = config.rope_parameters or {}
    if any(isinstance(value, dict) for value in by_type.values()):
        if not isinstance(by_type.get(layer_type), dict):
            raise StartupError(f"config.json: rope_parameters lacks {layer_type!r}")
        shared = by_type[layer_type] | ({} if own_base else config.rope_scaling or {})
    return {"rope_theta": own_base or config.rope_theta, **shared}
