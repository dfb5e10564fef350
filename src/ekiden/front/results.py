"""What `LLM` returns."""

import asyncio
import threading
import time
from collections import deque
from collections.abc import AsyncIterator, Generator, Iterator
from dataclasses import asdict, dataclass, field
from functools import partial
from typing import Any, Self

from msgspec import Struct

from ekiden.core.errors import EkidenError
from ekiden.core.messages import Scored
from ekiden.front.background import BackgroundFront
from ekiden.front.choice import Choice, Delta, FinishReason, Timings, slowest_timings
from ekiden.front.prepare import Prompt


class Logprob(Struct, frozen=True, gc=False):
    logprob: float
    rank: int  # 1 is the likeliest token


@dataclass
class CalledFunction:
    name: str
    arguments: str = ""  # JSON


@dataclass
class ToolCall:
    """In OpenAI's shape."""

    id: str = field(compare=False)
    function: CalledFunction
    type: str = "function"


@dataclass
class CompletionOutput:
    """One of a request's `n` outputs. The `_diff` fields hold what the latest step of an iteration added."""

    index: int
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    cumulative_logprob: float | None = None
    logprobs: list[dict[int, Logprob]] = field(default_factory=list)
    prompt_logprobs: list[dict[int, Logprob] | None] = field(default_factory=list)  # None for the first token
    finish_reason: FinishReason | None = None
    stop_reason: str | int | None = None
    reasoning_content: str = ""  # in a chat; then `text` is only the answer
    tool_calls: list[ToolCall] = field(default_factory=list)
    reasoning_content_diff: str = field(default="", repr=False, compare=False)
    text_diff: str = field(default="", repr=False, compare=False)
    token_ids_diff: list[int] = field(default_factory=list, repr=False, compare=False)
    logprobs_diff: list[dict[int, Logprob]] = field(default_factory=list, repr=False, compare=False)

    @property
    def length(self) -> int:
        return len(self.token_ids)

    @property
    def message(self) -> dict[str, Any]:
        """The assistant's turn, to append to the messages of the next chat."""
        optional = {"reasoning_content": self.reasoning_content, "tool_calls": list(map(asdict, self.tool_calls))}
        return {"role": "assistant", "content": self.text, **{key: value for key, value in optional.items() if value}}


