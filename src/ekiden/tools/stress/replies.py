"""Sending one request of the mix, and reading its reply, whole or streamed, into one shape."""

import asyncio
import random
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from msgspec import Struct

from ekiden.core.errors import EkidenError
from ekiden.tools.client import Client, StatusError, events
from ekiden.tools.stress.mix import Request
from ekiden.tools.stress.schemas import check_against

FIRST_RETRY_SEC, MAX_RETRY_SEC = 0.05, 2.0


@dataclass
class Output:
    prompt: list[int] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    top_logprobs: list[Any] = field(default_factory=list)
    text: str = ""
    finish_reason: str | None = None


class _ChatLogprob(Struct):
    logprob: float
    top_logprobs: list[Any]


class _Logprobs(Struct):
    token_logprobs: list[float] = []
    top_logprobs: list[Any] = []
    content: list[_ChatLogprob] = []


class _Message(Struct):
    content: str | None = None


class _Score(Struct):
    logprob: float


class _Choice(Struct):
    index: int
    text: str = ""
    message: _Message | None = None
    delta: _Message | None = None
    token_ids: list[int] = []
    prompt_token_ids: list[int] = []
    logprobs: _Logprobs | None = None
    prompt_logprobs: list[dict[int, _Score] | None] = []
    finish_reason: str | None = None


class _Chunk(Struct):
    choices: list[_Choice] = []
    error: Any = None


class Sender:
    def __init__(self, client: Client) -> None:
        self.retries = 0
        self._client = client

    async def complete(self, request: Request) -> list[Output]:
        """Raises unless the reply has all that was asked for."""
        path, body = request.path, request.body
        if body["stream"]:
            pieces = await self._retrying(partial(self._client.request, path, body))
            outputs = _join(chunk for _, chunk in events(pieces, _Chunk))
        else:
            outputs = _join([await self._retrying(partial(self._client.fetch, path, _Chunk, body))])
        if sorted(outputs) != list(range(body["n"])):
            raise EkidenError(f"it asked for {body['n']} choices and got those numbered {sorted(outputs)}")
        for output in outputs.values():
            _check_complete(output, request)
        return [outputs[index] for index in range(body["n"])]

    async def start_and_hang_up(self, request: Request) -> None:
        await self._retrying(partial(self._client.request, request.path, request.body, hang_up_early=True))

    async def score(self, prompt: list[int], cache_salt: str) -> list[float | None]:
        """The logprob of each token of a prompt."""
        body = {"prompt": prompt, "max_tokens": 0, "prompt_logprobs": 0, "cache_salt": cache_salt}
        reply = await self._retrying(partial(self._client.fetch, "/v1/completions", _Chunk, body))
        positions = zip(prompt, reply.choices[0].prompt_logprobs if reply.choices else [], strict=False)
        return [scores[token].logprob if scores and token in scores else None for token, scores in positions]

    async def _retrying[T](self, send: Callable[[], Awaitable[T]]) -> T:
        backoff_sec = FIRST_RETRY_SEC
        while True:
            try:
                return await send()
            except StatusError as error:
                if error.status != 429:
                    raise
                # With jitter, or all that were refused together would come back together.
                delay_sec = (error.retry_after_sec or 0) + backoff_sec * random.random()
            self.retries += 1
            await asyncio.sleep(delay_sec)
            backoff_sec = min(2 * backoff_sec, MAX_RETRY_SEC)


def _join(chunks: Iterable[_Chunk]) -> dict[int, Output]:
    outputs: dict[int, Output] = {}
    for chunk in chunks:
        if chunk.error:
            raise EkidenError(f"its stream ended in an error: {chunk.error}")
        for choice in chunk.choices:
            output = outputs.get(choice.index) or outputs.setdefault(choice.index, Output(choice.prompt_token_ids))
            message = choice.message or choice.delta
            output.text += (message.content or "") if message else choice.text
            output.tokens += choice.token_ids
            output.finish_reason = choice.finish_reason
            if logprobs := choice.logprobs:
                output.logprobs += logprobs.token_logprobs or [entry.logprob for entry in logprobs.content]
                output.top_logprobs += logprobs.top_logprobs or [entry.top_logprobs for entry in logprobs.content]
    return outputs


def _check_complete(output: Output, request: Request) -> None:
    asked, tokens, reason = request.body["max_tokens"], len(output.tokens), output.finish_reason
    met_schema = request.schema is not None and reason == "stop" and tokens <= asked
    if (tokens, reason) != (asked, "length") and not met_schema:
        raise EkidenError(f"it asked for {asked} tokens and got {tokens}, with finish_reason {reason!r}")
    if "logprobs" in request.body and len(output.logprobs) != tokens:
        raise EkidenError(f"it got {len(output.logprobs)} logprobs for {tokens} tokens")
    if request.schema is not None:
        check_against(request.schema, output.text, is_whole=met_schema)
