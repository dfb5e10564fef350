"""Lets peers read this worker's arena."""

import logging
import secrets
import socket
import time
from contextlib import ExitStack
from pathlib import Path
from threading import Lock, Thread

import msgspec

from ekiden.core.errors import StartupError
from ekiden.worker.bell import Bell, wait_readable
from ekiden.worker.memory import nixl_agent, wire
from ekiden.worker.memory.arena import Arena
from ekiden.worker.memory.movers import compile_copies, open_mover
from ekiden.worker.memory.spans import SPAN_BYTES, all_in_source, batches, decode

logger = logging.getLogger(__name__)

# Connections that have yet to prove themselves. The oldest gives way, so that silent ones cannot lock readers out.
MAX_STRANGERS = 64
MAX_READERS = 256
ACCEPT_RETRY_SEC = 0.1


class Exporter:
    """One thread accepts, and each connection has its own, so that a stalled reader holds up no other.

    Whoever holds `source` can read every page, so it must travel privately.
    """

    def __init__(
        self,
        arena: Arena,
        folder: Path,
        host: str | None,
        guarded: bool,
        port: int = 0,
        name: str = "arena",
        backend: str = "DEFAULT",
    ) -> None:
        """`name` is that of its Unix socket in `folder`. A NIXL `backend` is offered beside the other transports."""
        compile_copies(arena)
        self._arena = arena
        self._lock = Lock()
        self._strangers: list[socket.socket] = []
        self._readers: list[socket.socket] = []
        self._threads: list[Thread] = []
        path = None if arena.descriptor is None else folder.absolute() / name
        with ExitStack() as undo:
            try:
                self._listeners = _listen(host or "127.0.0.1", port, path, undo)
                self._introduction = self._start_agent(undo) if backend in nixl_agent.BACKENDS else None
            except OSError as error:
                raise StartupError(f"cannot offer KV pages on {host or '127.0.0.1'} and in {folder}: {error}") from None
            self._closing = Bell()
            undo.callback(self._closing.close)
            self._undo = undo.pop_all()
        self._source = wire.Source(
            secret=secrets.token_bytes(wire.TOKEN_BYTES),
            guarded=guarded,
            tcp_port=self._listeners[0].getsockname()[1],
            socket_path=None if path is None else str(path),
            device_type=arena.tensor.device.type,
            pages=arena.pages,
            page_bytes=arena.page_bytes,
            offers_nixl=self._introduction is not None,
        )
        self.source = msgspec.msgpack.encode(self._source)
        self._acceptor = Thread(target=self._accept, name="exporter", daemon=True)
        self._acceptor.start()

    def close(self) -> None:
        if self._acceptor.is_alive():
            self._closing.ring()
            self._acceptor.join()
        self._undo.close()
        with self._lock:
            for connection in self._strangers + self._readers:
                wire.hang_up(connection)
        for thread in self._threads:
            thread.join()

    def _start_agent(self, undo: ExitStack) -> bytes:
        nixl_agent.load_nixl()
        agent = nixl_agent.Agent(self._arena, self._listeners[0].getsockname()[0], serving=True)
        undo.callback(agent.close)
        return agent.introduce()

    def _accept(self) -> None:
        listeners = {listener.fileno(): listener for listener in self._listeners}
        while self._closing.fileno() not in (ready := wait_readable([self._closing.fileno(), *listeners])):
            for descriptor in ready:
                try:
                    self._admit(listeners[descriptor].accept()[0])
                except (OSError, RuntimeError) as error:  # out of descriptors or threads, for now
                    logger.debug("could not take a connection: %s", str(error))
                    time.sleep(ACCEPT_RETRY_SEC)

    def _admit(self, connection: socket.socket) -> None:
        thread = Thread(target=self._serve, args=(connection,), name="exporter-connection", daemon=True)
        with self._lock:
            thread.start()
            if len(self._strangers) == MAX_STRANGERS:
                wire.hang_up(self._strangers.pop(0))
            self._strangers.append(connection)
        self._threads = [*filter(Thread.is_alive, self._threads), thread]

    def _serve(self, connection: socket.socket) -> None:
        try:
            channel = wire.Channel(connection, self._source, "owner")
            with self._lock:
                if connection not in self._strangers or len(self._readers) == MAX_READERS:
                    raise ConnectionError("too many connections")
                self._strangers.remove(connection)
                self._readers.append(connection)
            if connection.family == socket.AF_UNIX:
                self._lend_descriptor(connection)
            else:
                self._send_spans(channel)
                self._introduce(channel)
        except OSError as error:
            logger.debug("dropped a connection for KV pages: %s", str(error))
        finally:
            with self._lock:
                for group in (self._strangers, self._readers):
                    if connection in group:
                        group.remove(connection)
                connection.close()

    def _lend_descriptor(self, connection: socket.socket) -> None:
        assert self._arena.descriptor is not None
        socket.send_fds(connection, [b"!"], [self._arena.descriptor])
        # The reader keeps its mapping for as long as this stays open.
        wait_readable([connection.fileno()])

    def _send_spans(self, channel: wire.Channel) -> None:
        """Returns at an empty request."""
        mover = open_mover(self._arena)
        while request := channel.receive_message():
            if len(request) % SPAN_BYTES:
                raise ConnectionError("a request is malformed")
            if not all_in_source(spans := decode(request), self._arena.pages, self._arena.page_bytes):
                raise ConnectionError("a span is out of range")
            for frame in batches(spans, wire.FRAME_BYTES):
                mover.send(frame, channel)

    def _introduce(self, channel: wire.Channel) -> None:
        if self._introduction:
            channel.send_message(self._introduction)
            # The reader trusts our agent for as long as this stays open.
            wait_readable([channel.connection.fileno()])


def _listen(host: str, port: int, path: Path | None, undo: ExitStack) -> list[socket.socket]:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listeners = [undo.enter_context(socket.create_server((host, port), family=family))]
    if path is not None:
        path.unlink(missing_ok=True)  # a killed worker's
        listeners.append(undo.enter_context(socket.socket(socket.AF_UNIX)))
        listeners[-1].bind(str(path))
        undo.callback(path.unlink, missing_ok=True)
        listeners[-1].listen()
    for listener in listeners:
        listener.setblocking(False)
    return listeners
