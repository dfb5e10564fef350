"""A worker's connections to the owners that it fetches from: one for messages, and a transport for pages."""

import logging
from collections.abc import Iterator
from typing import NamedTuple

import msgspec
import zmq

from ekiden.core.handoff.messages import OwnerMessage, TellOwner
from ekiden.core.messages import Peer, PeerLost
from ekiden.curve import guard_client
from ekiden.worker.ranks.orders import Forget
from ekiden.worker.ranks.reading import Readers

logger = logging.getLogger(__name__)

# A connection that ends, or cannot be made.
_LOSS = zmq.EVENT_DISCONNECTED | zmq.EVENT_CLOSED | zmq.EVENT_CONNECT_RETRIED
# How long a peer's host may acknowledge nothing. Its kernel does that, however busy the peer is.
NETWORK_TIMEOUT_MS = 5000


class _Line(NamedTuple):
    socket: "zmq.Socket[bytes]"
    monitor: "zmq.Socket[bytes]"


class Peers:
    def __init__(self, poller: zmq.Poller, readers: Readers, cluster_key: str | None) -> None:
        self.readers, self._poller, self._cluster_key = readers, poller, cluster_key
        self._lines: dict[str, _Line] = {}  # by incarnation: an address may pass to another worker
        self._unreachable: list[str] = []
        self._decoder = msgspec.msgpack.Decoder(OwnerMessage)
        for descriptor in readers.descriptors():
            poller.register(descriptor, zmq.POLLIN)

    def tell(self, action: TellOwner) -> None:
        """Never blocks: ZeroMQ queues whatever a slow peer has not taken."""
        try:
            line = self._lines.get(action.owner.id) or self._dial(action.owner)
            line.socket.send(msgspec.msgpack.encode([action.message]), zmq.NOBLOCK)
        except zmq.ZMQError as error:
            logger.warning("cannot reach worker %r at %r: %s", action.owner.id, action.owner.address, error)
            self._unreachable.append(action.owner.id)

    def receive(self, ready: dict[object, int]) -> Iterator[OwnerMessage | PeerLost]:
        for peer_id, line in list(self._lines.items()):
            while line.socket in ready and line.socket.poll(0):
                try:
                    yield self._decoder.decode(line.socket.recv_multipart()[-1])
                except msgspec.DecodeError as error:
                    logger.warning("dropped a malformed message of worker %r: %r", peer_id, str(error))
            if line.monitor in ready:
                self._hang_up(peer_id)
                yield PeerLost(peer_id, unreachable=True)
        while self._unreachable:
            yield PeerLost(self._unreachable.pop(), unreachable=True)

    def _dial(self, owner: Peer) -> _Line:
        socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.DEALER)
        socket.linger = socket.sndhwm = socket.rcvhwm = 0
        socket.connect_timeout = socket.tcp_maxrt = NETWORK_TIMEOUT_MS
        # A reader that waits for an offer sends nothing that could go unacknowledged.
        socket.tcp_keepalive = socket.tcp_keepalive_idle = socket.tcp_keepalive_intvl = 1
        socket.ipv6 = "[" in owner.address
        if self._cluster_key and owner.address.startswith("tcp://"):
            guard_client(socket, self._cluster_key)
        line = self._lines[owner.id] = _Line(socket, socket.get_monitor_socket(_LOSS))
        for each in line:
            self._poller.register(each, zmq.POLLIN)
        try:
            socket.connect(owner.address)
        except zmq.ZMQError:
            self._hang_up(owner.id)
            raise
        return line

    def _hang_up(self, peer_id: str) -> None:
        line = self._lines.pop(peer_id)
        line.socket.disable_monitor()
        for each in line:
            self._poller.unregister(each)
            each.close(linger=0)
        self.readers.order(Forget(peer_id))
