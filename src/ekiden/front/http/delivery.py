"""Running a request's choices, and sending the reply whole or as server-sent events."""

import asyncio
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from typing import Any

import msgspec
from aiohttp import web

from ekiden.core.errors import EkidenError, WorkerError
from ekiden.front.choice import Choice
from ekiden.front.front import Front
from ekiden.front.http.errors import describe_error
from ekiden.front.http.replies import Reply

_EVENT_STREAM = {"Content-Type": "text/event-stream; charset=utf-8", "Cache-Control": "no-cache"}
_DONE = b"data: [DONE]\n\n"
_KEEP_ALIVE = b": keep-alive\n\n"
KEEP_ALIVE_SEC = 5.0  # a silent stream gets a comment within twice this, so that no proxy takes it for dead
_INLINE_POSITIONS = 1024  # formatting more logprobs than this on the event loop would stall other streams

_encode = msgspec.json.Encoder().encode


class Watch:
    """Tells which choices have changed. Changes pile up while a client is slow, and then cost one write."""

    def __init__(self, choices: list[Choice]) -> None:
        self.running = len(choices)
        self._loop = asyncio.get_running_loop()
        self._changed: dict[int, None] = {}
        self._error: EkidenError | None = None
        self._woken: asyncio.Future[None] | None = None
        for index, choice in enumerate(choices):
            choice.listener = partial(self._on_change, index)

    async def changed(self) -> dict[int, None]:
        """The indices, as the keys of a dict. It is empty after a `wake`."""
        if not self._changed:
            self._woken = self._loop.create_future()
            await self._woken
        if self._error:
            raise self._error
        changed, self._changed = self._changed, {}
        return changed

    async def finished(self) -> None:
        await self.changed()
        while self.running:
            await self.changed()

    def wake(self) -> None:
        if self._woken and not self._woken.done():
            self._woken.set_result(None)

    def _on_change(self, index: int, choice: Choice) -> None:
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
    return web.Response(body=_encode(body), status=status, content_type="application/json")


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
        changed = await watch.changed() if reply.choices[0].draft else None
        await response.prepare(request)
        try:
            while True:
                chunks = [reply.chunk(index) for index in (await watch.changed() if changed is None else changed)]
                changed, pulse.silent = None, not chunks
                if not watch.running:
                    reply.end_stream(chunks)
                    break
                await response.write(_events(chunks) or _KEEP_ALIVE)
        except EkidenError as error:
            chunks = [describe_error(error)[1]]
        await response.write_eof(_events(chunks) + _DONE)
    return response


def _events(chunks: list[dict[str, Any]]) -> bytes:
    return b"".join([b"data: %b\n\n" % _encode(chunk) for chunk in chunks])
