"""The options of a cluster: those that a front takes beside its workers', and the file of `ekiden disaggregated`."""

import logging
from collections.abc import Mapping
from typing import Annotated, Any, Literal, NamedTuple, TypeVar, cast, get_args
from urllib.parse import urlsplit

import msgspec
from msgspec import Meta, Struct, structs

from ekiden.core.config import LACKING, NOT_NEEDED, Options, known_keys, parse_options
from ekiden.core.errors import StartupError, suggest
from ekiden.core.messages import Role

logger = logging.getLogger(__name__)

S = TypeVar("S", bound=Struct)

RouterType = Literal["round_robin", "load_balancing", "kv_cache_aware", "conversation"]
Count = Annotated[int, Meta(ge=0, le=2**31 - 1)]
Workers = Annotated[int, Meta(ge=1, le=256)]
Seconds = Annotated[float, Meta(ge=0.05, le=86400)]


# TensorRT-LLM's keys, of a cluster's file and of its routers, that tune what Ekiden does not have or finds out itself.
_NOT_NEEDED_AT_TOP = frozenset({"max_retries", "node_id", "perf_metrics_max_requests"})
_NOT_NEEDED_BY_ROUTER = frozenset({"max_batch_size", "max_num_tokens", "tokens_per_block"})


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class RouterConfig(Struct, frozen=True, forbid_unknown_fields=True):
    type: RouterType = "kv_cache_aware"
    use_tokens: bool = False  # weigh the load in tokens instead of requests


Router = RouterType | RouterConfig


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
    router: Router = RouterConfig()
    conditional_disagg_config: ConditionalDisaggConfig = ConditionalDisaggConfig()
    inactive_timeout_sec: Seconds = 10.0  # a worker that is silent for this long is given up
    rejoin_timeout_sec: Seconds = 60.0  # how long a request waits while no live worker can take it
    # Of the HTTP server alone.
    max_pending_requests: Annotated[int, Meta(ge=1)] = 32768  # running or queued
    drain_timeout_sec: Annotated[float, Meta(ge=0, le=86400)] = 60.0
    allowed_hosts: tuple[str, ...] = ()  # the names that a reverse proxy passes on

    def routing(self, context: Router | None = None, generation: Router | None = None) -> Routing:
        given = (context or self.router, generation or self.router)
        context, generation = (RouterConfig(router) if isinstance(router, str) else router for router in given)
        return Routing(context, generation, self.conditional_disagg_config.max_local_prefill_length)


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


class ClusterFrontOptions(FrontOptions, frozen=True, kw_only=True):
    """Of a front for members that are started separately."""

    hostname: str = "localhost"
    port: Annotated[int, Meta(ge=0, le=65535)] = 8000
    model: str | None = None  # for its tokenizer; the first member's if not given
    served_model_name: str | None = None


class Servers(Struct, frozen=True, kw_only=True):
    num_instances: Count | None = None
    urls: tuple[str, ...] = ()
    router: Router | None = None

    def addresses(self) -> list[Address]:
        return list(map(parse_address, self.urls))


class RegistryConfig(Struct, frozen=True, kw_only=True):
    cluster_uri: str = ""
    cluster_name: str = ""
    heartbeat_interval_sec: Seconds = 5.0
    inactive_timeout_sec: Seconds = 10.0
    minimal_instances: MinimalInstances = MinimalInstances()

    def __post_init__(self) -> None:
        if self.heartbeat_interval_sec >= self.inactive_timeout_sec:
            raise ValueError("'heartbeat_interval_sec' must be less than the 'inactive_timeout_sec' beside it")

    def address(self) -> Address | None:
        if self.cluster_uri.startswith("etcd"):
            raise StartupError("an etcd:// registry is not supported yet; use the front's own, http://host:port")
        return parse_address(self.cluster_uri) if self.cluster_uri else None


class Cluster(NamedTuple):
    """A cluster's file. Workers' options stay as they were written, so that they can be laid over others."""

    front: ClusterFrontOptions
    registry: RegistryConfig | None
    servers: dict[Role, Servers]
    worker_values: dict[str, Any]
    section_values: dict[Role, dict[str, Any]]

    def routing(self) -> Routing:
        return self.front.routing(self.servers["context"].router, self.servers["generation"].router)

    def minimal_instances(self) -> MinimalInstances:
        if self.registry:
            return self.registry.minimal_instances
        return MinimalInstances(*(min(len(servers.urls), 1) for servers in self.servers.values()))

    def member_values(self, role: Role) -> dict[str, Any]:
        return overlay(self.worker_values, self.section_values["generation" if role == "both" else role])


