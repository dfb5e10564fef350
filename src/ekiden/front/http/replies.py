"""Choices as OpenAI's replies and chunks."""

import secrets
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property
from typing import Any, ClassVar

import msgspec

from ekiden.front.chat.calls import CallDelta
from ekiden.front.choice import Choice, Delta, slowest_timings
from ekiden.front.http.bodies import Delivery
from ekiden.front.http.logprobs import CompletionLogprobs, Spellings, chat_logprobs, prompt_logprobs
from ekiden.front.params import SamplingParams

Json = dict[str, Any]

_encode = msgspec.json.Encoder().encode
_PLACEHOLDER = "\0"


def event(chunk: Json) -> bytes:
    return b"data: %b\n\n" % _encode(chunk)


class Reply(ABC):
    """The answer to one HTTP request. `choices` holds `params.n` for each prompt, in the order of their indices."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(
        self, model: str, spellings: Spellings, choices: list[Choice], params: SamplingParams, delivery: Delivery
    ) -> None:
        self.choices, self.delivery = choices, delivery
        self.amend: Callable[[Json], None] = lambda whole: None  # may add to a reply that is not streamed
        self.most_cached_tokens = sys.maxsize
        self._spellings, self._params = spellings, params
        self._head = {
            "id": f"{self.id_prefix}-{secrets.token_hex(16)}",
            "object": self.chunk_object if delivery.stream else self.whole_object,
            "created": int(time.time()),
            "model": model,
        }
        self._continuous_usage = delivery.stream_options.continuous_usage_stats
        self._only_text = params.logprobs is None and not (delivery.return_token_ids or self._continuous_usage)

    def whole(self) -> Json:
        entries = [self._entry(index, choice.take()) for index, choice in enumerate(self.choices)]
        whole = {**self._head, "choices": entries, "usage": self._usage(), "timings": slowest_timings(self.choices)}
        self.amend(whole)
        return whole

    def event(self, index: int) -> bytes:
        """All that one choice has gained since its last event."""
        delta = self.choices[index].take()
        if self._only_text and delta.start and not (delta.finish_reason or delta.reasoning or delta.calls):
            before, after = self._moulds[index]
            return before + _encode(delta.text) + after
        return event(self._chunk(index, delta, self._running_usage()))

    def events(self, indices: list[int]) -> bytes:
        return b"".join(map(self.event, indices) if self._only_text else map(event, self._chunks(indices)))

    def last_events(self, indices: list[int]) -> bytes:
        chunks = self._chunks(indices)
        if self.delivery.stream_options.include_usage:
            chunks.append({**self._head, "choices": [], "usage": self._usage()})
        chunks[-1]["timings"] = slowest_timings(self.choices)
        return b"".join(map(event, chunks))

    @abstractmethod
    def _content(self, index: int, delta: Delta) -> Json:
        """The text and the logprobs of a choice."""

    @cached_property
    def _moulds(self) -> list[list[bytes]]:
        """By choice: what stands before and after the text, in an event that brings nothing else."""
        blank = Delta(_PLACEHOLDER, start=1, end=1, finish_reason=None)
        events = (event(self._chunk(index, blank, {})) for index in range(len(self.choices)))
        return [one.rsplit(_encode(_PLACEHOLDER), 1) for one in events]

    def _chunks(self, indices: list[int]) -> list[Json]:
        usage = self._running_usage()
        return [self._chunk(index, self.choices[index].take(), usage) for index in indices]

    def _chunk(self, index: int, delta: Delta, usage: Json) -> Json:
        return {**self._head, "choices": [self._entry(index, delta)], **usage}

    def _running_usage(self) -> Json:
        return {"usage": self._usage()} if self._continuous_usage else {}

    def _entry(self, index: int, delta: Delta) -> Json:
        choice = self.choices[index]
        entry = self._content(index, delta)
        entry["index"], entry["finish_reason"] = index, delta.finish_reason
        if delta.finish_reason:
            entry["stop_reason"] = choice.stop_reason
        if self.delivery.return_token_ids:
            entry["token_ids"] = choice.tokens[delta.start : delta.end]
            if delta.start == 0:
                entry["prompt_token_ids"] = choice.submit.tokens
        if delta.start == 0 and (top := self._params.prompt_logprobs) is not None:
            entry["prompt_logprobs"] = prompt_logprobs(self._spellings, choice.submit.tokens, choice.prompt_scores, top)
        return entry

    def _usage(self) -> Json:
        one_per_prompt = self.choices[:: self._params.n]
        prompt_tokens = sum(choice.submit.prompt_len for choice in one_per_prompt)
        completion_tokens = sum(len(choice.tokens) for choice in self.choices)
        cached_tokens = sum(choice.started.cached_tokens for choice in one_per_prompt)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": min(cached_tokens, self.most_cached_tokens)},
        }


class ChatReply(Reply):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def _content(self, index: int, delta: Delta) -> Json:
        message: Json = {"role": "assistant"} if delta.start == 0 else {}
        message["content"] = delta.text or (None if delta.calls else "")
        if delta.reasoning:
            message["reasoning_content"] = delta.reasoning
        if delta.calls:
            message["tool_calls"] = list(map(self._call, delta.calls))
        wanted = self._params.logprobs is not None
        logprobs = chat_logprobs(self._spellings, *self.choices[index].scored(delta)) if wanted else None
        return {"delta" if self.delivery.stream else "message": message, "logprobs": logprobs}

    def _call(self, delta: CallDelta) -> Json:
        function = {"arguments": "".join(delta.pieces)}
        call: Json = {"index": delta.index} if self.delivery.stream else {}
        if delta.name is None:
            return {**call, "function": function}
        return {**call, "id": delta.id, "type": "function", "function": {"name": delta.name, **function}}


class CompletionReply(Reply):
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, *arguments: Any, echoes: list[str] | None) -> None:
        """`echoes` has the text of each prompt, if the reply is to repeat it."""
        super().__init__(*arguments)
        self._echoes = echoes
        self._logprobs = []
        if (top := self._params.logprobs) is not None:
            skip = self._params.skip_special_tokens
            self._logprobs = [CompletionLogprobs(self._spellings, top, skip) for _ in self.choices]

    def _content(self, index: int, delta: Delta) -> Json:
        echo = self._echoes[index // self._params.n] if self._echoes and delta.start == 0 else None
        text = delta.text if echo is None else echo + delta.text
        if not self._logprobs:
            return {"text": text, "logprobs": None}
        logprobs, choice = self._logprobs[index], self.choices[index]
        if echo is not None:
            logprobs.add_prompt(echo, choice.submit.tokens, choice.prompt_scores)
        logprobs.add_output(*choice.scored(delta))
        return {"text": text, "logprobs": logprobs.take()}
