"""The options of a cluster."""

from typing import Literal

from msgspec import Struct

RouterType = Literal["round_robin", "load_balancing", "kv_cache_aware", "conversation"]


class RouterConfig(Struct, frozen=True):
    type: RouterType = "kv_cache_aware"
    use_tokens: bool = False  # weigh the load in tokens instead of requests


class Routing(Struct, frozen=True):
    context: RouterConfig = RouterConfig()
    generation: RouterConfig = RouterConfig()  # also for workers with the role "both"
    max_local_tokens: int = 0  # up to this many uncached tokens, a decode worker does its own prefill
