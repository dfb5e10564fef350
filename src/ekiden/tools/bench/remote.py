"""Benchmarking any server of OpenAI's completions API."""

import asyncio
from typing import Any, Self

import msgspec
from msgspec import Struct

from ekiden.core.errors import EkidenError
from ekiden.tools.bench.tape import Tape, record
from ekiden.tools.bench.workload import Timing
from ekiden.tools.client import Client, events


class _Details(Struct):
    cached_tokens: int | None = None


class _Usage(Struct):
    prompt_tokens: int
    completion_tokens: int
    prompt_tokens_details: _Details | None = None


class _Chunk(Struct):
    choices: list[msgspec.Raw] = []
    usage: _Usage | None = None
    error: Any = None


class Server(Client):
    async def __aenter__(self) -> Self:
        self._parsing = asyncio.Lock()
        return await super().__aenter__()

    async def complete(self, model: str, prompt: list[int], output_len: int) -> Timing:
        body = {"model": model, "prompt": prompt, "max_tokens": output_len, "temperature": 0, "ignore_eos": True}
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        tape = await record(f"{self.url}/v1/completions", self._headers, msgspec.json.encode(body))
        # One reply a turn of the loop, or those that end together would make the others' last tokens look late.
        async with self._parsing:
            await asyncio.sleep(0)
            return _read_timing(tape, output_len)


def _read_timing(tape: Tape, output_len: int) -> Timing:
    arrivals, usage = [], None
    for arrived, chunk in events(tape.body(), _Chunk):
        if chunk.error:
            raise EkidenError(f"a request failed while streaming: {chunk.error}")
        if chunk.choices:
            arrivals.append(arrived)
        usage = chunk.usage or usage
    if not usage or not arrivals:
        raise EkidenError(f"a stream ended with no {'usage' if arrivals else 'tokens'}")
    cached = usage.prompt_tokens_details and usage.prompt_tokens_details.cached_tokens
    # Some servers follow the last token with a chunk that only says why it was the last.
    return Timing(tape.sent, arrivals[:output_len], usage.prompt_tokens, usage.completion_tokens, cached or 0)
