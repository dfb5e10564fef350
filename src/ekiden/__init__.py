"""Ekiden, an LLM inference server."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ekiden.core.errors import EkidenError, RequestError, StartupError, WorkerError
    from ekiden.front.llm import LLM
    from ekiden.front.llm_params import SamplingParams
    from ekiden.front.option_classes import (
        AttentionDpConfig,
        AutoDecodingConfig,
        CacheTransceiverConfig,
        CapacitySchedulerPolicy,
        CudaGraphConfig,
        DraftTargetDecodingConfig,
        Eagle3DecodingConfig,
        EagleDecodingConfig,
        KvCacheConfig,
        LookaheadDecodingConfig,
        MedusaDecodingConfig,
        MoeConfig,
        MTPDecodingConfig,
        NGramDecodingConfig,
        QuantAlgo,
        QuantConfig,
        SADecodingConfig,
        SchedulerConfig,
        TorchCompileConfig,
    )
    from ekiden.front.params import ConversationParams, GuidedDecodingParams
    from ekiden.front.results import CompletionOutput, Logprob, RequestOutput, ToolCall

__all__ = [
    "LLM",
    "AttentionDpConfig",
    "AutoDecodingConfig",
    "CacheTransceiverConfig",
    "CapacitySchedulerPolicy",
    "CompletionOutput",
    "ConversationParams",
    "CudaGraphConfig",
    "DraftTargetDecodingConfig",
    "Eagle3DecodingConfig",
    "EagleDecodingConfig",
    "EkidenError",
    "GuidedDecodingParams",
    "KvCacheConfig",
    "Logprob",
    "LookaheadDecodingConfig",
    "MTPDecodingConfig",
    "MedusaDecodingConfig",
    "MoeConfig",
    "NGramDecodingConfig",
    "QuantAlgo",
    "QuantConfig",
    "RequestError",
    "RequestOutput",
    "SADecodingConfig",
    "SamplingParams",
    "SchedulerConfig",
    "StartupError",
    "ToolCall",
    "TorchCompileConfig",
    "WorkerError",
]

# Searched lightest first. A worker process imports this package too, and needs none of the front.
_HOMES = ("core.errors", "front.option_classes", "front.llm_params", "front.params", "front.results", "front.llm")


def __getattr__(name: str) -> Any:
    if name == "__version__":
        try:
            return import_module("importlib.metadata").version(__name__)
        except ModuleNotFoundError:  # a source tree that is not installed
            return "unknown"
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    modules = (import_module(f"{__name__}.{home}") for home in _HOMES)
    return next(getattr(module, name) for module in modules if hasattr(module, name))
