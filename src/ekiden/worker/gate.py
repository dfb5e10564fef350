"""Holds requests back while their grammars compile, so that the loop never waits for one."""

import socket
from collections import defaultdict
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple

from ekiden.core.engine import Engine, Message
from ekiden.core.errors import RequestError
from ekiden.core.messages import Cancel, Finished, Submit
from ekiden.worker.runner.compiler import Compiler


class _Held(NamedTuple):
    prepared: Future[Submit]
    arrived_sec: float


class Gate:
    def __init__(self, engine: Engine, compiler: Compiler) -> None:
        self._engine, self._compiler = engine, compiler
        self._threads = ThreadPoolExecutor(1, "ekiden-grammar")
        self._held: dict[tuple[bytes, int], _Held] = {}
        self._refusals: defaultdict[bytes, list[Finished]] = defaultdict(list)
        self._bell, self._ringer = socket.socketpair()
        self._bell.setblocking(False)

    def __len__(self) -> int:
        return len(self._held)

    def fileno(self) -> int:
        """Readable when `release` has something to do."""
        return self._bell.fileno()

    def receive(self, client: bytes, message: Message, now_sec: float) -> None:
        match message:
            case Submit() if (client, message.id) in self._held:
                pass
            case Submit() if message.sampling.grammar is not None:
                prepared = self._threads.submit(self._compiler.prepare, message)
                prepared.add_done_callback(lambda _: self._ringer.send(b"\0"))
                self._held[client, message.id] = _Held(prepared, now_sec)
            case Cancel() if (client, message.id) in self._held:
                self._held.pop((client, message.id)).prepared.cancel()
            case _:
                self._engine.receive(client, message, now_sec)

    def release(self) -> None:
        with suppress(BlockingIOError):
            self._bell.recv(65536)
        for (client, id_), held in list(self._held.items()):
            if held.prepared.done():
                del self._held[client, id_]
                try:
                    self._engine.receive(client, held.prepared.result(), held.arrived_sec)
                except RequestError as error:
                    self._refusals[client].append(Finished(id_, "invalid", str(error)))

    def take_refusals(self) -> dict[bytes, list[Finished]]:
        refusals, self._refusals = self._refusals, defaultdict(list)
        return refusals