def parse_cluster(values: Mapping[str, Any]) -> Cluster:
    values = _without(values, _NOT_NEEDED_AT_TOP)
    if (fraction := values.pop("free_gpu_memory_fraction", None)) is not None:
        values = overlay({"kv_cache_config": {"free_gpu_memory_fraction": fraction}}, values)
    sections = {name: values.pop(name, None) for name in ("context_servers", "generation_servers", "disagg_cluster")}
    for name, section in sections.items():
        if not isinstance(section, dict | None):
            raise StartupError(f"{name!r} must hold lines of the form 'key: value'")
    own, worker_values = _split_keys(values, ClusterFrontOptions, also_known=tuple(sections))
    front, registry = _parse_section(own, ClusterFrontOptions), None
    if sections["disagg_cluster"] is not None:
        timed = {"inactive_timeout_sec": front.inactive_timeout_sec, **sections["disagg_cluster"]}
        registry = _parse_section(timed, RegistryConfig, "disagg_cluster.")
        registry.address()
        front = structs.replace(front, inactive_timeout_sec=registry.inactive_timeout_sec)
    cluster = Cluster(front, registry, {}, worker_values, {})
    for role in ("context", "generation"):
        cluster.servers[role], cluster.section_values[role] = _parse_servers(sections[f"{role}_servers"] or {}, role)
        parse_options(cluster.member_values(role))
    return cluster


def parse_role(name: str) -> Role:
    if name.lower() not in get_args(Role):
        raise StartupError(f"--server_role takes CONTEXT, GENERATION or BOTH, not {name!r}")
    return cast(Role, name.lower())


def parse_address(url: str) -> Address:
    try:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        if parts.scheme == "http" and parts.hostname and parts.port and parts.path in ("", "/"):
            return Address(parts.hostname, parts.port)
    except ValueError:
        pass
    raise StartupError(f"{url!r} is not an address of the form host:port or http://host:port")


def overlay(under: Mapping[str, Any], over: Mapping[str, Any]) -> dict[str, Any]:
    """Nested mappings are merged."""
    merged = {**under, **over}
    for key in under.keys() & over.keys():
        if isinstance(under[key], Mapping) and isinstance(over[key], Mapping):
            merged[key] = overlay(under[key], over[key])
    return merged


def split_options(values: Mapping[str, Any], shape: type[S]) -> tuple[S, Options]:
    """Check one mapping that holds both a front's keys, the fields of `shape`, and its workers'."""
    own, rest = _split_keys(values, shape)
    return _parse_section(own, shape), parse_options(rest)


def _parse_servers(section: Mapping[str, Any], role: Role) -> tuple[Servers, dict[str, Any]]:
    own, worker_values = _split_keys(section, Servers)
    if isinstance(own.get("router"), Mapping):
        own["router"] = _without(own["router"], _NOT_NEEDED_BY_ROUTER)
    servers = _parse_section(own, Servers, f"{role}_servers.")
    if len(set(servers.addresses())) < len(servers.urls):
        raise StartupError(f"{role}_servers.urls names one address twice")
    if servers.urls and servers.num_instances not in (None, len(servers.urls)):
        raise StartupError(f"{role}_servers has {len(servers.urls)} urls, but num_instances is {servers.num_instances}")
    return servers, worker_values


def _without(values: Mapping[str, Any], not_needed: frozenset[str]) -> dict[str, Any]:
    for key in sorted(not_needed & values.keys()):
        logger.info("option %r is not needed by Ekiden", key)
    return {key: value for key, value in values.items() if key not in not_needed}


def _split_keys(
    values: Mapping[str, Any], shape: type[Struct], also_known: tuple[str, ...] = ()
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The fields of `shape`, and the workers' options."""
    known = (*shape.__struct_fields__, *Options.__struct_fields__, *also_known)
    for key in values:
        if key not in {*known, *NOT_NEEDED, *LACKING}:
            raise StartupError(f"unknown option {key!r}{suggest(str(key), known)}")
    own = {key: value for key, value in values.items() if key in shape.__struct_fields__}
    return own, {key: value for key, value in values.items() if key not in own}


def _parse_section(values: Mapping[str, Any], shape: type[S], prefix: str = "") -> S:
    try:
        return msgspec.convert(known_keys(values, shape, prefix), shape)
    except msgspec.ValidationError as error:
        raise StartupError(f"invalid option: {error}".replace("`$.", f"`{prefix}")) from None
