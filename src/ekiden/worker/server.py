"""A worker's socket: commands in, updates out."""

import logging
import time
from typing import NoReturn

import msgspec
import zmq

from ekiden.core.messages import Cancel, Command, Reply, Submit, Update
from ekiden.worker.worker import Worker

logger = logging.getLogger(__name__)


class Server:
    def __init__(self, worker: Worker, socket_path: str) -> None:
        self._worker, self._engine = worker, worker.engine
        self._fronts: set[bytes] = set()
        self._decoder = msgspec.msgpack.Decoder(list[Command])
        self._encoder = msgspec.msgpack.Encoder()
        self._socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.ROUTER)
        # No update is ever dropped, and sending to a front that has gone says so.
        self._socket.setsockopt(zmq.SNDHWM, 0)
        self._socket.setsockopt(zmq.ROUTER_MANDATORY, 1)
        self._socket.bind(f"ipc://{socket_path}")

    def run(self) -> NoReturn:
        while True:
            if self._engine.idle:
                self._receive()
            while self._socket.getsockopt(zmq.EVENTS) & zmq.POLLIN.value:
                self._receive()
            self._worker.step(self._send_updates)

    def _receive(self) -> None:
        front, *frames = self._socket.recv_multipart()
        try:
            commands = self._decoder.decode(frames[-1])
        except msgspec.DecodeError as error:
            logger.warning("dropped a malformed message: %r", str(error))
            return
        now_sec = time.monotonic()
        for command in commands:
            if isinstance(command, Submit):
                self._engine.submit(front, command, now_sec)
            elif isinstance(command, Cancel):
                self._engine.cancel(front, command.id)
            else:
                self._fronts.add(front)
                self._send(front, self._worker.info)

    def _send_updates(self) -> None:
        updates = self._engine.take_updates()
        for front in self._fronts | updates.keys():
            self._send(front, updates.get(front) or Update(self._engine.stats()))

    def _send(self, front: bytes, reply: Reply) -> None:
        try:
            self._socket.send(front, zmq.SNDMORE)
            self._socket.send(self._encoder.encode(reply))
        except zmq.ZMQError as error:
            if error.errno != zmq.EHOSTUNREACH:
                raise
            self._fronts.discard(front)
            self._engine.drop_client(front)
