"""What passes between rank 0 and another rank, beside the tensors."""

from multiprocessing.connection import Connection
from threading import Lock

import msgspec
from msgspec import Struct

from ekiden.core.handoff.messages import Ticket
from ekiden.core.plan import Plan


class Step(Struct, tag=True):
    plan: Plan


class Logits(Struct, tag=True):
    rows: list[int]


class Read(Struct, tag=True):
    """Copy this rank's part of an offer."""

    ticket: Ticket
    owner_id: str
    host: str
    source: bytes
    pairs: list[tuple[int, int]]
    groups: list[int]


class Abort(Struct, tag=True):
    ticket: Ticket


class Forget(Struct, tag=True):
    owner_id: str


class ReadEnded(Struct, tag=True):
    ticket: Ticket
    succeeded: bool


Message = Step | Logits | Read | Abort | Forget | ReadEnded


class Line:
    """One end of a socket pair. Any thread may send."""

    def __init__(self, descriptor: int) -> None:
        self._connection, self._sending = Connection(descriptor), Lock()
        self._decoder = msgspec.msgpack.Decoder(Message)

    def fileno(self) -> int:
        return self._connection.fileno()

    def send(self, message: Message) -> None:
        with self._sending:
            self._connection.send_bytes(msgspec.msgpack.encode(message))

    def receive(self) -> Message:
        message: Message = self._decoder.decode(self._connection.recv_bytes())
        return message
