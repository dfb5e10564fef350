"""A streamed reply, recorded as it arrives and parsed only afterwards, since the server may be sharing our cores."""

import asyncio
import io
import ssl
import time
from base64 import b64encode
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from http.client import HTTPException, HTTPResponse
from typing import Any
from urllib.parse import SplitResult, quote, unquote, urlsplit

from ekiden.core.errors import EkidenError
from ekiden.tools.client import TIMEOUT, Piece, StatusError

_tls = cache(ssl.create_default_context)


class Tape(asyncio.Protocol, io.RawIOBase):
    """First a connection's protocol, then the socket that `HTTPResponse` reads."""

    def __init__(self) -> None:
        self.ended = asyncio.Event()
        self.url, self.sent = "", 0.0
        self._now = 0.0  # when the bytes that were read last had arrived
        self._pieces: deque[Piece] = deque()

    def data_received(self, data: bytes) -> None:
        self._pieces.append((time.perf_counter(), data))

    def connection_lost(self, error: Exception | None) -> None:
        self.ended.set()

    def body(self) -> list[Piece]:
        response = HTTPResponse(self)  # type: ignore[arg-type]
        with _failures(self.url):
            response.begin()
            if response.status != 200:
                raise StatusError(self.url, response.status, response.read())
            return [(self._now, data) for data in iter(response.read1, b"")]

    def makefile(self, mode: str) -> io.BufferedReader:
        return io.BufferedReader(self)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if not self._pieces:
            return 0
        self._now, data = self._pieces.popleft()
        if len(data) > len(buffer):
            self._pieces.appendleft((self._now, data[len(buffer) :]))
            data = data[: len(buffer)]
        buffer[: len(data)] = data
        return len(data)


async def record(url: str, headers: Mapping[str, str], body: bytes) -> Tape:
    """POST on a connection of its own, whose end is that of the reply."""
    with _failures(url):
        target = urlsplit(url)
        transport, tape = await _connect(target)
    try:
        tape.url, tape.sent = url, time.perf_counter()
        transport.write(_head(target, {**headers, "Content-Length": str(len(body))}) + body)
        await tape.ended.wait()
    finally:
        transport.abort()
    return tape


@contextmanager
def _failures(url: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, HTTPException) as error:
        raise EkidenError(f"a request to {url} failed: {error!r}") from None


async def _connect(target: SplitResult) -> tuple[asyncio.Transport, Tape]:
    tls, default_port = (_tls(), 443) if target.scheme == "https" else (None, 80)
    address = target.hostname or "", target.port or default_port
    async with asyncio.timeout(TIMEOUT.sock_connect):
        return await asyncio.get_running_loop().create_connection(Tape, *address, ssl=tls)


def _head(target: SplitResult, headers: Mapping[str, str]) -> bytes:
    login, _, host = target.netloc.rpartition("@")
    basic = {"Authorization": f"Basic {b64encode(unquote(login).encode()).decode()}"} if login else {}
    fields = {"Host": host, "Connection": "close", **basic, **headers}
    lines = [f"POST {quote(target.path, '/%')} HTTP/1.1", *(f"{name}: {value}" for name, value in fields.items())]
    return "\r\n".join([*lines, "", ""]).encode()
