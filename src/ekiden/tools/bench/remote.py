"""Benchmarking any server of OpenAI's completions API."""

import re
import time
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import aiohttp
import msgspec
from msgspec import Struct

from ekiden.core.errors import EkidenError
from ekiden.tools.bench.workload import Timing

Shape = TypeVar("Shape")

# A request may queue for as long as the whole run takes, so only connecting has a deadline.
TIMEOUT = aiohttp.ClientTimeout(total=None, sock_connect=30)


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


class _Model(Struct):
    id: str


class _Models(Struct):
    data: list[_Model]


_decode_chunk = msgspec.json.Decoder(_Chunk).decode


class Server:
    """Use as an async context manager."""

    def __init__(self, url: str, api_key: str | None = None) -> None:
        if not (match := re.match(r"https?://(\[.*\]|[^/:]+)", url)):
            raise EkidenError(f"{url!r} is not a URL such as http://127.0.0.1:8000")
        self.on_loopback = match[1] in ("localhost", "127.0.0.1", "[::1]")
        self.url = url.rstrip("/").removesuffix("/completions").removesuffix("/v1")
        self._headers = {"Content-Type": "application/json"}
        if api_key:
            self._headers["Authorization"] = f"Bearer {api_key}"

    async def __aenter__(self) -> "Server":
        connector = aiohttp.TCPConnector(limit=0)
        self._session = aiohttp.ClientSession(connector=connector, headers=self._headers, timeout=TIMEOUT)
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._session.close()

    async def get(self, path: str, shape: type[Shape]) -> Shape:
        body = b"".join(data for _, data in await self._request("GET", path))
        try:
            return msgspec.json.decode(body, type=shape)
        except msgspec.DecodeError as error:
            raise EkidenError(f"{self.url}{path} sent an unexpected reply: {error}") from None

    async def only_model(self) -> str:
        names = [model.id for model in (await self.get("/v1/models", _Models)).data]
        if len(names) != 1:
            raise EkidenError(f"the server lists the models {names}; choose one with --served_model_name")
        return names[0]

    async def complete(self, model: str, prompt: list[int], output_len: int) -> Timing:
        body = {"model": model, "prompt": prompt, "max_tokens": output_len, "temperature": 0, "ignore_eos": True}
        encoded = msgspec.json.encode(body | {"stream": True, "stream_options": {"include_usage": True}})
        sent = time.perf_counter()
        pieces = await self._request("POST", "/v1/completions", encoded)
        arrivals, usage = [], None
        for arrived, chunk in _chunks(pieces):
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

    async def _request(self, method: str, path: str, body: bytes | None = None) -> list[tuple[float, bytes]]:
        """The reply's pieces and their times. They are parsed afterwards: the server may be sharing our cores."""
        try:
            async with self._session.request(method, self.url + path, data=body) as response:
                if response.status != 200:
                    reason = (await response.text(errors="replace"))[:500]
                    raise EkidenError(f"{self.url}{path} answered {response.status}: {reason}")
                return [(time.perf_counter(), data) async for data in response.content.iter_any()]
        except aiohttp.ClientError as error:
            raise EkidenError(f"a request to {self.url}{path} failed: {error}") from None


def _chunks(pieces: Iterable[tuple[float, bytes]]) -> Iterator[tuple[float, _Chunk]]:
    """Each server-sent event, with the time of the piece that completed it."""
    unfinished = b""
    for arrived, data in pieces:
        *lines, unfinished = (unfinished + data).split(b"\n")
        for line in lines:
            if line.startswith(b"data:") and (payload := line[5:].strip()) != b"[DONE]":
                try:
                    yield arrived, _decode_chunk(payload)
                except msgspec.DecodeError as error:
                    raise EkidenError(f"a stream held an unexpected chunk, {payload[:200]!r}: {error}") from None
