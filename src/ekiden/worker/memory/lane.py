"""The thread that carries out reads from one owner, in order."""

import logging
import socket
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from threading import Lock, Thread

from ekiden.worker.bell import Bell, wait_readable
from ekiden.worker.memory import wire
from ekiden.worker.memory.arena import Arena
from ekiden.worker.memory.links import Link, MappedLink, NixlLink, TcpLink
from ekiden.worker.memory.movers import open_mover
from ekiden.worker.memory.spans import Spans

logger = logging.getLogger(__name__)


@dataclass(eq=False)
class Read:
    ticket: Hashable
    spans: Spans = field(init=False)  # set before a lane takes it
    aborted: bool = False
    transport: str | None = None  # set once every byte is in place


class Lane:
    """A read stays queued until there is a link, so aborting it never waits for a name server or a handshake.

    The thread ends when it has neither a link nor a read. `report` is called once for every read that was taken.
    """

    def __init__(
        self, arena: Arena, host: str, source: wire.Source, best: type[Link], report: Callable[[Read], None]
    ) -> None:
        self._arena, self._host, self._source, self._best, self._report = arena, host, source, best, report
        self._lock = Lock()  # guards what follows, and is never held while waiting
        self._queue: deque[Read] = deque()
        self._running: tuple[Read, Link] | None = None
        self._connection: socket.socket | None = None
        self._ended = False
        self._bell = Bell()
        self.thread = Thread(target=self._run, name="copier", daemon=True)

    def take(self, read: Read) -> bool:
        """False if the lane has ended."""
        with self._lock:
            if not self._ended:
                self._queue.append(read)
                self._bell.ring()
            return not self._ended

    def abort(self, read: Read) -> None:
        with self._lock:
            read.aborted = True
            if read in self._queue:
                self._queue.remove(read)
                self._report(read)
            elif self._running and self._running[0] is read:
                self._running[1].interrupt()

    def end(self) -> None:
        """Fail every read that is not done, and drop the link."""
        with self._lock:
            self._ended = True
            while self._queue:
                self._report(self._queue.popleft())
            if self._running:
                self._running[0].aborted = True
            if self._connection:
                wire.hang_up(self._connection)

    def _run(self) -> None:
        try:
            while self._has_work():
                link = self._connect()
                try:
                    self._serve(link)
                finally:
                    link.close()
        except Exception as error:
            if not self._ended:
                logger.warning("cannot read KV pages from %s:%d: %s", self._host, self._source.tcp_port, repr(error))
        finally:
            self.end()
            self._hold(None)
            self._bell.close()

    def _has_work(self) -> bool:
        with self._lock:
            self._ended = not self._queue
            return not self._ended

    def _connect(self) -> Link:
        mover, failures = open_mover(self._arena), []
        for kind, family, address in self._routes():
            try:
                self._hold(connection := socket.socket(family))
                connection.settimeout(wire.HANDSHAKE_SEC)
                connection.connect(address)
                if self._ended:  # not every system remembers a hang-up from before the connection was made
                    raise ConnectionAbortedError
                link = kind(connection, self._source, mover)
            except OSError as error:
                failures.append(f"no {kind.transport} link: {error}")
                logger.debug("%s", failures[-1])
                continue
            if self._best is NixlLink and kind is not NixlLink:
                reason = "; ".join(failures) or "it does not offer NIXL"
                logger.warning("reading KV pages from %s over TCP in place of NIXL: %s", self._host, reason)
            return link
        raise ConnectionError("; ".join(failures))

    def _routes(self) -> Iterator[tuple[type[Link], socket.AddressFamily, str | tuple[object, ...]]]:
        """The fastest first."""
        source = self._source
        alike = source.device_type == self._arena.tensor.device.type
        if self._best is MappedLink and source.socket_path and alike:
            yield MappedLink, socket.AF_UNIX, source.socket_path
        for family, *_, address in socket.getaddrinfo(self._host, source.tcp_port, type=socket.SOCK_STREAM):
            if self._best is NixlLink and source.offers_nixl:
                yield NixlLink, family, address
            yield TcpLink, family, address

    def _hold(self, connection: socket.socket | None) -> None:
        """Replace the connection that `end` would hang up."""
        with self._lock:
            if self._connection:
                self._connection.close()
            self._connection = connection
            if connection and self._ended:
                raise ConnectionAbortedError

    def _serve(self, link: Link) -> None:
        """Returns when the link is of no more use."""
        bell, connection, used = self._bell.fileno(), link.connection.fileno(), False
        # Between reads an owner says nothing, so a readable connection is a closed one.
        while (ready := wait_readable([bell, connection], 0 if self._queue else link.idle_sec)) or self._queue:
            if connection in ready:
                if not used:
                    raise ConnectionError("the owner hung up at once")  # and would again
                return
            self._bell.clear()
            with self._lock:
                if not self._queue:
                    continue
                read = self._queue.popleft()
                self._running = (read, link)
            self._copy(read, link)
            used = True

    def _copy(self, read: Read, link: Link) -> None:
        try:
            with closing(link.copy(read.spans)) as steps:
                if not any(read.aborted for _ in steps):
                    read.transport = link.transport
        except OSError:
            if not read.aborted:
                raise
        finally:
            with self._lock:
                self._running = None
                self._report(read)
