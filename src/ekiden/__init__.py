"""Ekiden, an LLM inference server."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ekiden.core.config import CacheTransceiverConfig, KvCacheConfig
    from ekiden.core.errors import EkidenError, RequestError, StartupError, WorkerError
    from ekiden.front.llm import LLM
    from ekiden.front.params import ConversationParams, SamplingParams
    from ekiden.front.results import CompletionOutput, Logprob, RequestOutput

__all__ = [
    "LLM",
    "CacheTransceiverConfig",
    "CompletionOutput",
    "ConversationParams",
    "EkidenError",
    "KvCacheConfig",
    "Logprob",
    "RequestError",
    "RequestOutput",
    "SamplingParams",
    "StartupError",
    "WorkerError",
]

# Searched lightest first. A worker process imports this package too, and needs none of the front.
_HOMES = ("core.errors", "core.config", "front.params", "front.results", "front.llm")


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
