"""The one request path. `LLM` and the HTTP server both `prepare` choices, `submit` them and listen to them.

The dispatcher decides; this class gives it the clock and the links' messages, and carries out what it returns.
"""

import asyncio
import logging
import math
import time
from collections.abc import Coroutine, Iterable
from typing import Any, Self

import zmq
from msgspec import structs

from ekiden.core.cluster_config import FrontOptions, MinimalInstances, Routing
from ekiden.core.errors import WorkerError
from ekiden.core.messages import Hello, Reply, Update, WorkerInfo
from ekiden.core.routing.dispatcher import Dispatcher
from ekiden.flight.format import Kind
from ekiden.flight.recorder import Recorder
from ekiden.front.choice import Choice
from ekiden.front.link import HEARTBEAT_SHARE, Link
from ekiden.front.model import Model
from ekiden.front.params import SamplingParams, Scheduling
from ekiden.front.prepare import Prompt, constrain, draft_grammar, make_choices

logger = logging.getLogger(__name__)

SHUT_DOWN = "the engine has been shut down"
NO_WORKER_YET = "no worker has joined yet"
RECORDER_SLOTS = 4096
_MAX_UNSENT = 32  # calls of `submit`: workers start on a burst while the rest of it is still being parsed


class Front:
    """The properties and `prepare` only read, and may run on any thread. The rest belongs to the event loop."""

    def __init__(self, model: Model | None, options: FrontOptions, routing: Routing, follow_cache: bool) -> None:
        self.known_model = model  # a front for members may learn it from the first one
        self.options = options
        pause_sec = 1.5 * HEARTBEAT_SHARE * options.inactive_timeout_sec
        self.dispatcher: Dispatcher[Choice] = Dispatcher(routing, options.rejoin_timeout_sec, pause_sec)
        self.minimal_instances = MinimalInstances()
        self.refusal: str | None = None  # why requests fail at once instead of waiting for a worker
        self.problems: dict[str, str] = {}  # by the name of a worker that should be here and is not
        self._hello = Hello(follow_cache)
        self._loop = asyncio.get_running_loop()
        self._context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
        self._context.max_sockets = self._context.get(zmq.SOCKET_LIMIT)  # a link takes three
        self._links: set[Link] = set()
        self._joined: dict[str, Link] = {}
        self._limits: tuple[WorkerInfo, ...] = ()  # of the live workers, or of the last one while none is
        self._tasks: set[asyncio.Task[None]] = set()
        self._settle_due = self._closed = False
        self._unsent = 0
        self._expiry: asyncio.TimerHandle | None = None
        self._expiry_sec = math.inf
        self._recorder = Recorder("front", RECORDER_SLOTS)

    async def __aenter__(self) -> Self:
        self._recorder.open()
        return self

    async def __aexit__(self, *exception: object) -> None:
        self.close()
        try:
            await asyncio.gather(*self._tasks, return_exceptions=True)
        finally:
            self._recorder.end("it was closed")
            self._recorder.close()
            self._context.term()

    @property
    def model(self) -> Model:
        if self.known_model is None:
            raise WorkerError(NO_WORKER_YET)
        return self.known_model

    @property
    def limits(self) -> tuple[WorkerInfo, ...]:
        if not self._limits:
            raise WorkerError(NO_WORKER_YET)
        return self._limits

    @property
    def max_seq_len(self) -> int:
        return max(info.max_seq_len for info in self.limits)

    @property
    def failure(self) -> str | None:
        """Why no request can be served now, if that is so."""
        staying = any(not member.draining for member in list(self.dispatcher.router.members.values()))
        return self.refusal or (None if staying else "no worker is alive")

    def prepare(self, prompt: Prompt, params: SamplingParams, scheduling: Scheduling, streaming: bool) -> list[Choice]:
        """It blocks while a new grammar is checked."""
        draft = draft_grammar(self.model, prompt, params)
        choices = make_choices(self.model, self.limits, prompt, params, scheduling, streaming, draft)
        constrain(choices)
        return choices

    def submit(self, choices: Iterable[Choice]) -> None:
        for choice in choices:
            if self.refusal:
                choice.fail(WorkerError(self.refusal))
            else:
                self.dispatcher.submit(choice, time.monotonic())
        self._unsent += 1
        if self._unsent < _MAX_UNSENT:
            self._settle_soon()
        else:
            self._settle()

    def cancel(self, choices: Iterable[Choice]) -> None:
        """Choices that have finished are left as they are."""
        for choice in choices:
            if self.dispatcher.cancel(choice):
                choice.advance("cancelled")
                self._settle_soon()

    def connect(self, address: str, cluster_key: str | None = None) -> Link:
        """The worker joins when it answers, and leaves when the link closes."""
        link = Link(self._context, address, cluster_key, self.options.inactive_timeout_sec, self._take_in, self._drop)
        self._links.add(link)
        link.send([self._hello])
        return link

    def keep(self, work: Coroutine[Any, Any, None]) -> "asyncio.Task[None]":
        """Run this until the front closes."""
        task = self._loop.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._on_task_done)
        if self._closed:
            task.cancel()
        return task

    def report(self, name: str, problem: str) -> None:
        """Show a problem in the log, once, and in /cluster_info."""
        if self.problems.get(name) != problem:
            logger.warning("%s: %s", name, problem)
        self.problems[name] = problem

    def resolve(self, name: str) -> None:
        if self.problems.pop(name, None):
            logger.info("%s is back", name)

    def refuse(self, reason: str) -> None:
        """Fail the waiting requests and later ones, until `refusal` is cleared."""
        self.refusal = reason
        self.dispatcher.fail_waiting(reason)
        self._settle()

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        self.dispatcher.fail_all(SHUT_DOWN)
        self.refuse(SHUT_DOWN)
        for task in self._tasks:
            task.cancel()
        for link in list(self._links):
            link.close()

    def _take_in(self, link: Link, replies: list[Reply]) -> None:
        now_sec = time.monotonic()
        for reply in replies:
            if isinstance(reply, Update):
                self.dispatcher.on_update(link.worker_id, reply, now_sec)
            elif self._joined.setdefault(reply.id, link) is link:
                self._join(link, structs.replace(reply, role=link.role or reply.role), now_sec)
            else:  # one worker under two names
                link.close()
                break
        self._settle()

    def _join(self, link: Link, info: WorkerInfo, now_sec: float) -> None:
        if not link.worker_id:
            self._recorder.note(Kind.JOINED, info.id, info.pid % 2**32)
        link.worker_id = info.id
        self.dispatcher.join(info, link.address, now_sec)
        self._note_limits()

    def _drop(self, link: Link) -> None:
        self._links.remove(link)
        if not self._joined.pop(link.worker_id, None):
            return
        member = self.dispatcher.router.members[link.worker_id]
        drained = member.draining and not member.requests
        moved = self.dispatcher.moved
        self.dispatcher.leave(link.worker_id, time.monotonic())
        self._note_limits()
        if self._closed:
            self.dispatcher.take_commands()  # the worker may serve other fronts, so its peers must not hear of a loss
        else:
            if not drained:
                logger.warning("lost worker %s", link.worker_id)
            self._recorder.note(Kind.LOST, link.worker_id, self.dispatcher.moved - moved)
            self._settle()

    def _note_limits(self) -> None:
        self._limits = tuple(member.info for member in self.dispatcher.router.members.values()) or self._limits

    def _settle_soon(self) -> None:
        """Commands of one turn of the loop leave as one message a worker."""
        if not self._settle_due:
            self._settle_due = True
            self._loop.call_soon(self._settle)

    def _settle(self) -> None:
        """Carry out what the dispatcher has decided."""
        self._settle_due, self._unsent = False, 0
        for choice in self.dispatcher.take_changed():
            try:
                choice.catch_up()
            except Exception:  # the choices after it would never hear of their tokens or their end
                logger.exception("a request failed")
                choice.fail(WorkerError("internal error; see the log"))
            if choice.finish_reason:  # perhaps by a stop string, which the worker knows nothing of
                self.dispatcher.cancel(choice)
        for worker_id, commands in self.dispatcher.take_commands().items():
            self._joined[worker_id].send(commands)
        if (deadline_sec := self.dispatcher.next_deadline_sec) and deadline_sec < self._expiry_sec:
            if self._expiry:
                self._expiry.cancel()
            self._expiry_sec = deadline_sec
            self._expiry = self._loop.call_later(deadline_sec - time.monotonic(), self._expire)

    def _expire(self) -> None:
        self._expiry, self._expiry_sec = None, math.inf
        self.dispatcher.expire(time.monotonic())
        self._settle()

    def _on_task_done(self, task: "asyncio.Task[None]") -> None:
        self._tasks.remove(task)
        if not task.cancelled() and task.exception():
            logger.error("a task of the front failed", exc_info=task.exception())
