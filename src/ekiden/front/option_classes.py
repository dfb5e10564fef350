"""TensorRT-LLM's classes for nested options. Each is a bag of keys, which `LLM` checks as it would a dict."""

from enum import StrEnum
from types import SimpleNamespace
from typing import Any


class KvCacheConfig(SimpleNamespace):
    """For `kv_cache_config`."""


class CacheTransceiverConfig(SimpleNamespace):
    """For `cache_transceiver_config`."""


class QuantConfig(SimpleNamespace):
    """For `quant_config`, whose `quant_algo` is `quantization` and `kv_cache_quant_algo` is `kv_cache_config.dtype`."""


class _Drafter(SimpleNamespace):
    """For `speculative_config`."""

    decoding_type: str

    def __init_subclass__(cls, decoding_type: str) -> None:
        cls.decoding_type = decoding_type

    def __init__(self, **values: Any) -> None:
        super().__init__(**{"decoding_type": self.decoding_type, **values})


class AutoDecodingConfig(_Drafter, decoding_type="AUTO"): ...


class SADecodingConfig(_Drafter, decoding_type="SA"): ...


class NGramDecodingConfig(_Drafter, decoding_type="NGram"): ...


class DraftTargetDecodingConfig(_Drafter, decoding_type="Draft_Target"): ...


class EagleDecodingConfig(_Drafter, decoding_type="Eagle"): ...


class Eagle3DecodingConfig(_Drafter, decoding_type="Eagle3"): ...


# Programs import these beside the others, so they are refused only when they are used.


class MTPDecodingConfig(_Drafter, decoding_type="MTP"): ...


class MedusaDecodingConfig(_Drafter, decoding_type="Medusa"): ...


class LookaheadDecodingConfig(_Drafter, decoding_type="Lookahead"): ...


# For options that are not needed.


class AttentionDpConfig(SimpleNamespace): ...


class CudaGraphConfig(SimpleNamespace): ...


class MoeConfig(SimpleNamespace): ...


class SchedulerConfig(SimpleNamespace): ...


class TorchCompileConfig(SimpleNamespace): ...


CapacitySchedulerPolicy = StrEnum("CapacitySchedulerPolicy", "GUARANTEED_NO_EVICT MAX_UTILIZATION STATIC_BATCH")
QuantAlgo = StrEnum("QuantAlgo", "FP8 FP8_PER_CHANNEL_PER_TOKEN W8A16 NO_QUANT INT8 NVFP4 W4A16 W4A16_AWQ W4A8_AWQ")
