"""A worker's loop: messages in, a step, updates and actions out."""

import logging
import socket
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NoReturn, cast

import msgspec
import zmq

from ekiden.core.errors import StartupError, WorkerError
from ekiden.core.handoff import messages as handoff
from ekiden.core.messages import Command, Hello, Launch, Reply, Update
from ekiden.curve import guard_server
from ekiden.flight.format import Kind
from ekiden.worker.bell import Bell
from ekiden.worker.grammars.compiler import Compiler
from ekiden.worker.grammars.gate import Gate
from ekiden.worker.peers import Peers
from ekiden.worker.worker import Worker

logger = logging.getLogger(__name__)

# How often deadlines are checked while there is nothing to compute.
TICK_MS = 50
# Messages are taken in for this long, or for half as long as the last step took, so a burst cannot idle the device.
LEAST_INTAKE_SEC = 0.002


class Server:
    def __init__(self, worker: Worker, launch: Launch) -> None:
        self._worker, self._engine, self._recorder = worker, worker.engine, worker.recorder
        self._fronts: dict[bytes, Hello] = {}
        self._dropped_client = False
        self._step_sec = 0.0
        self._decoder = msgspec.msgpack.Decoder(list[Command | handoff.ReaderMessage])
        self._encoder = msgspec.msgpack.Encoder()
        self._socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.ROUTER)
        # No update is ever dropped, and sending to a client that has gone says so.
        self._socket.setsockopt(zmq.SNDHWM, 0)
        self._socket.setsockopt(zmq.ROUTER_MANDATORY, 1)
        self._socket.bind(f"ipc://{launch.socket_path}")
        self._poller = zmq.Poller()
        self._poller.register(self._socket, zmq.POLLIN)
        self._gate = Gate(self._engine, Compiler(launch))
        self._poller.register(self._gate.fileno(), zmq.POLLIN)
        if worker.store:
            self._poller.register(worker.store.bell.fileno(), zmq.POLLIN)
        self._peers: Peers | None = None
        if launch.peering and worker.readers:
            self._peers = Peers(self._poller, worker.readers, launch.peering.key)
            self._helper = ThreadPoolExecutor(1, "ekiden-step")
            self._bell = Bell()
            self._poller.register(self._bell.fileno(), zmq.POLLIN)
            worker.wait_for = self._serve_during
            if launch.peering.host:
                worker.info.tcp_port = self._listen(launch.peering.host, launch.peering.key)

    def run(self) -> NoReturn:
        busy = False
        while True:
            if not busy:
                self._recorder.enter(Kind.IDLE)
                self._poller.poll(None if self._gate.idle else TICK_MS)
            self._recorder.enter(Kind.RECEIVE)
            self._listen_for(0)
            self._dropped_client, start_sec = False, time.monotonic()
            # Dropping a client changes the stats after some fronts were sent them, so it takes another turn.
            busy = self._worker.step(self._flush) or self._dropped_client
            self._step_sec = time.monotonic() - start_sec

    def _listen(self, host: str, cluster_key: str | None) -> int:
        # A listener keeps the options that were set when it was bound, so the private socket stays unguarded.
        if cluster_key:
            guard_server(self._socket, cluster_key)
        self._socket.tcp_keepalive = 1  # a host may vanish without closing anything
        try:
            address = socket.getaddrinfo(host, None, socket.AF_INET6 if ":" in host else socket.AF_INET)[0][4][0]
            self._socket.ipv6 = ":" in host
            self._socket.bind(f"tcp://[{address}]:*" if ":" in host else f"tcp://{address}:*")
        except (OSError, zmq.ZMQError) as error:
            raise StartupError(f"the worker cannot listen on {host}: {error}") from None
        return int(cast(bytes, self._socket.last_endpoint).rpartition(b":")[2])

    def _serve_during(self, work: Callable[[], None]) -> None:
        """Answer peers while a long step runs, or each hop of a handoff would wait for one."""
        done = self._helper.submit(work)
        done.add_done_callback(lambda _: self._bell.ring())
        while self._bell.fileno() not in self._listen_for(TICK_MS):
            self._act()
        self._bell.clear()
        done.result()

    def _listen_for(self, timeout_ms: int | None) -> dict[object, int]:
        ready: dict[object, int] = dict(self._poller.poll(timeout_ms))
        now_sec = time.monotonic()
        heard_all = self._socket not in ready or self._take_in(now_sec)
        if self._gate.fileno() in ready:
            self._gate.release()
        if (store := self._worker.store) and store.bell.fileno() in ready:
            store.bell.clear()  # the next step looks at what has ended
        if self._peers:
            for message in self._peers.receive(ready):
                self._recorder.transfer(message)
                self._engine.receive(b"", message, now_sec)
            for rank, read in self._peers.readers.finished(ready):
                self._recorder.read_ended(read.ticket, read.succeeded)
                self._engine.on_read_ended(read.ticket, rank, read.succeeded, now_sec)
        if heard_all:  # or an answer that is still queued would look like silence
            self._gate.tick(now_sec)
        return ready

    def _take_in(self, now_sec: float) -> bool:
        """Receive messages while there is time, and say whether none is left."""
        deadline_sec = now_sec + max(self._step_sec / 2, LEAST_INTAKE_SEC)
        while cast(int, self._socket.get(zmq.EVENTS)) & zmq.POLLIN:
            if time.monotonic() > deadline_sec:
                return False
            self._receive(now_sec)
        return True

    def _receive(self, now_sec: float) -> None:
        client, *frames = self._socket.recv_multipart()
        try:
            messages = self._decoder.decode(frames[-1])
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            logger.warning("dropped a malformed message: %.200r", str(error))
            return
        for message in messages:
            if isinstance(message, Hello):
                self._greet(client, message)
            else:
                self._recorder.transfer(message)
                self._gate.receive(client, message, now_sec)

    def _greet(self, front: bytes, hello: Hello) -> None:
        self._fronts[front] = hello
        version, blocks = self._engine.follow_cache() if hello.follow_cache else (0, [])
        stats = self._gate.stats()
        self._send(
            front, msgspec.structs.replace(self._worker.info, stats=stats, cached_blocks=blocks, cache_version=version)
        )

    def _flush(self) -> None:
        updates, changes = self._gate.take_updates(), self._engine.take_cache_changes()
        for front in self._fronts.keys() | updates.keys():
            update = updates.get(front) or Update(self._gate.stats())
            if changes and front in self._fronts and self._fronts[front].follow_cache:
                update.cache_changes = changes
            self._send(front, update)
        self._act()  # last, as a front that turns out to have gone leaves fetches to abandon

    def _act(self) -> None:
        while actions := self._engine.take_actions():
            for action in actions:
                self._recorder.transfer(action)
                match action, self._peers:
                    case handoff.TellReader(client, message), _:
                        self._send(client, message)
                    case handoff.Warn(message), _:
                        logger.warning("%s", message)
                    case handoff.Exit(reason), _:
                        raise WorkerError(reason)
                    case handoff.TellOwner() as told, Peers() as peers:
                        peers.tell(told)
                    case handoff.StartRead() | handoff.AbortRead() as order, Peers() as peers:
                        peers.readers.order(order)

    def _send(self, client: bytes, message: Reply | handoff.OwnerMessage) -> None:
        try:
            self._socket.send(client, zmq.SNDMORE)
            self._socket.send(self._encoder.encode(message))
        except zmq.ZMQError as error:
            if error.errno != zmq.EHOSTUNREACH:
                raise
            self._dropped_client = True
            self._fronts.pop(client, None)
            self._gate.drop_client(client, time.monotonic())
