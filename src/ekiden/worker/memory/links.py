"""The transports. A link is a reader's way into the arena of one incarnation of one owner."""

import os
import socket
import time
from abc import ABC, abstractmethod
from collections.abc import Generator
from contextlib import ExitStack, suppress

from ekiden.worker.bell import wait_readable
from ekiden.worker.memory import wire
from ekiden.worker.memory.movers import Mover
from ekiden.worker.memory.nixl_agent import Agent
from ekiden.worker.memory.spans import Spans, batches, encode


class Link(ABC):
    """Used by one thread, but for `interrupt`. It is good until its connection closes or a copy raises."""

    transport: str
    # How long it is kept while unused.
    idle_sec: float | None = None

    def __init__(self, connection: socket.socket, source: wire.Source, mover: Mover) -> None:
        self.connection, self._mover = connection, mover
        self._channel = wire.Channel(connection, source, "reader")

    @abstractmethod
    def copy(self, spans: Spans) -> Generator[None, None, None]:
        """Yields where the copy may be given up. Once it has ended or been closed, nothing is still writing."""

    @abstractmethod
    def interrupt(self) -> None:
        """Make a running copy yield or raise soon, whatever the owner does."""

    @abstractmethod
    def close(self) -> None:
        """Give back all but the connection."""


class MappedLink(Link):
    transport = "shared"

    def __init__(self, connection: socket.socket, source: wire.Source, mover: Mover) -> None:
        super().__init__(connection, source, mover)
        descriptors = socket.recv_fds(connection, 1, 1)[1]
        if not descriptors:
            raise ConnectionError("the owner sent no descriptor")
        self._mapping = ExitStack()
        try:
            self._address = self._mapping.enter_context(mover.mapped(descriptors[0], source.pages * source.page_bytes))
        finally:
            os.close(descriptors[0])

    def copy(self, spans: Spans) -> Generator[None, None, None]:
        for batch in batches(spans, self._mover.copy_bytes):
            self._mover.copy(self._address, batch)
            yield

    def interrupt(self) -> None:
        pass  # a copy never waits for the owner

    def close(self) -> None:
        self._mapping.close()


class TcpLink(Link):
    transport = "tcp"
    # The reader leaves well before the owner would take its silence for a stall.
    idle_sec = wire.FRAME_SEC / 2

    def copy(self, spans: Spans) -> Generator[None, None, None]:
        for request in batches(spans, wire.REQUEST_BYTES):
            self._channel.send_message(encode(request))
            for frame in batches(request, wire.FRAME_BYTES):
                self._mover.receive(frame, self._channel)
                yield

    def interrupt(self) -> None:
        wire.hang_up(self.connection)

    def close(self) -> None:
        pass


class NixlLink(Link):
    """NIXL cannot stop one read, so each link has an agent of its own, which can be ended.

    The connection brings the owner's metadata, and from then on only shows that the owner lives.
    """

    transport = "nixl"
    batch_bytes = 256 << 20
    poll_sec = 0.001
    # An agent is slow to make, so a batch that was given up has this long to end by itself.
    grace_sec = 1.0

    def __init__(self, connection: socket.socket, source: wire.Source, mover: Mover) -> None:
        super().__init__(connection, source, mover)
        self._channel.send_message(b"")
        introduction = self._channel.receive_message()
        self._agent = Agent(mover.arena, connection.getsockname()[0], serving=False)
        try:
            self._agent.meet(introduction)
            self._agent.start_probe()
            self._finish(wire.HANDSHAKE_SEC)
        except OSError:
            self.close()
            raise

    def copy(self, spans: Spans) -> Generator[None, None, None]:
        at_rest = False
        try:
            for batch in batches(spans, self.batch_bytes):
                self._agent.start_read(batch)
                yield from self._wait(wire.FRAME_SEC)
            at_rest = True
        except GeneratorExit:
            with suppress(OSError):
                self._finish(self.grace_sec)
                at_rest = True
        finally:
            if not at_rest:
                self.close()
                wire.hang_up(self.connection)

    def interrupt(self) -> None:
        pass  # a copy yields while it waits

    def close(self) -> None:
        self._agent.close()

    def _finish(self, limit_sec: float) -> None:
        for _ in self._wait(limit_sec):
            pass

    def _wait(self, limit_sec: float) -> Generator[None, None, None]:
        deadline_sec, reading = time.monotonic() + limit_sec, True
        while reading:
            reading = self._agent.is_reading()
            # Also after the last byte: on one host UCX knows the owner only by its process id, which can be reused.
            if wait_readable([self.connection.fileno()], self.poll_sec if reading else 0):
                raise ConnectionError("the connection was closed")
            if reading and time.monotonic() > deadline_sec:
                raise TimeoutError("the other end stalled")
            yield
