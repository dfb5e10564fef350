"""The options of a cluster: those that a front takes beside its workers', and the file of `ekiden disaggregated`."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, NamedTuple, cast, get_args
from urllib.parse import urlsplit

from msgspec import Meta, Struct, structs

from ekiden.core.config import Options, parse_options
from ekiden.core.errors import StartupError
from ekiden.core.foreign.tables import NOT_NEEDED_BY_FRONT
from ekiden.core.foreign.translate import translate
from ekiden.core.messages import Role
from ekiden.core.schema import about, overlay, parse, refuse_unknown

RouterType = Literal["round_robin", "load_balancing", "kv_cache_aware", "conversation"]
Count = Annotated[int, Meta(ge=0, le=2**31 - 1)]
Workers = Annotated[int, Meta(ge=1, le=256)]
Seconds = Annotated[float, Meta(ge=0.05, le=86400)]

_ETCD = "etcd://"


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class RouterConfig(Struct, frozen=True):
    type: Annotated[RouterType, about("The same choice, in a section.")] = "kv_cache_aware"
    use_tokens: Annotated[bool, about("Weigh the load in tokens instead of requests.")] = False


Router = RouterType | RouterConfig


class Routing(Struct, frozen=True):
    context: RouterConfig = RouterConfig()
    generation: RouterConfig = RouterConfig()  # also for workers with the role "both"
    max_local_tokens: int = 0  # up to this many uncached tokens, a decode worker does its own prefill


class ConditionalDisaggConfig(Struct, frozen=True):
    max_local_prefill_length: Annotated[
        Count, about("With up to this many uncached tokens, a generation worker does its own prefill.")
    ] = 0


class MinimalInstances(Struct, frozen=True):
    context_servers: Annotated[Count, about("Requests are refused until so many of these have joined.")] = 1
    generation_servers: Annotated[Count, about("Likewise.")] = 1


class FrontOptions(Struct, frozen=True, kw_only=True):
    router: Annotated[Router, about("How a request's worker is chosen.")] = "kv_cache_aware"
    conditional_disagg_config: ConditionalDisaggConfig = ConditionalDisaggConfig()
    inactive_timeout_sec: Annotated[Seconds, about("Give up a worker that is silent for this long.")] = 10.0
    rejoin_timeout_sec: Annotated[Seconds, about("How long a request waits while no live worker can take it.")] = 60.0
    # Of the HTTP server alone.
    max_pending_requests: Annotated[int, Meta(ge=1), about("Answer 429 while so many are running or queued.")] = 32768
    drain_timeout_sec: Annotated[
        float, Meta(ge=0, le=86400), about("How long live requests may go on after SIGTERM.")
    ] = 60.0
    allowed_hosts: Annotated[
        tuple[str, ...], about("Names that a reverse proxy passes on to a server with no API key.")
    ] = ()

    def routing(self, context: Router | None = None, generation: Router | None = None) -> Routing:
        given = (context or self.router, generation or self.router)
        context, generation = (RouterConfig(router) if isinstance(router, str) else router for router in given)
        return Routing(context, generation, self.conditional_disagg_config.max_local_prefill_length)


class FleetOptions(FrontOptions, frozen=True, kw_only=True):
    """Of a front that launches its own workers."""

    workers: Annotated[Workers | None, about("Start so many workers that each prefill and decode. Unset, one.")] = None
    prefill: Annotated[Workers | None, about("In place of `workers`: context workers, with `decode`.")] = None
    decode: Annotated[Workers | None, about("In place of `workers`: generation workers, with `prefill`.")] = None
    ray: Annotated[
        str | None, about("Place the workers on a running Ray cluster: its head's host:port, or `auto` to find it.")
    ] = None

    def __post_init__(self) -> None:
        if (self.prefill is None) != (self.decode is None):
            raise ValueError("'prefill' and 'decode' go together; give both")
        if self.workers and self.prefill:
            raise ValueError("give either 'workers', or 'prefill' and 'decode'")
        if self.ray is not None and not re.fullmatch(r"auto|[^/]+:\d+", self.ray):
            raise ValueError("'ray' takes the host:port of a Ray cluster's head, or 'auto'")

    def roles(self) -> list[Role]:
        counts: dict[Role, int] = {"both": self.workers or 1}
        if self.prefill and self.decode:
            counts = {"context": self.prefill, "generation": self.decode}
        return [role for role, count in counts.items() for _ in range(count)]


class ClusterFrontOptions(FrontOptions, frozen=True, kw_only=True):
    """Of a front for members that are started separately."""

    hostname: Annotated[str, about("The address to listen on.")] = "localhost"
    port: Annotated[int, Meta(ge=0, le=65535), about("0 takes any free port.")] = 8000
    model: Annotated[str | None, about("Where the front finds the tokenizer. Unset, the first member's model.")] = None
    served_model_name: Annotated[str | None, about("The model's name in the API.")] = None


class Servers(Struct, frozen=True, kw_only=True):
    num_instances: Annotated[Count | None, about("If given with `urls`, it must be their number.")] = None
    urls: Annotated[tuple[str, ...], about("The members, each as host:port.")] = ()
    router: Annotated[Router | None, about("For these members, in place of the top level's.")] = None

    def addresses(self) -> list[Address]:
        return list(map(parse_address, self.urls))


class RegistryConfig(Struct, frozen=True, kw_only=True):
    cluster_uri: Annotated[
        str, about("Where members register: a front, as http://host:port, or etcd://host:port,host:port,...")
    ] = ""
    cluster_name: Annotated[str, about("A member with another name is refused.")] = ""
    heartbeat_interval_sec: Annotated[Seconds, about("How often a member registers again.")] = 5.0
    inactive_timeout_sec: Annotated[Seconds, about("Give up a member that is silent for this long.")] = 10.0
    minimal_instances: MinimalInstances = MinimalInstances()

    def __post_init__(self) -> None:
        if self.heartbeat_interval_sec >= self.inactive_timeout_sec:
            raise ValueError("'heartbeat_interval_sec' must be less than the 'inactive_timeout_sec' beside it")

    @property
    def in_etcd(self) -> bool:
        return self.cluster_uri.startswith(_ETCD)

    def addresses(self) -> list[Address]:
        urls = self.cluster_uri.removeprefix(_ETCD).split(",") if self.in_etcd else [self.cluster_uri]
        try:
            return list(map(parse_address, urls)) if self.cluster_uri else []
        except StartupError:
            raise StartupError("a registry's address is http://host:port or etcd://host:port, with no user") from None


class _Sections(Struct):
    context_servers: dict[str, Any] | None = None
    generation_servers: dict[str, Any] | None = None
    disagg_cluster: dict[str, Any] | None = None


CLUSTER_SECTIONS = _Sections.__struct_fields__


class Cluster(NamedTuple):
    """A cluster's file. Workers' options are only those that it names, so that they can be laid over others."""

    front: ClusterFrontOptions
    registry: RegistryConfig | None
    servers: dict[Role, Servers]
    worker_values: dict[str, Any]
    section_values: dict[Role, dict[str, Any]]

    def routing(self) -> Routing:
        return self.front.routing(self.servers["context"].router, self.servers["generation"].router)

    def listed_roles(self) -> dict[Address, Role]:
        roles: dict[Address, Role] = {}
        for role, servers in self.servers.items():
            roles |= {address: "both" if address in roles else role for address in servers.addresses()}
        return roles

    def minimal_instances(self) -> MinimalInstances:
        if self.registry:
            return self.registry.minimal_instances
        return MinimalInstances(*(min(len(servers.urls), 1) for servers in self.servers.values()))

    def member_values(self, role: Role) -> dict[str, Any]:
        return overlay(self.worker_values, self.section_values["generation" if role == "both" else role])


def parse_cluster(values: Mapping[str, Any]) -> Cluster:
    values = translate(values, NOT_NEEDED_BY_FRONT)
    refuse_unknown(values, [ClusterFrontOptions, Options, _Sections])
    sections = {name: values.pop(name, None) for name in CLUSTER_SECTIONS}
    for name, section in sections.items():
        if not isinstance(section, dict | None):
            raise StartupError(f"{name!r} must hold lines of the form 'key: value'")
    own, worker_values = _split_keys(values, ClusterFrontOptions)
    front, registry = parse(own, ClusterFrontOptions), None
    if sections["disagg_cluster"] is not None:
        timed = {"inactive_timeout_sec": front.inactive_timeout_sec, **sections["disagg_cluster"]}
        registry = parse(timed, RegistryConfig, "disagg_cluster.")
        registry.addresses()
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
        if parts.scheme == "http" and parts.hostname and parts.port and parts.path in ("", "/") and "@" not in url:
            return Address(parts.hostname, parts.port)
    except ValueError:
        pass
    raise StartupError(f"{url!r} is not an address of the form host:port or http://host:port")


def split_options[S: Struct](values: Mapping[str, Any], shape: type[S]) -> tuple[S, Options]:
    """Check one mapping that holds both a front's keys, the fields of `shape`, and its workers'."""
    own, rest = _split_keys(translate(values), shape)
    return parse(own, shape), parse_options(rest)


def _parse_servers(section: Mapping[str, Any], role: Role) -> tuple[Servers, dict[str, Any]]:
    own, worker_values = _split_keys(translate(section, ["ray"]), Servers)
    servers = parse(own, Servers, f"{role}_servers.")
    if len(set(servers.addresses())) < len(servers.urls):
        raise StartupError(f"{role}_servers.urls names one address twice")
    if servers.urls and servers.num_instances not in (None, len(servers.urls)):
        raise StartupError(f"{role}_servers has {len(servers.urls)} urls, but num_instances is {servers.num_instances}")
    return servers, worker_values


def _split_keys(values: Mapping[str, Any], shape: type[Struct]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The fields of `shape`, and the workers' options."""
    refuse_unknown(values, [shape, Options])
    own = {key: value for key, value in values.items() if key in shape.__struct_fields__}
    return own, {key: value for key, value in values.items() if key not in own}
