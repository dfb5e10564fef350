"""One connection to one worker. It never reconnects, so that nothing meant for one incarnation reaches the next."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from typing import cast

import msgspec
import zmq

from ekiden import curve
from ekiden.core.messages import Command, Reply, Role

logger = logging.getLogger(__name__)

# Updates that have piled up are read together, so that their tokens share a write; the cap keeps the loop responsive.
_MAX_UPDATES_AT_ONCE = 64

# Of inactive_timeout_sec. Links that fall silent together close within one heartbeat of each other.
HEARTBEAT_SHARE = 0.2

_EVENTS, _READABLE = int(zmq.EVENTS), int(zmq.POLLIN)  # plain numbers, as the enums' operators run in Python
_decode_reply = msgspec.msgpack.Decoder(Reply).decode


class Link:
    """Belongs to the event loop that made it."""

    def __init__(
        self,
        context: "zmq.Context[zmq.Socket[bytes]]",
        address: str,
        cluster_key: str | None,
        inactive_timeout_sec: float,
        on_replies: Callable[["Link", list[Reply]], None],
        on_close: Callable[["Link"], None],
    ) -> None:
        self.address = address
        self.worker_id = ""  # set by the front when the worker joins
        self.role: Role | None = None  # what this front uses the worker for, in place of the role that it names
        self.closed = asyncio.Event()
        self._on_replies, self._on_close = on_replies, on_close
        self._loop = asyncio.get_running_loop()
        self._answered = asyncio.Event()
        self._socket = socket = context.socket(zmq.DEALER)
        socket.linger = socket.sndhwm = socket.rcvhwm = 0  # never wait, never drop
        # The worker's I/O thread answers these, however long its step takes. A frozen one is waited for until it thaws.
        socket.heartbeat_ivl = int(1000 * HEARTBEAT_SHARE * inactive_timeout_sec)
        socket.heartbeat_timeout = int(700 * inactive_timeout_sec)
        socket.handshake_ivl = 0
        socket.ipv6 = address.startswith("tcp://[")
        if cluster_key:
            curve.guard_client(socket, cluster_key)
        self._monitor = socket.get_monitor_socket(zmq.EVENT_DISCONNECTED)
        socket.connect(address)
        self._loop.add_reader(socket.fileno(), self._receive)
        self._loop.add_reader(self._monitor.fileno(), self._check_connection)
        self._loop.call_soon(self._check_connection)

    async def joined(self, timeout_sec: float) -> bool:
        """Wait for the worker's first answer, and close if none comes."""
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_sec):
                await self._answered.wait()
        if not self.worker_id:
            self.close()
        return bool(self.worker_id)

    def send(self, commands: list[Command]) -> None:
        self._socket.send(msgspec.msgpack.encode(commands))
        self._loop.call_soon(self._receive)  # ZeroMQ's descriptor signals edges, and a send can swallow one

    def close(self) -> None:
        if self.closed.is_set():
            return
        self.closed.set()
        self._answered.set()
        self._socket.disable_monitor()
        for socket in (self._monitor, self._socket):
            self._loop.remove_reader(socket.fileno())
            socket.close()
        self._on_close(self)

    def _check_connection(self) -> None:
        if not self.closed.is_set() and self._monitor.poll(0):
            self._receive()
            self.close()

    def _receive(self) -> None:
        replies: list[Reply] = []
        # Asking is cheaper than the exception that a read of nothing raises.
        while not self.closed.is_set() and cast(int, self._socket.get(_EVENTS)) & _READABLE:
            if len(replies) == _MAX_UPDATES_AT_ONCE:
                self._loop.call_soon(self._receive)
                break
            try:
                replies.append(_decode_reply(self._socket.recv()))
            except msgspec.DecodeError as error:
                logger.error("cannot read the worker at %s; is it another version? %r", self.address, str(error))
                self.close()  # it may have held tokens, so the worker's requests cannot go on here
                return
        if replies:
            self._on_replies(self, replies)
            if self.worker_id:
                self._answered.set()
