"""Holds requests back while their grammars compile, so that the loop never waits for one."""

from collections import defaultdict
from concurrent.futures import Future
from typing import NamedTuple

from ekiden.core.engine import Engine, Message
from ekiden.core.errors import RequestError
from ekiden.core.messages import Cancel, Finished, Stats, Submit, Update
from ekiden.core.ranks.pools import Pools
from ekiden.worker.bell import Bell
from ekiden.worker.grammars.compiler import Compiler
from ekiden.worker.grammars.vocabulary import Compiled
from ekiden.worker.runner.grammar import guide

COMPILE_TIMEOUT_SEC = 30  # with the wait for a thread

Key = tuple[bytes, int]  # a client, and its id for a request


class _Held(NamedTuple):
    request: Submit
    arrived_sec: float
    grammar: Future[Compiled]


class Gate:
    """It stands in for the engine wherever a request may be on either side of it."""

    def __init__(self, engine: Engine | Pools, compiler: Compiler) -> None:
        self._engine, self._compiler = engine, compiler
        self._held: dict[Key, _Held] = {}  # oldest first
        self._waiters: dict[Future[Compiled], dict[Key, None]] = {}  # in order of arrival
        self._refusals: defaultdict[bytes, list[Finished]] = defaultdict(list)
        self._bell = Bell()

    @property
    def idle(self) -> bool:
        return self._engine.idle and not self._held

    def stats(self) -> Stats:
        stats = self._engine.stats()
        stats.waiting += len(self._held)
        return stats

    def fileno(self) -> int:
        """Call `release` when it is readable."""
        return self._bell.fileno()

    def receive(self, client: bytes, message: Message, now_sec: float) -> None:
        match message:
            case Submit() if (client, message.id) in self._held:
                pass
            case Submit() if message.sampling.grammar is not None:
                grammar = self._compiler.compile(message.sampling.grammar, message.cache_salt)
                self._hold(client, _Held(message, now_sec, grammar))
            case Cancel() if (client, message.id) in self._held:
                self._drop((client, message.id))
                self._engine.receive(client, message, now_sec)  # the id may have been sent twice
            case _:
                self._engine.receive(client, message, now_sec)

    def drop_client(self, client: bytes, now_sec: float) -> None:
        for key in [key for key in self._held if key[0] == client]:
            self._drop(key)
        self._engine.drop_client(client, now_sec)

    def release(self) -> None:
        self._bell.clear()
        for grammar in [grammar for grammar in self._waiters if grammar.done()]:
            for key in self._waiters.pop(grammar):
                self._pass_on(key[0], self._held.pop(key))

    def tick(self, now_sec: float) -> None:
        while self._held:
            (client, id_), oldest = next(iter(self._held.items()))
            if now_sec - oldest.arrived_sec <= COMPILE_TIMEOUT_SEC:
                break
            self._drop((client, id_))
            message = f"the grammar was not compiled within {COMPILE_TIMEOUT_SEC} s"
            self._refusals[client].append(Finished(id_, "error", message))
        if self._engine.has_deadlines:
            self._engine.tick(now_sec)

    def take_updates(self) -> dict[bytes, Update]:
        updates = self._engine.take_updates()
        if not (self._held or self._refusals):
            return updates
        stats = self.stats()  # every update holds this one object
        while self._refusals:
            client, refusals = self._refusals.popitem()
            updates.setdefault(client, Update(stats)).finished += refusals
        return updates

    def close(self) -> None:
        self._compiler.close()
        self._bell.close()

    def _hold(self, client: bytes, held: _Held) -> None:
        if held.grammar not in self._waiters:  # or it would overtake them
            if held.grammar.done():
                self._pass_on(client, held)
                return
            self._waiters[held.grammar] = {}
            held.grammar.add_done_callback(lambda _: self._bell.ring())
        self._held[client, held.request.id] = held
        self._waiters[held.grammar][client, held.request.id] = None

    def _drop(self, key: Key) -> None:
        grammar = self._held.pop(key).grammar
        del self._waiters[grammar][key]
        if not self._waiters[grammar]:
            del self._waiters[grammar]
            grammar.cancel()

    def _pass_on(self, client: bytes, held: _Held) -> None:
        if isinstance(error := held.grammar.exception(), RequestError):
            self._refusals[client].append(Finished(held.request.id, "invalid", str(error)))
        else:
            self._engine.receive(client, guide(held.request, held.grammar.result()), held.arrived_sec)
