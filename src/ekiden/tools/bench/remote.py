"""Benchmarking any server of OpenAI's completions API."""

from typing import Any

import msgspec
from msgspec import Struct

from ekiden.core.errors import EkidenError
from ekiden.tools.bench.tape import record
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
    async def complete(self, model: str, prompt: list[int], output_len: int) -> Timing:
        body = {"model": model, "prompt": prompt, "max_tokens": output_len, "temperature": 0, "ignore_eos": True}
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        sent, pieces = await record(f"{self.url}/v1/completions", self._headers, msgspec.json.encode(body))
        arrivals, usage = [], None
        for arrived, chunk in events(pieces, _Chunk):
            if chunk.error:
                raise EkidenError(f"a request failed while streaming: {chunk.error}")
            if chunk.choices:
                arrivals.append(arrived)
            usage = chunk.usage or usage
        if not usage or not arrivals:
            raise EkidenError(f"a stream ended with no {'usage' if arrivals else 'tokens'}")
        cached = usage.prompt_tokens_details and usage.prompt_tokens_details.cached_tokens
        # Some servers follow the last token with a chunk that only says why it was the last.
        return Timing(sent, arrivals[:output_len], usage.prompt_tokens, usage.completion_tokens, cached or 0)
