"""A front on a thread of its own, so that `LLM` works alike from plain code, other threads and other event loops."""

import asyncio
import os
import threading
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial

from ekiden.core.errors import WorkerError
from ekiden.front.choice import Choice
from ekiden.front.fleet import Fleet
from ekiden.front.front import SHUT_DOWN, Front
from ekiden.front.model import Model


class BackgroundFront:
    """Takes over a fleet that is loading, and ends it when closed."""

    front: Front  # set by `start`

    def __init__(self, model: Model, fleet: Fleet) -> None:
        self._loop = asyncio.new_event_loop()
        self._opened: Future[Front] = Future()
        self._serving = self._loop.create_task(self._serve(model, fleet))
        self._wakeups: defaultdict[asyncio.AbstractEventLoop, list[asyncio.Future[None]]] = defaultdict(list)
        self._calls: list[Callable[[], object]] = []
        self._closed = False
        self._owner_pid = os.getpid()  # a forked child has this object, but not its thread
        self._closing = threading.RLock()  # reentrant, as the garbage collector may call `close` at any point
        # A daemon, or the interpreter would wait for it before running the exit hook that stops it.
        self._thread = threading.Thread(target=self._run, args=(fleet,), name="ekiden-front", daemon=True)

    def start(self) -> None:
        self._thread.start()
        self.front = self._opened.result()

    def submit(self, choices: list[Choice]) -> None:
        if os.getpid() != self._owner_pid:
            raise WorkerError("an LLM works only in the process that made it, not in a forked child")
        if not self._call(self.front.submit, choices):
            raise WorkerError(SHUT_DOWN)

    def wait_until_sent(self) -> None:
        """The front sends in the turn of its loop after the one that took the requests."""
        sent = threading.Event()
        if self._call(self._loop.call_soon, sent.set):
            sent.wait()

    def cancel(self, choices: list[Choice]) -> None:
        self._call(self.front.cancel, choices)

    def close(self) -> None:
        if os.getpid() != self._owner_pid:
            return
        with self._closing, suppress(RuntimeError):  # the loop is closed already if it failed to start
            if not self._closed:
                self._closed = True
                self._loop.call_soon_threadsafe(self._serving.cancel)
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join()

    def wake(self, waiter: "asyncio.Future[None]") -> None:
        """From the front's thread, complete a future of another loop. All those of one step share one wake-up."""
        if not self._wakeups:
            self._loop.call_soon(self._send_wakeups)
        self._wakeups[waiter.get_loop()].append(waiter)

    def _send_wakeups(self) -> None:
        while self._wakeups:
            loop, waiters = self._wakeups.popitem()
            with suppress(RuntimeError):  # the user has closed that loop
                loop.call_soon_threadsafe(_complete, waiters)

    def _call[T](self, method: Callable[[T], object], argument: T) -> bool:
        with self._closing:
            if not self._closed:
                # Each wake-up would hand the GIL over, so a burst shares one. It comes first, or Ctrl-C could leave a
                # call without one, and all later calls with it.
                if not self._calls:
                    self._loop.call_soon_threadsafe(self._make_calls)
                self._calls.append(partial(method, argument))
            return not self._closed

    def _make_calls(self) -> None:
        with self._closing:
            calls, self._calls = self._calls, []
        for call in calls:
            self._loop.call_soon(call)  # apart, so that one that raises takes no other with it

    def _run(self, fleet: Fleet) -> None:
        with fleet, asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            try:
                runner.get_loop().run_until_complete(self._serving)
            except asyncio.CancelledError:
                self._send_wakeups()
            except Exception as error:
                self._opened.set_exception(error)

    async def _serve(self, model: Model, fleet: Fleet) -> None:
        async with fleet.open_front(model) as front:
            self._opened.set_result(front)
            await asyncio.Event().wait()  # until `close` cancels this


def _complete(waiters: "list[asyncio.Future[None]]") -> None:
    for waiter in waiters:
        if not waiter.done():
            waiter.set_result(None)
