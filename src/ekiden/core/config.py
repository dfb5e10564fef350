"""The options of a worker: the keys of its YAML file and the keyword arguments of `LLM`."""

import logging
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from ekiden.core.errors import StartupError, suggest

logger = logging.getLogger(__name__)

Positive = Annotated[int, Meta(ge=1, le=2**31 - 1)]
Bytes = Annotated[int, Meta(ge=0, le=2**60)]


class KvCacheConfig(Struct, frozen=True, kw_only=True):
    max_tokens: Positive | None = None
    free_gpu_memory_fraction: Annotated[float, Meta(gt=0, le=1)] = 0.9
    tokens_per_block: Literal[16, 32, 64, 128] = 64
    dtype: Literal["auto", "fp8"] = "auto"
    max_attention_window: Annotated[tuple[Positive, ...], Meta(min_length=1)] | None = None
    enable_block_reuse: bool = True
    enable_partial_reuse: bool = True
    host_cache_size: Bytes = 0
    disk_cache_size: Bytes = 0
    disk_cache_path: str | None = None


class SpeculativeConfig(Struct, frozen=True, kw_only=True):
    decoding_type: Literal["SA", "NGram", "Draft_Target", "Eagle3"] = "SA"
    max_draft_len: Annotated[int, Meta(ge=0, le=32)] | None = None
    speculative_model: str | None = None


class CacheTransceiverConfig(Struct, frozen=True, kw_only=True):
    backend: Literal["DEFAULT", "TCP"] = "DEFAULT"
    kv_transfer_timeout_ms: Positive = 60000


class Options(Struct, frozen=True, kw_only=True):
    # Read by the front.
    revision: str | None = None
    tokenizer: str | None = None
    chat_template: str | None = None
    skip_tokenizer_init: bool = False
    tool_parser: str | None = None
    reasoning_parser: str | None = None
    # Read by the worker.
    device: Annotated[str, Meta(pattern=r"^(auto|cpu|cuda(:\d+)?)$")] = "auto"
    kernels: Literal["auto", "reference", "cpu", "cuda"] = "auto"
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = "auto"
    quantization: Literal["fp8", "int8"] | None = None
    load_format: Literal["auto", "dummy"] = "auto"
    cpu_threads: Annotated[int, Meta(ge=1, le=1024)] | None = None
    max_batch_size: Annotated[int, Meta(ge=1, le=2**15)] = 2048
    max_num_tokens: Annotated[int, Meta(ge=1, le=2**18)] | None = None
    max_seq_len: Annotated[int, Meta(ge=2, le=2**31 - 1)] | None = None
    enable_chunked_prefill: bool = True
    disable_overlap_scheduler: bool = False
    watchdog_timeout_sec: Annotated[float, Meta(ge=0.1, le=10**7)] = 60.0
    kv_cache_config: KvCacheConfig = KvCacheConfig()
    speculative_config: SpeculativeConfig = SpeculativeConfig()
    cache_transceiver_config: CacheTransceiverConfig = CacheTransceiverConfig()

    def step_tokens(self, on_cpu: bool) -> int:
        """A CPU is at full speed with a few hundred rows, and more would only make streams and cancellations wait."""
        return self.max_num_tokens or (512 if on_cpu and self.enable_chunked_prefill else 8192)


# TensorRT-LLM's keys that tune internals which Ekiden does not have.
NOT_NEEDED = frozenset(
    {
        "attn_backend",
        "backend",
        "cuda_graph_config",
        "enable_autotuner",
        "enable_iter_perf_stats",
        "enable_kv_pool_rebalance",
        "guided_decoding_backend",
        "num_postprocess_workers",
        "print_iter_log",
        "sampler_type",
        "schedule_style",
        "scheduler_config",
        "stream_interval",
        "torch_compile_config",
        "trust_remote_code",
        "use_kv_cache_manager_v2",
        "cache_transceiver_config.max_tokens_in_buffer",
        "kv_cache_config.enable_kv_pool_rebalance",
        "kv_cache_config.use_kv_cache_manager_v2",
    }
)

# Keys of features that Ekiden lacks: the feature's name, and the values that leave it off.
LACKING: dict[str, tuple[str, tuple[object, ...]]] = {
    "enable_attention_dp": ("attention data parallelism", (False,)),
    "enable_lora": ("LoRA", (False,)),
    "lora_config": ("LoRA", ()),
    "max_beam_width": ("beam search", (1,)),
    "moe_expert_parallel_size": ("expert parallelism", (1,)),
    "pipeline_parallel_size": ("pipeline parallelism", (1,)),
    "tensor_parallel_size": ("tensor parallelism", (1,)),
}


def parse_options(values: Mapping[str, Any]) -> Options:
    """Check options as a user gave them. A key set to None takes its default."""
    try:
        return msgspec.convert(known_keys(values, Options, ""), Options)
    except msgspec.ValidationError as error:
        raise StartupError(f"invalid option: {error}".replace("`$.", "`")) from None


def known_keys(values: Mapping[str, Any], section: type[Struct], prefix: str) -> dict[str, Any]:
    fields = {field.name: field.default for field in msgspec.structs.fields(section)}
    known = {}
    for key, value in values.items():
        path = f"{prefix}{key}"
        if path in NOT_NEEDED:
            logger.info("option %r is not needed by Ekiden", path)
        elif path in LACKING:
            feature, off = LACKING[path]
            if value is not None and value not in off:
                raise StartupError(f"option {path!r} asks for {feature}, which Ekiden does not have")
        elif key not in fields:
            raise StartupError(f"unknown option {path!r}{suggest(str(key), fields)}")
        elif value is not None:
            # A struct's constructor checks nothing, so one that the user built is checked like a mapping.
            given = msgspec.structs.asdict(value) if isinstance(value, Struct) else value
            nested = isinstance(fields[key], Struct) and isinstance(given, Mapping)
            known[key] = known_keys(given, type(fields[key]), f"{path}.") if nested else given
    return known
