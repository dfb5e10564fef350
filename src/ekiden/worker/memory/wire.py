"""What passes between an exporter and a copier.

Every connection opens with a handshake in which each side proves that it knows the exporter's secret. Over a Unix
socket the exporter then sends its arena's descriptor, and nothing more. Over TCP the copier sends requests, each a
message of spans, and the exporter answers with their bytes in frames whose sizes both sides can work out. An empty
request asks for what NIXL needs to reach the arena, and nothing follows its answer.
When guarded, every frame is encrypted and authenticated, under a key of that connection and direction.
"""

import hmac
import secrets
import socket
import struct
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Literal

from msgspec import Struct

from ekiden.worker.memory.spans import MAX_SPANS, SPAN_BYTES

if TYPE_CHECKING:
    from ekiden.worker.memory.cipher import FrameCipher

HANDSHAKE_SEC = 10.0
FRAME_SEC = 60.0
# Large enough that calls cost little, and small enough to stage.
FRAME_BYTES = 8 << 20
# A reader waits a round trip for each request.
REQUEST_BYTES = 1 << 32
LENGTH_BYTES = 4
MAX_MESSAGE_BYTES = MAX_SPANS * SPAN_BYTES
TOKEN_BYTES = 32  # of a secret, a nonce or a proof


class Source(Struct, frozen=True):
    """All that a reader needs, but for the name by which it reaches the owner's host."""

    secret: bytes
    guarded: bool
    tcp_port: int
    socket_path: str | None
    device_type: str
    pages: int
    page_bytes: int
    offers_nixl: bool


def hang_up(connection: socket.socket) -> None:
    """Wake whichever thread is blocked on the connection. Closing it is left to that thread."""
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)


class Channel:
    """Frames over a connection whose other end has proved itself. Any failure is an OSError, and final."""

    def __init__(self, connection: socket.socket, source: Source, side: Literal["owner", "reader"]) -> None:
        self.connection = connection
        self._ciphers: tuple[FrameCipher, FrameCipher] | None = None  # outward, inward
        over_tcp = connection.family != socket.AF_UNIX
        if over_tcp:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)  # a NIXL link's is silent for good
        self._limit_waits(HANDSHAKE_SEC)
        ours = secrets.token_bytes(TOKEN_BYTES)
        theirs = self._swap(ours)
        # Naming the side keeps a proof or a frame from being reflected to its sender.
        outward = side.encode() + ours + theirs
        inward = (b"reader" if side == "owner" else b"owner") + theirs + ours
        proof = self._swap(hmac.digest(source.secret, b"proof" + outward, "sha256"))
        if not hmac.compare_digest(proof, hmac.digest(source.secret, b"proof" + inward, "sha256")):
            raise ConnectionError("the other end does not know the secret")
        if source.guarded and over_tcp:
            from ekiden.worker.memory import cipher  # its library takes time and memory that most workers can save

            self._ciphers = (
                cipher.FrameCipher(hmac.digest(source.secret, b"key" + outward, "sha256")),
                cipher.FrameCipher(hmac.digest(source.secret, b"key" + inward, "sha256")),
            )
        self._limit_waits(FRAME_SEC)

    def send(self, buffers: list[memoryview]) -> None:
        deadline_sec = time.monotonic() + self._limit_sec
        for part in self._ciphers[0].seal(buffers) if self._ciphers else [buffers]:
            _move(part, self.connection.sendmsg, deadline_sec)

    def receive(self, buffers: list[memoryview]) -> None:
        deadline_sec = time.monotonic() + self._limit_sec
        for part in self._ciphers[1].unseal(buffers) if self._ciphers else [buffers]:
            _move(part, self._receive_some, deadline_sec)

    def send_message(self, message: bytes) -> None:
        """As two frames: its length, then its bytes."""
        self.send([memoryview(len(message).to_bytes(LENGTH_BYTES))])
        self.send([memoryview(message)])

    def receive_message(self) -> bytes:
        self.receive([length := memoryview(bytearray(LENGTH_BYTES))])
        if int.from_bytes(length) > MAX_MESSAGE_BYTES:
            raise ConnectionError("a message is too long")
        self.receive([message := memoryview(bytearray(int.from_bytes(length)))])
        return bytes(message)

    def _swap(self, ours: bytes) -> bytes:
        theirs = bytearray(len(ours))
        self.send([memoryview(ours)])
        self.receive([memoryview(theirs)])
        return bytes(theirs)

    def _limit_waits(self, limit_sec: float) -> None:
        # Python's own timeouts make a socket non-blocking, and a frame would then take the GIL once a packet.
        self._limit_sec = limit_sec
        self.connection.setblocking(True)
        timeval = struct.pack("ll", *divmod(int(limit_sec * 1e6), 10**6))
        for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
            self.connection.setsockopt(socket.SOL_SOCKET, option, timeval)

    def _receive_some(self, buffers: list[memoryview]) -> int:
        return self.connection.recvmsg_into(buffers, 0, socket.MSG_WAITALL)[0]


def _move(buffers: list[memoryview], move_some: Callable[[list[memoryview]], int], deadline_sec: float) -> None:
    left = [buffer for buffer in buffers if buffer]
    while left:
        if time.monotonic() > deadline_sec:
            raise TimeoutError("the other end stalled")
        try:
            moved = move_some(left)
        except BlockingIOError:
            raise TimeoutError("the other end stalled") from None
        if not moved:
            raise ConnectionError("the connection was closed")
        while left and moved >= len(left[0]):
            moved -= len(left.pop(0))
        if moved:
            left[0] = left[0][moved:]
