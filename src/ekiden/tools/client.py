"""An HTTP client for servers of OpenAI's API, light enough to share a machine with one."""

import re
import time
from collections.abc import Iterable, Iterator
from typing import Self

import aiohttp
import msgspec
from msgspec import Struct

from ekiden.core.errors import EkidenError

Piece = tuple[float, bytes]  # part of a reply, and when it arrived on `time.perf_counter`

# A request may queue for as long as the whole run takes, so only connecting has a deadline.
TIMEOUT = aiohttp.ClientTimeout(total=None, sock_connect=30)


class StatusError(EkidenError):
    def __init__(self, url: str, status: int, body: bytes, retry_after: str = "") -> None:
        super().__init__(f"{url} answered {status}: {body.decode(errors='replace')[:500]}")
        self.status = status
        self.retry_after_sec = int(retry_after) if retry_after.isdecimal() else None


class _Model(Struct):
    id: str


class _Models(Struct):
    data: list[_Model]


class Client:
    """Use as an async context manager."""

    def __init__(self, url: str, api_key: str | None = None) -> None:
        if not (match := re.match(r"https?://(\[.*\]|[^/:]+)", url)):
            raise EkidenError(f"{url!r} is not a URL such as http://127.0.0.1:8000")
        self.on_loopback = match[1] in ("localhost", "127.0.0.1", "[::1]")
        self.url = url.rstrip("/").removesuffix("/completions").removesuffix("/v1")
        self._headers = {"Content-Type": "application/json"}
        if api_key:
            self._headers["Authorization"] = f"Bearer {api_key}"

    async def __aenter__(self) -> Self:
        connector = aiohttp.TCPConnector(limit=0)
        self._session = aiohttp.ClientSession(connector=connector, headers=self._headers, timeout=TIMEOUT)
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._session.close()

    async def fetch[Shape](self, path: str, shape: type[Shape], body: object = None) -> Shape:
        """A reply that is one JSON value."""
        reply = b"".join(data for _, data in await self.request(path, body))
        try:
            return msgspec.json.decode(reply, type=shape)
        except msgspec.DecodeError as error:
            raise EkidenError(f"{self.url}{path} sent an unexpected reply: {error}") from None

    async def only_model(self) -> str:
        names = [model.id for model in (await self.fetch("/v1/models", _Models)).data]
        if len(names) != 1:
            raise EkidenError(f"the server lists the models {names}; choose one with --served_model_name")
        return names[0]

    async def request(self, path: str, body: object = None, hang_up_early: bool = False) -> list[Piece]:
        """GET, or POST `body` as JSON. With `hang_up_early`, only the first piece is waited for."""
        method, encoded = ("GET", None) if body is None else ("POST", msgspec.json.encode(body))
        try:
            async with self._session.request(method, self.url + path, data=encoded) as response:
                if response.status != 200:
                    retry_after = response.headers.get("Retry-After", "")
                    raise StatusError(self.url + path, response.status, await response.read(), retry_after)
                pieces = []
                async for data in response.content.iter_any():
                    pieces.append((time.perf_counter(), data))
                    if hang_up_early:
                        break
                return pieces
        except aiohttp.ClientError as error:
            raise EkidenError(f"a request to {self.url}{path} failed: {error}") from None


def events[Shape](pieces: Iterable[Piece], shape: type[Shape]) -> Iterator[tuple[float, Shape]]:
    """Each server-sent event, with the time of the piece that completed it."""
    decode, unfinished = msgspec.json.Decoder(shape).decode, b""
    for arrived, data in pieces:
        *lines, unfinished = (unfinished + data).split(b"\n")
        for line in lines:
            if line.startswith(b"data:") and (payload := line[5:].strip()) != b"[DONE]":
                try:
                    yield arrived, decode(payload)
                except msgspec.DecodeError as error:
                    raise EkidenError(f"a stream held an unexpected chunk, {payload[:200]!r}: {error}") from None
