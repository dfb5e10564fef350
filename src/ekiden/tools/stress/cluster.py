"""What a stress test learns about the cluster from its status routes."""

import asyncio
import time

from msgspec import Struct

from ekiden.core.errors import EkidenError
from ekiden.tools.client import Client, StatusError
from ekiden.tools.stress.mix import Limits

POLL_SEC = 0.25
# Time for a killed worker to restart, and for a lost transfer to reach its default deadline.
CLEAN_TIMEOUT_SEC = 90.0
_HELD = ("running", "waiting", "pages_held", "routed_requests")


class Worker(Struct):
    id: str
    role: str
    pid: int
    tokens_per_block: int
    max_prompt_len: int
    running: int
    waiting: int
    pages_held: int
    routed_requests: int
    steps: int
    fetched_tokens: int
    missed_fetches: int
    preemptions: int


class ClusterInfo(Struct):
    is_ready: bool
    workers: list[Worker]
    unplaced_requests: int
    moved_requests: int
    problems: dict[str, str]


class _Spec(Struct):
    vocab_size: int


class _ServerInfo(Struct):
    spec: _Spec


class _Tokenized(Struct):
    count: int


class Watch:
    """Remembers every worker that it has seen, since a worker's counters die with it."""

    def __init__(self, client: Client, first: ClusterInfo) -> None:
        self._client, self._first, self._latest = client, first, first
        self._seen = {worker.id: worker for worker in first.workers}

    @classmethod
    async def start(cls, client: Client) -> "Watch":
        first = await client.fetch("/cluster_info", ClusterInfo)
        if not first.is_ready or not first.workers:
            raise EkidenError(f"the cluster at {client.url} is not ready")
        return cls(client, first)

    @property
    def disaggregated(self) -> bool:
        roles = {worker.role for worker in self._seen.values()}
        return "context" in roles and len(roles) > 1

    @property
    def workers_joined(self) -> int:
        return len(self._seen) - len(self._first.workers)

    @property
    def moved_requests(self) -> int:
        return self._latest.moved_requests - self._first.moved_requests

    def gained(self, counter: str) -> int:
        """Since the start, over all workers."""
        now, before = self._seen.values(), self._first.workers
        return sum(getattr(one, counter) for one in now) - sum(getattr(one, counter) for one in before)

    async def limits(self) -> Limits:
        spec = (await self._client.fetch("/server_info", _ServerInfo)).spec
        template_tokens = await self._count_tokens({"messages": [{"role": "user", "content": "a"}]})
        has_tokenizer = await self._count_tokens({"prompt": "a"}) is not None
        block = max(worker.tokens_per_block for worker in self._first.workers)
        longest = min(worker.max_prompt_len for worker in self._first.workers)
        return Limits(spec.vocab_size, block, longest, template_tokens, has_tokenizer)

    async def _count_tokens(self, body: object) -> int | None:
        try:
            return (await self._client.fetch("/tokenize", _Tokenized, body)).count
        except StatusError as error:
            if error.status != 400:
                raise
            return None

    async def look(self) -> ClusterInfo:
        self._latest = await self._client.fetch("/cluster_info", ClusterInfo)
        self._seen |= {worker.id: worker for worker in self._latest.workers}
        return self._latest

    async def wait_clean(self) -> list[str]:
        """What is still wrong when the time is up. It sends no request, as new work could hide a stuck one."""
        deadline = time.monotonic() + CLEAN_TIMEOUT_SEC
        while (faults := _faults(await self.look())) and time.monotonic() < deadline:
            await asyncio.sleep(POLL_SEC)
        return faults


def _faults(info: ClusterInfo) -> list[str]:
    faults = [f"{name}: {problem}" for name, problem in info.problems.items()]
    if not info.is_ready:
        faults.append("it is not ready")
    if info.unplaced_requests:
        faults.append(f"{info.unplaced_requests} requests wait for a worker")
    for worker in info.workers:
        faults += [f"worker {worker.id} has {name} = {count}" for name in _HELD if (count := getattr(worker, name))]
    return faults