class RequestOutput:
    """A request and its outputs so far. Wait with `result()` or `await`, or follow it with `for` or `async for`.

    A stream's outputs change only while it is iterated or waited for, so they hold still in the body of the loop.
    """

    def __init__(self, background: BackgroundFront, prompt: Prompt, choices: list[Choice], streaming: bool) -> None:
        self.request_id = choices[0].submit.id
        self.prompt, self.prompt_token_ids = prompt.text, prompt.tokens
        self.outputs = [CompletionOutput(index) for index in range(len(choices))]
        self.cached_tokens = 0
        self.finished = False
        self._background, self._choices, self._streaming = background, choices, streaming
        self._aborted = False
        self._error: EkidenError | None = None
        # The front's thread fills the inboxes, counts `_running` down and wakes the waiters.
        self._inboxes: list[deque[Delta]] = [deque() for _ in choices]
        self._running = len(choices)
        self._waiters: list[threading.Event | asyncio.Future[None]] = []
        self._reading = threading.Lock()
        for inbox, choice in zip(self._inboxes, choices, strict=True):
            choice.listener = partial(self._on_change, inbox)

    def __repr__(self) -> str:
        return f"RequestOutput(prompt={self.prompt!r}, outputs={self.outputs!r}, finished={self.finished})"

    @property
    def timings(self) -> Timings | None:
        """Of the slowest output, once all have finished."""
        return slowest_timings(self._choices) if self.finished else None

    def abort(self) -> None:
        """Stop generating. Outputs that have not finished end with the reason "cancelled"."""
        self._aborted = True
        self._background.cancel(self._choices)

    def aborted(self) -> bool:
        return self._aborted

    def result(self, timeout: float | None = None) -> Self:
        """Wait for the end. After a `TimeoutError` the request runs on."""
        deadline = None if timeout is None else time.monotonic() + timeout
        while not self._read():
            self._wait(deadline)
        return self

    async def aresult(self) -> Self:
        while not self._read():
            await self._wait_async()
        return self

    def __await__(self) -> Generator[Any, None, Self]:
        return self.aresult().__await__()

    def __iter__(self) -> Iterator[Self]:
        finished = False
        while not finished:
            self._wait(None)
            finished = self._read()
            yield self

    async def __aiter__(self) -> AsyncIterator[Self]:
        finished = False
        while not finished:
            await self._wait_async()
            finished = self._read()
            yield self

    def _has_news(self) -> bool:
        return not self._running or (self._streaming and any(self._inboxes))

    # A waiter enlists before it looks for news, so that news which comes between the look and the wait still wakes it.

    def _wait(self, deadline: float | None) -> None:
        while True:
            timeout = None if deadline is None else deadline - time.monotonic()
            if timeout is not None and timeout <= 0 and self._running:
                raise TimeoutError("the request has not finished")
            woken = threading.Event()
            self._waiters.append(woken)
            if self._has_news():
                return
            woken.wait(timeout)

    async def _wait_async(self) -> None:
        while not self._has_news():
            woken = asyncio.get_running_loop().create_future()
            self._waiters.append(woken)
            try:
                if not self._has_news():
                    await woken
            except asyncio.CancelledError:
                self.abort()
                raise

    def _on_change(self, inbox: deque[Delta], choice: Choice) -> None:
        inbox.append(choice.take())
        if choice.error:
            self._error = self._error or choice.error
            self._background.cancel(self._choices)
        if choice.finish_reason:
            self._running -= 1
        if not self._streaming:
            if self._running:
                return
            self._absorb()
        while self._waiters:
            waiter = self._waiters.pop()
            if isinstance(waiter, threading.Event):
                waiter.set()
            else:
                self._background.wake(waiter)

    def _read(self) -> bool:
        """Returns whether the request has finished."""
        if self._streaming or not self._running:
            self._absorb()
        if self._error:
            raise self._error
        return self.finished

    def _absorb(self) -> None:
        with self._reading:
            if self.finished and not self._streaming:
                return
            finished = True
            for output, inbox, choice in zip(self.outputs, self._inboxes, self._choices, strict=True):
                output.text_diff, output.token_ids_diff, output.logprobs_diff = "", [], []
                output.reasoning_content_diff = ""
                while inbox:
                    _extend(output, inbox.popleft(), choice)
                finished &= output.finish_reason is not None
            self.cached_tokens, self.finished = self._choices[0].started.cached_tokens, finished


def _extend(output: CompletionOutput, delta: Delta, choice: Choice) -> None:
    output.text += delta.text
    output.text_diff += delta.text
    output.reasoning_content += delta.reasoning
    output.reasoning_content_diff += delta.reasoning
    for call in delta.calls:
        if call.id and call.name:
            output.tool_calls.append(ToolCall(call.id, CalledFunction(call.name)))
        output.tool_calls[call.index].function.arguments += "".join(call.pieces)
    tokens, scores = choice.scored(delta)
    output.token_ids += tokens
    output.token_ids_diff += tokens
    if delta.start == 0 and choice.params.prompt_logprobs is not None:
        output.prompt_logprobs = [None, *map(_position, choice.submit.tokens[1:], choice.prompt_scores)]
    if scores:
        positions = list(map(_position, tokens, scores))
        output.logprobs += positions
        output.logprobs_diff += positions
        for scored in scores:  # one by one, so that the sum's bits do not depend on how the stream was cut
            output.cumulative_logprob = (output.cumulative_logprob or 0.0) + scored.logprob
    if delta.finish_reason:
        output.finish_reason, output.stop_reason = delta.finish_reason, choice.stop_reason


def _position(token: int, scored: Scored) -> dict[int, Logprob]:
    ranked = enumerate(zip(scored.top_tokens, scored.top_logprobs, strict=True), start=1)
    position = {top: Logprob(logprob, rank) for rank, (top, logprob) in ranked}
    position.setdefault(token, Logprob(scored.logprob, scored.rank))
    return position
