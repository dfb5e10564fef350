"""Which requests the server still takes on: none past the limit, and none once it drains."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

from aiohttp import web

from ekiden.core.errors import WorkerError

RETRY_AFTER_SEC = 1


class Admission:
    def __init__(self, max_pending: int) -> None:
        self.pending = 0
        self.draining = asyncio.Event()
        self._max_pending = max_pending
        self._holders = 0
        self._released = asyncio.Event()

    def check_open(self) -> None:
        if self.draining.is_set():
            raise WorkerError("the server is draining, and takes no new requests")

    def check_room(self) -> None:
        self.check_open()
        if self.pending >= self._max_pending:
            problem = f"the server is full: {self.pending} requests are pending (see max_pending_requests)"
            raise web.HTTPTooManyRequests(text=problem, headers={"Retry-After": str(RETRY_AFTER_SEC)})

    @contextmanager
    def hold(self, requests: int) -> Iterator[None]:
        """Count so many as pending. A drain waits for the end of the block, even if that is none."""
        self.pending += requests
        self._holders += 1
        try:
            yield
        finally:
            self.pending -= requests
            self._holders -= 1
            self._released.set()

    async def drain(self) -> None:
        self.draining.set()
        while self._holders:
            self._released.clear()
            await self._released.wait()


ADMISSION = web.AppKey("admission", Admission)
