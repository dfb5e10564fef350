"""The model as the options have it run."""

from itertools import cycle, islice

from msgspec import structs

from ekiden.core.config import Options
from ekiden.core.errors import StartupError
from ekiden.core.spec.model import ModelSpec
from ekiden.core.spec.quantization import Quantization


def apply_options(spec: ModelSpec, options: Options) -> ModelSpec:
    if (options.max_seq_len or 0) > spec.context_length:
        raise StartupError(f"max_seq_len {options.max_seq_len} exceeds the model's context of {spec.context_length}")
    if spec.quantization and options.quantization not in (None, spec.quantization.dtype):
        raise StartupError(f"quantization {options.quantization!r} needs whole weights, and the checkpoint's are FP8")
    at_load = Quantization(options.quantization, "channel", at_load=True) if options.quantization else None
    context_length = options.max_seq_len or spec.context_length
    windows = islice(cycle(options.kv_cache_config.max_attention_window or spec.windows), spec.layers)
    return structs.replace(
        spec,
        dtype=spec.dtype if options.dtype == "auto" else options.dtype,
        context_length=context_length,
        # A window that no sequence can outgrow is no window.
        windows=tuple(window if window and window < context_length else None for window in windows),
        quantization=spec.quantization or at_load,
        fp8_cache=spec.fp8_cache or options.kv_cache_config.dtype == "fp8",
    )
