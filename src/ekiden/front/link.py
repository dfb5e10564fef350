"""The connection to one worker: commands out, updates in and on to their choices."""

import asyncio
import logging
import time
from collections.abc import Iterable

import msgspec
import zmq
from msgspec import structs

from ekiden.core.errors import RequestError, StartupError, WorkerError
from ekiden.core.messages import Cancel, Command, Finished, Hello, Stats, Update, WorkerInfo
from ekiden.front.choice import Choice

logger = logging.getLogger(__name__)

HELLO_TIMEOUT_SEC = 30.0
# Updates that have piled up are read together, so that their tokens share a write; the cap keeps the loop responsive.
_MAX_UPDATES_AT_ONCE = 64

_decode_update = msgspec.msgpack.Decoder(Update).decode


class Link:
    """Belongs to the event loop that made it."""

    info: WorkerInfo  # set by `greet`

    def __init__(self, context: "zmq.Context[zmq.Socket[bytes]]", address: str) -> None:
        self.stats = Stats()
        self.closed_because: str | None = None
        self._loop = asyncio.get_running_loop()
        self._greeted = asyncio.Event()
        self._live: dict[int, Choice] = {}
        self._outbox: list[Command] = []
        self._socket = context.socket(zmq.DEALER)
        self._socket.linger = self._socket.sndhwm = self._socket.rcvhwm = 0  # never wait, never drop
        self._monitor = self._socket.get_monitor_socket(zmq.EVENT_DISCONNECTED)
        self._socket.connect(address)
        self._loop.add_reader(self._socket.fileno(), self._receive)
        self._loop.add_reader(self._monitor.fileno(), self._check_connection)
        self._check_connection()

    async def greet(self) -> None:
        self._send(Hello())
        try:
            await asyncio.wait_for(self._greeted.wait(), HELLO_TIMEOUT_SEC)
        except TimeoutError:
            self.close("the worker does not answer")
        if self.closed_because:
            raise StartupError(self.closed_because)

    def submit(self, choices: Iterable[Choice]) -> None:
        for choice in choices:
            if self.closed_because:
                choice.fail(WorkerError(self.closed_because))
            else:
                choice.worker = self.info.id
                self._live[choice.submit.id] = choice
                self._send(choice.submit)

    def cancel(self, choice: Choice) -> None:
        if self._drop(choice):
            choice.advance("cancelled")

    def close(self, reason: str) -> None:
        """Requests in flight and later ones fail with this reason."""
        if self.closed_because:
            return
        self.closed_because, self.stats = reason, structs.replace(self.stats, running=0, waiting=0, pages_held=0)
        self._greeted.set()
        self._socket.disable_monitor()
        for socket in (self._monitor, self._socket):
            self._loop.remove_reader(socket.fileno())
            socket.close()
        while self._live:
            self._live.popitem()[1].fail(WorkerError(reason))

    def _drop(self, choice: Choice) -> bool:
        live = self._live.pop(choice.submit.id, None) is not None
        if live:
            self._send(Cancel(choice.submit.id))
        return live

    def _send(self, command: Command) -> None:
        """Commands of one turn of the loop leave as one message."""
        if not self._outbox:
            self._loop.call_soon(self._flush)
        self._outbox.append(command)

    def _flush(self) -> None:
        commands, self._outbox = self._outbox, []
        if not self.closed_because:
            self._socket.send(msgspec.msgpack.encode(commands))
            self._receive()  # ZeroMQ's descriptor signals edges, and a send can swallow one

    def _check_connection(self) -> None:
        if not self.closed_because and self._monitor.poll(0):
            self._receive()
            logger.error("the worker has died")
            self.close("the worker has died")

    def _receive(self) -> None:
        for _ in range(_MAX_UPDATES_AT_ONCE):
            if self.closed_because:
                return
            try:
                message = self._socket.recv(zmq.NOBLOCK)
            except zmq.Again:
                return
            if self._greeted.is_set():
                self._deliver(_decode_update(message))
            else:
                self.info = msgspec.msgpack.decode(message, type=WorkerInfo)
                self.stats = self.info.stats
                self._greeted.set()
        self._loop.call_soon(self._receive)

    def _deliver(self, update: Update) -> None:
        self.stats = update.stats
        find = self._live.get  # an update may still name a choice that was cancelled
        for id, scores in update.prompt_scores:
            if choice := find(id):
                choice.prompt_scores += scores
        for started in update.started:
            if choice := find(started.id):
                choice.started, choice.started_at = started, time.monotonic()
        for index in sorted(update.scores):
            if choice := find(update.ids[index]):
                choice.scores.append(update.scores[index])
        grown = {}
        for id, token in zip(update.ids, update.tokens, strict=True):
            if choice := find(id):
                choice.tokens.append(token)
                if choice.incremental:
                    grown[id] = choice
        for finished in update.finished:
            grown.pop(finished.id, None)
            if choice := self._live.pop(finished.id, None):
                _finish(choice, finished)
        for choice in grown.values():
            choice.advance()
            if choice.finish_reason:  # a stop string, which the worker knows nothing of
                self._drop(choice)


def _finish(choice: Choice, finished: Finished) -> None:
    match finished.reason:
        case "invalid":
            choice.fail(RequestError(finished.message))
        case "error":
            choice.fail(WorkerError(finished.message))
        case reason:
            choice.advance(reason)
