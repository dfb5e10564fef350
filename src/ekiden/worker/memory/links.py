"""The transports. A link is a reader's way into the arena of one incarnation of one owner."""

import os
import socket
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import ExitStack

from ekiden.worker.memory import wire
from ekiden.worker.memory.movers import Mover
from ekiden.worker.memory.spans import Spans, batches


class Link(ABC):
    """Used by one thread, but for `interrupt`. It is good until its connection closes or a copy raises."""

    transport: str
    # How long it is kept while unused.
    idle_sec: float | None = None

    def __init__(self, connection: socket.socket, source: wire.Source, mover: Mover) -> None:
        self.connection, self._mover = connection, mover
        self._channel = wire.Channel(connection, source, "reader")

    @abstractmethod
    def copy(self, spans: Spans) -> Iterator[None]:
        """Yields where the copy may be given up, with nothing still writing."""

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

    def copy(self, spans: Spans) -> Iterator[None]:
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

    def copy(self, spans: Spans) -> Iterator[None]:
        for request in batches(spans, wire.REQUEST_BYTES):
            self._channel.send_request(request)
            for frame in batches(request, wire.FRAME_BYTES):
                self._mover.receive(frame, self._channel)
                yield

    def interrupt(self) -> None:
        wire.hang_up(self.connection)

    def close(self) -> None:
        pass
