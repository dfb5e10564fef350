"""Attention data parallelism: an engine for each rank's pool, which the worker's loop drives as one.

Each has its own slots and pages. A step is all their plans joined, since all ranks meet at every layer's experts.
"""

from collections import deque

from msgspec import structs

from ekiden.core.config import Options
from ekiden.core.engine import Engine, Message
from ekiden.core.handoff.messages import Abandon, Action, Ask, Identity, Release, Ticket
from ekiden.core.intake import Limits
from ekiden.core.messages import CacheChanges, Stats, Submit, Update
from ekiden.core.plan import Plan, StepResult, join_plans, split_result


def slots_of(slots: int, pools: int, pool: int) -> range:
    return range(pool * (slots // pools), (pool + 1) * (slots // pools))


class Pools:
    def __init__(self, options: Options, limits: Limits, identities: list[Identity | None]) -> None:
        """The options' batch and step are divided among the pools."""
        count = len(identities)
        budget = options.step_tokens(on_cpu=False) // count
        divided = structs.replace(options, max_num_tokens=budget, enable_attention_dp=False)
        self.engines = [
            Engine(divided, limits, identity, slots=slots_of(options.max_batch_size, count, pool))
            for pool, identity in enumerate(identities)
        ]
        self._stats, self._block_size = Stats(), options.kv_cache_config.tokens_per_block
        self._in_flight: deque[dict[Engine, Plan]] = deque()
        self._keys = [set[int]() for _ in self.engines]
        self._version = 0

    @property
    def has_deadlines(self) -> bool:
        return any(engine.has_deadlines for engine in self.engines)

    @property
    def idle(self) -> bool:
        return all(engine.idle for engine in self.engines)

    @property
    def awaits_drafts(self) -> bool:
        return any(engine.awaits_drafts for engine in self.engines)

    def stats(self) -> Stats:
        parts = [engine.stats() for engine in self.engines]
        for name in Stats.__struct_fields__:
            if name not in ("pool_shares", "steps", "overlapped_steps"):
                setattr(self._stats, name, sum(getattr(part, name) for part in parts))
        self._stats.pool_shares = max(parts, key=lambda part: (part.pages_held, len(part.pool_shares))).pool_shares
        return self._stats

    def receive(self, client: bytes, message: Message, now_sec: float) -> None:
        for engine in self._addressed(client, message):
            engine.receive(client, message, now_sec)

    def on_read_ended(self, ticket: Ticket, rank: int, succeeded: bool, now_sec: float) -> None:
        stage, pool = divmod(rank, len(self.engines))
        self.engines[pool].on_read_ended(ticket, stage, succeeded, now_sec)

    def drop_client(self, client: bytes, now_sec: float) -> None:
        for engine in self.engines:
            engine.drop_client(client, now_sec)

    def tick(self, now_sec: float) -> None:
        for engine in self.engines:
            engine.tick(now_sec)

    def schedule(self, now_sec: float) -> Plan | None:
        if self.awaits_drafts:
            return None
        if not (plans := {engine: plan for engine in self.engines if (plan := engine.schedule(now_sec))}):
            return None
        self._stats.steps += 1
        self._stats.overlapped_steps += bool(self._in_flight)
        self._in_flight.append(plans)
        return join_plans(list(plans.values()))

    def commit(self, result: StepResult, now_sec: float) -> None:
        plans = self._in_flight.popleft()
        for engine, part in zip(plans, split_result(result, list(plans.values())), strict=True):
            engine.commit(part, now_sec)

    def take_actions(self) -> list[Action]:
        return [action for engine in self.engines for action in engine.take_actions()]

    def take_updates(self) -> dict[bytes, Update]:
        updates: dict[bytes, Update] = {}
        for engine in self.engines:
            for client, part in engine.take_updates().items():
                update = updates.setdefault(client, Update(self._stats))
                update.scores |= {len(update.tokens) + index: score for index, score in part.scores.items()}
                for name in ("prompt_scores", "started", "ids", "tokens", "finished"):
                    getattr(update, name).extend(getattr(part, name))
        self.stats()
        return updates

    def follow_cache(self) -> tuple[int, list[int]]:
        self._keys = [set(engine.follow_cache()[1]) for engine in self.engines]
        return self._version, list(set[int]().union(*self._keys))

    def take_cache_changes(self) -> CacheChanges | None:
        touched: set[int] = set()
        for engine, keys in zip(self.engines, self._keys, strict=True):
            if changes := engine.take_cache_changes():
                keys.update(changes.stored)
                keys.difference_update(changes.removed)
                touched.update(changes.stored, changes.removed)
        if not touched:
            return None
        self._version += 1
        stored = {key for key in touched if any(key in keys for keys in self._keys)}
        return CacheChanges(self._version, list(stored), list(touched - stored))

    def _addressed(self, client: bytes, message: Message) -> list[Engine]:
        """An engine ignores what is not about its own requests and fetches, except that it denies an unknown lease."""
        match message:
            case Submit():
                known = [engine for engine in self.engines if engine.has_request(client, message.id)]
                return known or [self._choose(message)]
            case Ask() | Release() | Abandon():
                known = [engine for engine in self.engines if engine.lender.knows(message.fetch)]
                return known or [self._choose(message.request) if isinstance(message, Ask) else self.engines[0]]
            case _:
                return self.engines

    def _choose(self, request: Submit) -> Engine:
        """The lowest product of the work that the request would bring and the requests that would share in it."""

        def cost(engine: Engine) -> int:
            stats = engine.stats()
            uncached = len(request.tokens) - engine.cached_tokens(request)
            return (uncached + self._block_size) * (stats.running + stats.waiting + 1)

        return min(self.engines, key=cost)
