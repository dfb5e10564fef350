"""Takes all waiting connections at once.

uvloop's own server takes one a turn of the loop. A turn that writes to hundreds of streams lasts milliseconds, so a
burst of new clients would wait for seconds.
"""

import asyncio
import logging
import socket
from collections.abc import Callable
from contextlib import suppress

logger = logging.getLogger(__name__)

BACKLOG = 4096  # a benchmark opens all its connections at once
_RETRY_SEC = 1.0


class Acceptor:
    def __init__(self, listener: socket.socket, make_protocol: Callable[[], asyncio.Protocol]) -> None:
        self._listener, self._make_protocol = listener, make_protocol
        self._loop = asyncio.get_running_loop()
        self._adoptions: set[asyncio.Task[None]] = set()
        self._retry: asyncio.TimerHandle | None = None
        listener.setblocking(False)
        listener.listen(BACKLOG)
        self._watch()

    def close(self) -> None:
        if self._retry:
            self._retry.cancel()
        self._loop.remove_reader(self._listener.fileno())
        self._listener.close()

    def _watch(self) -> None:
        self._loop.add_reader(self._listener.fileno(), self._accept)

    def _accept(self) -> None:
        try:
            for _ in range(BACKLOG):
                adoption = self._loop.create_task(self._adopt(self._listener.accept()[0]))
                self._adoptions.add(adoption)
                adoption.add_done_callback(self._adoptions.remove)
        except (BlockingIOError, ConnectionError):
            pass
        except OSError as error:  # out of descriptors, most likely; the listener would stay readable
            logger.warning("new connections must wait: %s", error.strerror)
            self._loop.remove_reader(self._listener.fileno())
            self._retry = self._loop.call_later(_RETRY_SEC, self._watch)

    async def _adopt(self, connection: socket.socket) -> None:
        with suppress(OSError):  # the client has gone already
            await self._loop.connect_accepted_socket(self._make_protocol, connection)
