"""How weights are quantized, and the three ways in which published checkpoints say so."""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, NamedTuple, NoReturn

import msgspec
from msgspec import Struct, structs

from ekiden.core.errors import StartupError

BLOCK = 128
# ModelOpt's description, which lies beside config.json.
MODELOPT_FILE = "hf_quant_config.json"


class Quantization(Struct, frozen=True):
    dtype: Literal["fp8", "int8"]
    # The weights that share a scale: a module's, a row's, or a square's with sides of `BLOCK`.
    granularity: Literal["tensor", "channel", "block"]
    static_inputs: bool = False
    at_load: bool = False  # the checkpoint holds whole weights
    whole: frozenset[str] = frozenset()  # modules that are left out

    def rows_per_scale(self, outputs: int) -> int:
        return {"channel": 1, "block": BLOCK, "tensor": outputs}[self.granularity]

    def scales_in(self, inputs: int) -> int:
        """For one row."""
        return -(-inputs // BLOCK) if self.granularity == "block" else 1


class Published(NamedTuple):
    """Modules are given as names, which may hold `*`, or as regular expressions after `re:`."""

    weights: Quantization | None = None
    fp8_cache: bool = False
    ignored: Iterable[str] = ()
    targets: Iterable[str] = ("*",)

    def of_modules(self, modules: Iterable[str], rename: Callable[[str], str]) -> Quantization | None:
        if self.weights is None:
            return None
        ignored, targets = _matcher(map(rename, self.ignored)), _matcher(map(rename, self.targets))
        return structs.replace(self.weights, whole=frozenset(x for x in modules if ignored(x) or not targets(x)))


def parse_quantization(config: Mapping[str, Any] | None, modelopt: Mapping[str, Any] | None) -> Published:
    """From `quantization_config` and the contents of `MODELOPT_FILE`."""
    if modelopt:
        return _parse_modelopt(modelopt)
    if not config:
        return Published()
    method = config.get("quant_method") or config.get("quant_library") or ("quant_algo" in config and "modelopt")
    if method == "fp8":
        return _parse_fp8(msgspec.convert(config, _Fp8))
    if method == "compressed-tensors":
        return _parse_compressed(msgspec.convert(config, _Compressed))
    if method != "modelopt":
        _refuse(repr(method or "without a quant_method"))
    return _parse_modelopt(config)


def _refuse(what: str) -> NoReturn:
    raise StartupError(
        f"quantization {what} is not supported; Ekiden reads FP8 weights and inputs as 'fp8', 'compressed-tensors' "
        "and 'modelopt' store them"
    )


def _matcher(patterns: Iterable[str]) -> Callable[[str], bool]:
    def expression(pattern: str) -> str:
        # A name stands for the modules inside it too, and may leave out those around it.
        name = ".*".join(map(re.escape, pattern.split("*")))
        return pattern[3:] if pattern.startswith("re:") else rf"(.*\.)?{name}(\.|$)"

    try:
        compiled = [re.compile(expression(pattern)) for pattern in patterns]
    except re.error as error:
        raise StartupError(f"quantization_config: bad pattern {error.pattern!r}: {error}") from None
    return lambda module: any(pattern.match(module) for pattern in compiled)


class _Fp8(Struct):
    """Qwen's, DeepSeek's and AutoFP8's."""

    activation_scheme: Literal["dynamic", "static"] = "dynamic"
    fmt: str = "e4m3"
    weight_block_size: list[int] | None = None
    modules_to_not_convert: list[str] | None = None
    ignored_layers: list[str] | None = None
    kv_cache_scheme: Literal["static"] | None = None


def _parse_fp8(config: _Fp8) -> Published:
    if config.fmt != "e4m3":
        _refuse(f"'fp8' in the format {config.fmt!r}")
    if config.weight_block_size not in (None, [BLOCK, BLOCK]):
        _refuse(f"'fp8' in blocks of {config.weight_block_size}")
    weights = Quantization(
        "fp8", "block" if config.weight_block_size else "tensor", config.activation_scheme == "static"
    )
    ignored = (config.modules_to_not_convert or []) + (config.ignored_layers or [])
    return Published(weights, config.kv_cache_scheme is not None, ignored)


class _Numbers(Struct):
    type: str = "int"
    num_bits: int = 8
    symmetric: bool = True
    strategy: str | None = None
    dynamic: bool | str = False
    block_structure: list[int] | None = None

    def check(self, role: str, *strategies: str) -> None:
        if (self.type, self.num_bits, self.symmetric) != ("float", 8, True):
            _refuse(
                f"'compressed-tensors' with {'' if self.symmetric else 'asymmetric '}{self.type}{self.num_bits} {role}"
            )
        if (self.strategy or "tensor") not in strategies:
            _refuse(f"'compressed-tensors' with {role} scaled by {self.strategy!r}")


class _Group(Struct):
    weights: _Numbers | None = None
    input_activations: _Numbers | None = None
    output_activations: _Numbers | None = None
    targets: list[str] = []


class _Compressed(Struct):
    format: str = "float-quantized"
    config_groups: dict[str, _Group] | None = None
    ignore: list[str] | None = None
    kv_cache_scheme: _Numbers | None = None
    sparsity_config: dict[str, Any] | None = None
    transform_config: dict[str, Any] | None = None


def _parse_compressed(config: _Compressed) -> Published:
    groups = list((config.config_groups or {}).values())
    schemes = set(map(_parse_group, groups))
    if len(schemes) > 1:
        _refuse("'compressed-tensors' with config_groups that differ")
    if groups and config.format not in ("float-quantized", "naive-quantized"):
        _refuse(f"'compressed-tensors' in the format {config.format!r}")
    if config.transform_config or (config.sparsity_config or {}).get("format", "dense") != "dense":
        _refuse(f"'compressed-tensors' with a {'transform' if config.transform_config else 'sparsity'}_config")
    if config.kv_cache_scheme:
        config.kv_cache_scheme.check("KV cache", "tensor")
    targets = ["*" if target == "Linear" else target for group in groups for target in group.targets]
    return Published(next(iter(schemes), None), config.kv_cache_scheme is not None, config.ignore or (), targets)


def _parse_group(group: _Group) -> Quantization:
    weights, inputs = group.weights, group.input_activations
    if weights is None:
        _refuse("'compressed-tensors' of inputs alone")
    weights.check("weights", "tensor", "channel", "block")
    if weights.strategy == "block" and weights.block_structure != [BLOCK, BLOCK]:
        _refuse(f"'compressed-tensors' in blocks of {weights.block_structure}")
    if inputs is None or group.output_activations:
        _refuse(f"'compressed-tensors' {'of outputs' if inputs else 'of weights alone'}")
    inputs.check("inputs", *(("tensor", "token", "group") if inputs.dynamic else ("tensor",)))
    scheme = {"dtype": "fp8", "granularity": weights.strategy or "tensor", "static_inputs": not inputs.dynamic}
    return msgspec.convert(scheme, Quantization)


class _ModelOpt(Struct):
    quant_algo: str | None = None
    # As its own file has them, then as config.json does.
    kv_cache_quant_algo: str | None = None
    exclude_modules: list[str] | None = None
    kv_cache_scheme: _Numbers | str | None = None
    ignore: list[str] | None = None


_MODELOPT_SCHEMES = {
    None: None,
    "FP8": Quantization("fp8", "tensor", static_inputs=True),
    "FP8_PER_CHANNEL_PER_TOKEN": Quantization("fp8", "channel"),
}


def _parse_modelopt(values: Mapping[str, Any]) -> Published:
    config = msgspec.convert(values.get("quantization", values), _ModelOpt)
    if config.quant_algo not in _MODELOPT_SCHEMES:
        _refuse(f"'modelopt' with quant_algo {config.quant_algo!r}")
    cache = config.kv_cache_quant_algo or config.kv_cache_scheme
    if isinstance(cache, _Numbers):
        cache = "FP8" if (cache.type, cache.num_bits) == ("float", 8) else f"{cache.type}{cache.num_bits}"
    if cache not in (None, "FP8"):
        _refuse(f"'modelopt' with a KV cache in {cache!r}")
    ignored = (config.exclude_modules or []) + (config.ignore or [])
    return Published(_MODELOPT_SCHEMES[config.quant_algo], cache is not None, ignored)
