"""What passes between rank 0 and another rank, beside the tensors."""

from multiprocessing.connection import Connection
from threading import Lock

import msgspec
from msgspec import Struct

from ekiden.core.handoff.messages import AbortRead, StartRead, Ticket
from ekiden.core.plan import Plan


class Step(Struct, tag=True):
    plan: Plan


class Logits(Struct, tag=True):
    rows: list[int]


class Forget(Struct, tag=True):
    """Fail the reads from this owner, and drop the link to it."""

    owner_id: str


class ReadEnded(Struct, tag=True):
    ticket: Ticket
    succeeded: bool


ReadOrder = StartRead | AbortRead | Forget
Message = Step | Logits | ReadOrder | ReadEnded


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
