"""The one request path. `LLM` and the HTTP server both `prepare` choices, `submit` them and listen to them."""

from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from typing import Any

import zmq
from msgspec import structs

from ekiden.front.choice import Choice
from ekiden.front.link import Link
from ekiden.front.model import Model
from ekiden.front.params import SamplingParams, Scheduling
from ekiden.front.prepare import Prompt, make_choices

SHUT_DOWN = "the engine has been shut down"


class Front:
    """`submit`, `cancel` and `close` belong to the event loop; the rest only reads, and may run on any thread."""

    def __init__(self, model: Model, link: Link) -> None:
        self.model = model
        self._link = link

    @property
    def max_seq_len(self) -> int:
        return self._link.info.max_seq_len

    @property
    def failure(self) -> str | None:
        """Why no request can be served, if that is so."""
        return self._link.closed_because

    def prepare(self, prompt: Prompt, params: SamplingParams, scheduling: Scheduling, streaming: bool) -> list[Choice]:
        return make_choices(self.model, self._link.info, prompt, params, scheduling, streaming)

    def submit(self, choices: Iterable[Choice]) -> None:
        self._link.submit(choices)

    def cancel(self, choices: Iterable[Choice]) -> None:
        """Choices that have finished are left as they are."""
        for choice in choices:
            self._link.cancel(choice)

    def close(self) -> None:
        self._link.close(SHUT_DOWN)

    def cluster_info(self) -> dict[str, Any]:
        workers = [] if self.failure else [_describe(self._link)]
        # A worker with the role "both" counts on each side.
        members = [{"worker_id": worker["id"], "role": worker["role"]} for worker in workers]
        return {
            "is_ready": bool(workers),
            "current_workers": {"context_servers": members, "generation_servers": members},
            "minimal_instances": {"context_servers": 1, "generation_servers": 1},
            "workers": workers,
        }


def _describe(link: Link) -> dict[str, Any]:
    info = structs.asdict(link.info)
    del info["stats"]
    return {**info, "role": "both", **structs.asdict(link.stats)}


@asynccontextmanager
async def open_front(model: Model, worker_address: str) -> AsyncIterator[Front]:
    with zmq.Context() as context:
        link = Link(context, worker_address)
        front = Front(model, link)
        try:
            await link.greet()
            yield front
        finally:
            front.close()
