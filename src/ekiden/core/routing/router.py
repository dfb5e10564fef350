"""Where a request runs and whom it fetches from, among the workers alive now."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from msgspec import structs

from ekiden.core.cluster_config import Routing
from ekiden.core.messages import FetchOrder, Peer, Submit, WorkerInfo
from ekiden.core.routing.index import PrefixIndex
from ekiden.core.routing.policy import Member, Policy

# Copying a token's KV costs far less than computing it, but a fetch also takes round trips and a step of the peer.
MIN_SHARED_TOKENS = 256
# A lease passes its owner's queue, so it waits only for the rest of a step: about this many tokens at most.
LEASE_WAIT_TOKENS = 2048


class Load(NamedTuple):
    requests: int = 0
    tokens: int = 0
    queued_tokens: int = 0


@dataclass(slots=True)
class Route:
    worker: Member
    fetch: FetchOrder | None
    until_started: list[tuple[Member, Load]]
    until_finished: list[tuple[Member, Load]]

    def start(self) -> None:
        """The prompt is done."""
        _release(self.until_started)

    def finish(self) -> None:
        _release(self.until_started)
        _release(self.until_finished)


class Router:
    def __init__(self, config: Routing) -> None:
        self.members: dict[str, Member] = {}
        self.index = PrefixIndex()
        self.local_prefills = 0  # prompts left to a generation worker because no context worker could take them
        self._max_local_tokens = config.max_local_tokens
        self.context_policy, self.generation_policy = Policy(config.context), Policy(config.generation)
        # Least recently chosen first, so that equals take turns.
        self._prefillers: list[Member] = []
        self._decoders: list[Member] = []

    def join(self, info: WorkerInfo, address: str) -> None:
        """For a worker that has joined already, this only renews its snapshot."""
        self.index.load(info)
        if info.id not in self.members:
            member = Member(info.id, Peer(info.id, address), structs.replace(info, cached_blocks=[]), info.stats)
            self.members[info.id] = member
            self._side(member).append(member)

    def leave(self, worker_id: str) -> None:
        member = self.members.pop(worker_id)
        self._side(member).remove(member)
        self.index.forget(worker_id)

    def route(self, submit: Submit, conversation: str | None = None) -> Route | None:
        """Choose, and count the load until the route is finished. None if no worker can hold the request."""
        length = len(submit.tokens)
        longest = submit.prompt_len + submit.sampling.max_tokens
        candidates = _fitting(self._decoders, submit.prompt_len, longest)
        candidates = candidates or _fitting(self._prefillers, submit.prompt_len, longest)
        if not candidates:
            return None
        # Scoring a prompt computes all of it, whatever is cached.
        reuses = len(self.members) > 1 and submit.sampling.prompt_logprobs is None
        cached = self.index.match(submit.tokens, submit.cache_salt) if reuses else {}
        worker = self._take_turn(self.generation_policy.choose(candidates, length, cached, conversation))
        route = Route(worker, submit.fetch, [], [(worker, Load(1, length))])
        if route.fetch is None:
            self._plan_prefill(route, length, cached, conversation)
        for member, load in route.until_started + route.until_finished:
            _add(member, load, 1)
        return route

    def _plan_prefill(self, route: Route, length: int, cached: Mapping[str, int], conversation: str | None) -> None:
        worker = route.worker
        have = cached.get(worker.id, 0)
        uncached = length - have
        # A fetch brings whole blocks, and never the last token.
        if uncached > max(worker.info.tokens_per_block, self._max_local_tokens) and worker.info.role != "context":
            if prefillers := _fitting(self._prefillers, length, length):
                alike = [one for one in prefillers if _same_pages(one, worker)]
                peer = self._take_turn(self.context_policy.choose(alike or prefillers, length, cached, conversation))
                route.fetch = FetchOrder(peer.peer, max_local_tokens=self._max_local_tokens)
                route.until_started.append((peer, Load(1, length, length - cached.get(peer.id, 0))))
                return
            self.local_prefills += worker.info.role == "generation"
            if holder := self._longer_prefix(worker, have, cached):
                route.fetch = FetchOrder(holder.peer, max_tokens=cached[holder.id])
                uncached = length - cached[holder.id]
        route.until_started.append((worker, Load(queued_tokens=uncached)))

    def _longer_prefix(self, worker: Member, have: int, cached: Mapping[str, int]) -> Member | None:
        """The peer whose prefix saves the most, if that outweighs the wait for its answer."""
        enough = have + MIN_SHARED_TOKENS
        best, best_tokens = None, enough - 1
        for id in [id for id, tokens in cached.items() if tokens >= enough]:
            holder = self.members[id]
            tokens = cached[id] - min(holder.queued_tokens, LEASE_WAIT_TOKENS)
            if tokens > best_tokens and _same_pages(holder, worker) and not holder.draining:
                best, best_tokens = holder, tokens
        return best

    def _side(self, member: Member) -> list[Member]:
        return self._prefillers if member.info.role == "context" else self._decoders

    def _take_turn(self, member: Member) -> Member:
        side = self._side(member)
        side.remove(member)
        side.append(member)
        return member


def _fitting(members: list[Member], prompt_len: int, longest: int) -> list[Member]:
    """A smaller worker would cut the reply short, and so make it depend on the choice."""
    return [
        one
        for one in members
        if longest <= one.info.max_seq_len and prompt_len <= one.info.max_prompt_len and not one.draining
    ]


def _same_pages(a: Member, b: Member) -> bool:
    return a.info.tokens_per_block == b.info.tokens_per_block and a.info.dtype == b.info.dtype


def _add(member: Member, load: Load, sign: int) -> None:
    member.requests += sign * load.requests
    member.tokens += sign * load.tokens
    member.queued_tokens += sign * load.queued_tokens


def _release(loads: list[tuple[Member, Load]]) -> None:
    while loads:
        _add(*loads.pop(), -1)
