"""Running a request's choices, and sending the reply whole or as server-sent events."""

import asyncio
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from typing import Any

import msgspec
from aiohttp import hdrs, web

from ekiden.core.errors import EkidenError, WorkerError
from ekiden.front.choice import Choice
from ekiden.front.front import Front
from ekiden.front.http.errors import describe_error
from ekiden.front.http.replies import Reply, event

_EVENT_STREAM = {"Content-Type": "text/event-stream; charset=utf-8", "Cache-Control": "no-cache"}
_DONE = b"data: [DONE]\n\n"
_KEEP_ALIVE = b": keep-alive\n\n"
KEEP_ALIVE_SEC = 5.0  # a silent stream gets a comment within twice this, so that no proxy takes it for dead
_INLINE_POSITIONS = 1024  # formatting more logprobs than this on the event loop would stall other streams


class Watch:
    """Tells which choices have changed. Changes pile up while a client is slow, and then cost one write."""

    def __init__(self, choices: list[Choice]) -> None:
        self.running = len(choices)
        self._loop = asyncio.get_running_loop()
        self._changed: dict[int, None] = {}
        self._error: EkidenError | None = None
        self._woken: asyncio.Future[None] | None = None
        for index, choice in enumerate(choices):
            choice.listener = partial(self.note, index)

    async def changed(self) -> list[int]:
        """Their indices; none after a `wake`."""
        if not self._changed:
            self._woken = self._loop.create_future()
            await self._woken
        if self._error:
            raise self._error
        changed, self._changed = self._changed, {}
        return list(changed)

    async def finished(self) -> None:
        await self.changed()
        while self.running:
            await self.changed()

    def wake(self) -> None:
        if self._woken and not self._woken.done():
            self._woken.set_result(None)

    def note(self, index: int, choice: Choice) -> None:
        self._changed[index] = None
        if choice.finish_reason:
            self.running -= 1
            self._error = self._error or choice.error
        self.wake()


class _Pulse:
    """Wakes a watch that has been silent for a whole period. One timer a period costs nothing per token."""

    def __init__(self, watch: Watch) -> None:
        self.silent = True
        self._watch = watch
        self._timer = asyncio.get_running_loop().call_later(KEEP_ALIVE_SEC, self._beat)

    def close(self) -> None:
        self._timer.cancel()

    def _beat(self) -> None:
        if self.silent:
            self._watch.wake()
        self.silent = True
        self._timer = asyncio.get_running_loop().call_later(KEEP_ALIVE_SEC, self._beat)


@contextmanager
def running(front: Front, choices: list[Choice]) -> Iterator[Watch]:
    """Whatever ends the handler cancels the work. aiohttp cancels a handler whose client hangs up."""
    if front.refusal:
        raise WorkerError(front.refusal)
    watch = Watch(choices)
    front.submit(choices)
    try:
        yield watch
    finally:
        front.cancel(choices)


def json_response(body: Any, status: int = 200) -> web.Response:
    return web.Response(body=msgspec.json.encode(body), status=status, content_type="application/json")


async def deliver(request: web.Request, front: Front, reply: Reply) -> web.StreamResponse:
    with running(front, reply.choices) as watch:
        if reply.delivery.stream:
            return await _stream(request, watch, reply)
        await watch.finished()
    positions = sum(len(choice.scores) + len(choice.prompt_scores) for choice in reply.choices)
    return json_response(reply.whole() if positions <= _INLINE_POSITIONS else await asyncio.to_thread(reply.whole))


async def _stream(request: web.Request, watch: Watch, reply: Reply) -> web.StreamResponse:
    response = web.StreamResponse(headers=_EVENT_STREAM)
    with suppress(ConnectionError), closing(_Pulse(watch)) as pulse:
        # A worker may yet refuse a grammar, and the status cannot change once it is sent.
        changed = await watch.changed() if reply.choices[0].draft else []
        await response.prepare(request)
        # Several choices do better to share a write.
        if len(reply.choices) == 1 and request.transport and hdrs.TRANSFER_ENCODING in response.headers:
            reply.choices[0].listener = partial(_write_at_once, request.transport, reply, watch, pulse)
        try:
            changed = changed or await watch.changed()
            while watch.running:
                pulse.silent = not changed
                await response.write(reply.events(changed) or _KEEP_ALIVE)
                changed = await watch.changed()
            last = reply.last_events(changed)
        except EkidenError as error:
            last = event(describe_error(error)[1])
        await response.write_eof(last + _DONE)
    return response


def _write_at_once(transport: asyncio.Transport, reply: Reply, watch: Watch, pulse: _Pulse, choice: Choice) -> None:
    """Waking the handler would double a token's cost, so it is left only the end, and a client that falls behind."""
    if choice.finish_reason or transport.is_closing() or transport.get_write_buffer_size():
        watch.note(0, choice)
    else:
        pulse.silent, data = False, reply.event(0)
        transport.write(b"%x\r\n%b\r\n" % (len(data), data))
