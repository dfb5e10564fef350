"""Choosing one worker among several. Every type of router is a set of weights for one cost."""

from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ekiden.core.cluster_config import RouterConfig
from ekiden.core.messages import Peer, Stats, WorkerInfo

MAX_CONVERSATIONS = 100_000
# With `use_tokens`, so many prompt tokens in flight weigh as much as a request otherwise does.
TOKENS_PER_REQUEST = 1024


@dataclass(slots=True, eq=False)
class Member:
    """A live worker, and the load that this front has put on it."""

    id: str
    peer: Peer
    info: WorkerInfo
    stats: Stats
    requests: int = 0
    tokens: int = 0  # that those requests were submitted with
    queued_tokens: int = 0  # the part of them that it has yet to compute
    draining: bool = False  # it finishes what it has, and gets nothing new


class Weights(NamedTuple):
    """What each of these costs, in the time that one prompt token takes to compute."""

    uncached: float = 0.0
    queued: float = 0.0
    requests: float = 0.0
    tokens: float = 0.0


PRESETS = {
    "round_robin": Weights(),
    "load_balancing": Weights(requests=1.0),
    # The request waits for the queue and for its own prompt, and those that come next wait for its prompt again. The
    # requests in flight and their histories slow each of its steps, so a popular prefix cannot draw all to one worker.
    "kv_cache_aware": Weights(uncached=2.0, queued=1.0, requests=256.0, tokens=1 / 8),
    "conversation": Weights(uncached=1.0, requests=16.0),
}


class Policy:
    def __init__(self, config: RouterConfig) -> None:
        self._weights = weights = PRESETS[config.type]
        if config.use_tokens:
            self._weights = weights._replace(
                requests=0.0, tokens=weights.tokens + weights.requests / TOKENS_PER_REQUEST
            )
        self._sticky = config.type == "conversation"
        self._homes: OrderedDict[str, str] = OrderedDict()  # a worker's id by conversation, least recent first

    def choose(
        self, candidates: Sequence[Member], length: int, cached: Mapping[str, int], conversation: str | None
    ) -> Member:
        """Among equals the first candidate wins."""
        if not self._sticky or conversation is None:
            return self._cheapest(candidates, length, cached)
        home = self._homes.pop(conversation, None)
        chosen = next((one for one in candidates if one.id == home), None) or self._cheapest(candidates, length, cached)
        self._homes[conversation] = chosen.id
        if len(self._homes) > MAX_CONVERSATIONS:
            self._homes.popitem(last=False)
        return chosen

    def _cheapest(self, candidates: Sequence[Member], length: int, cached: Mapping[str, int]) -> Member:
        uncached, queued, requests, tokens = self._weights
        found = cached.get
        costs = [
            uncached * (length - found(one.id, 0))
            + queued * one.queued_tokens
            + requests * one.requests
            + tokens * one.tokens
            for one in candidates
        ]
        return candidates[costs.index(min(costs))]
