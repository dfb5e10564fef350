"""The options of a cluster: those that a front takes beside its workers', and the file of `ekiden disaggregated`."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from ekiden.core.config import LACKING, NOT_NEEDED, Options, _known_keys, parse_options
from ekiden.core.errors import StartupError, suggest
from ekiden.core.messages import Role

S = TypeVar("S", bound=Struct)

RouterType = Literal["round_robin", "load_balancing", "kv_cache_aware", "conversation"]
Count = Annotated[int, Meta(ge=0, le=2**31 - 1)]
Workers = Annotated[int, Meta(ge=1, le=256)]
Seconds = Annotated[float, Meta(ge=0.05, le=86400)]


class RouterConfig(Struct, frozen=True):
    type: RouterType = "kv_cache_aware"
    use_tokens: bool = False  # weigh the load in tokens instead of requests


class Routing(Struct, frozen=True):
    context: RouterConfig = RouterConfig()
    generation: RouterConfig = RouterConfig()  # also for workers with the role "both"
    max_local_tokens: int = 0  # up to this many uncached tokens, a decode worker does its own prefill


class ConditionalDisaggConfig(Struct, frozen=True):
    max_local_prefill_length: Count = 0


class MinimalInstances(Struct, frozen=True):
    context_servers: Count = 1
    generation_servers: Count = 1


class FrontOptions(Struct, frozen=True, kw_only=True):
    router: RouterType | RouterConfig = RouterConfig()
    conditional_disagg_config: ConditionalDisaggConfig = ConditionalDisaggConfig()
    inactive_timeout_sec: Seconds = 10.0  # a worker that is silent for this long is given up
    rejoin_timeout_sec: Seconds = 60.0  # how long a request waits while no live worker can take it

    def routing(self, context: RouterConfig | None = None, generation: RouterConfig | None = None) -> Routing:
        shared = RouterConfig(self.router) if isinstance(self.router, str) else self.router
        return Routing(context or shared, generation or shared, self.conditional_disagg_config.max_local_prefill_length)


class Layout(FrontOptions, frozen=True, kw_only=True):
    """Of a front that launches its own workers."""

    workers: Workers | None = None
    prefill: Workers | None = None
    decode: Workers | None = None

    def __post_init__(self) -> None:
        if (self.prefill is None) != (self.decode is None):
            raise ValueError("'prefill' and 'decode' go together; give both")
        if self.workers and self.prefill:
            raise ValueError("give either 'workers', or 'prefill' and 'decode'")

    def roles(self) -> list[Role]:
        counts: dict[Role, int] = {"both": self.workers or 1}
        if self.prefill and self.decode:
            counts = {"context": self.prefill, "generation": self.decode}
        return [role for role, count in counts.items() for _ in range(count)]


def split_options(values: Mapping[str, Any], shape: type[S]) -> tuple[S, Options]:
    """Check one mapping that holds both a front's keys, the fields of `shape`, and its workers'."""
    own, rest = split_keys(values, shape)
    return parse_section(own, shape), parse_options(rest)


def split_keys(values: Mapping[str, Any], shape: type[Struct]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The fields of `shape`, and the workers' options."""
    known = (*shape.__struct_fields__, *Options.__struct_fields__)
    for key in values.keys() - {*known, *NOT_NEEDED, *LACKING}:
        raise StartupError(f"unknown option {key!r}{suggest(str(key), known)}")
    own = {key: value for key, value in values.items() if key in shape.__struct_fields__}
    return own, {key: value for key, value in values.items() if key not in own}


def parse_section(values: Mapping[str, Any], shape: type[S], prefix: str = "") -> S:
    try:
        return msgspec.convert(_known_keys(values, shape, prefix), shape)
    except msgspec.ValidationError as error:
        raise StartupError(f"invalid option: {error}".replace("`$.", f"`{prefix}")) from None
