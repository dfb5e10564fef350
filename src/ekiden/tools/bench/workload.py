"""What a benchmark asks of a server, and the loop that asks it."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import NamedTuple

import numpy as np
from msgspec import Struct, structs

from ekiden.core.errors import EkidenError

WARM_UP_REQUESTS = 2
WARM_UP_OUTPUT_LEN = 8


class Workload(Struct, frozen=True):
    """Equal requests, `concurrency` at a time. A prompt is `input_len` tokens of its own after a shared prefix."""

    input_len: int
    output_len: int
    requests: int
    concurrency: int
    prefix_len: int = 0
    prefixes: int = 1

    @property
    def prompt_len(self) -> int:
        return self.prefix_len + self.input_len

    @property
    def streams(self) -> int:
        return min(self.concurrency, self.requests)

    def warm_up(self) -> "Workload":
        requests = min(self.streams, WARM_UP_REQUESTS)
        return structs.replace(self, output_len=min(self.output_len, WARM_UP_OUTPUT_LEN), requests=requests, prefixes=1)

    def prompts(self, vocab_size: int, random: np.random.Generator) -> list[list[int]]:
        shared = random.integers(vocab_size, size=(self.prefixes, self.prefix_len)).tolist()
        own = random.integers(vocab_size, size=(self.requests, self.input_len)).tolist()
        return [shared[index % self.prefixes] + tokens for index, tokens in enumerate(own)]


class Timing(NamedTuple):
    """One request, in seconds on `time.perf_counter`. An arrival may have brought several tokens."""

    sent: float
    arrivals: list[float]
    prompt_tokens: int
    output_tokens: int
    cached_tokens: int


# Streams one greedy request that ignores EOS, given its prompt and the number of tokens wanted.
Send = Callable[[list[int], int], Awaitable[Timing]]


async def measure(send: Send, workload: Workload, vocab_size: int, seed: int) -> list[Timing]:
    """Warm up, then run. Both draw from one generator, so the warm-up leaves nothing in the cache that the run uses."""
    # The shape is part of the seed, so that different workloads on one server share no prompt either.
    random = np.random.default_rng([seed, *structs.astuple(workload)])
    warm_up = workload.warm_up()
    await _run(send, warm_up, warm_up.prompts(vocab_size, random))
    return await _run(send, workload, workload.prompts(vocab_size, random))


async def _run(send: Send, workload: Workload, prompts: list[list[int]]) -> list[Timing]:
    timings = []
    unsent = iter(prompts)

    async def stream() -> None:
        for prompt in unsent:
            timings.append(await send_checked(send, prompt, workload.output_len))

    async with task_group() as group:
        for _ in range(workload.streams):
            group.create_task(stream())
    return timings


@asynccontextmanager
async def task_group() -> AsyncIterator[asyncio.TaskGroup]:
    """One that raises its first failure as it is."""
    try:
        async with asyncio.TaskGroup() as group:
            yield group
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None


async def send_checked(send: Send, prompt: list[int], output_len: int) -> Timing:
    timing = await send(prompt, output_len)
    if timing.output_tokens != output_len:
        raise EkidenError(
            f"a request for {output_len} tokens returned {timing.output_tokens}; "
            "the server must honour ignore_eos and have room for the prompt and the output"
        )
    if timing.prompt_tokens != len(prompt):
        raise EkidenError(f"the server counted {timing.prompt_tokens} tokens in a prompt of {len(prompt)}")
    return timing
