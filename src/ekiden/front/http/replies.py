"""Choices as OpenAI's replies and chunks."""

import sys
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar

from ekiden.front.chat.calls import CallDelta
from ekiden.front.choice import Choice, Delta, slowest_timings
from ekiden.front.http.bodies import Delivery
from ekiden.front.http.logprobs import CompletionLogprobs, chat_logprobs, prompt_logprobs
from ekiden.front.params import SamplingParams
from ekiden.front.text.tokenizer import Tokenizer

Json = dict[str, Any]


class Reply(ABC):
    """The answer to one HTTP request. `choices` holds `params.n` for each prompt, in the order of their indices."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(
        self, model: str, tokenizer: Tokenizer | None, choices: list[Choice], params: SamplingParams, delivery: Delivery
    ) -> None:
        self.choices, self.delivery = choices, delivery
        self.amend: Callable[[Json], None] = lambda whole: None  # may add to a reply that is not streamed
        self.most_cached_tokens = sys.maxsize
        self._tokenizer, self._params = tokenizer, params
        self._head = {
            "id": f"{self.id_prefix}-{uuid.uuid4().hex}",
            "object": self.chunk_object if delivery.stream else self.whole_object,
            "created": int(time.time()),
            "model": model,
        }

    def whole(self) -> Json:
        entries = [self._entry(index, choice.take()) for index, choice in enumerate(self.choices)]
        whole = {**self._head, "choices": entries, "usage": self._usage(), "timings": slowest_timings(self.choices)}
        self.amend(whole)
        return whole

    def chunk(self, index: int) -> Json:
        """All that one choice has gained since its last chunk."""
        chunk = {**self._head, "choices": [self._entry(index, self.choices[index].take())]}
        if self.delivery.stream_options.continuous_usage_stats:
            chunk["usage"] = self._usage()
        return chunk

    def end_stream(self, chunks: list[Json]) -> None:
        """Complete the last chunks of a stream."""
        if self.delivery.stream_options.include_usage:
            chunks.append({**self._head, "choices": [], "usage": self._usage()})
        chunks[-1]["timings"] = slowest_timings(self.choices)

    @abstractmethod
    def _content(self, index: int, delta: Delta) -> Json:
        """The text and the logprobs of a choice."""

    def _entry(self, index: int, delta: Delta) -> Json:
        choice = self.choices[index]
        entry = self._content(index, delta)
        entry["index"], entry["finish_reason"] = index, delta.finish_reason
        if delta.finish_reason:
            entry["stop_reason"] = choice.stop_reason
        if self.delivery.return_token_ids:
            entry["token_ids"] = delta.tokens
            if delta.first:
                entry["prompt_token_ids"] = choice.submit.tokens
        if delta.first and (top := self._params.prompt_logprobs) is not None:
            entry["prompt_logprobs"] = prompt_logprobs(self._tokenizer, choice.submit.tokens, choice.prompt_scores, top)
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
        message: Json = {"role": "assistant"} if delta.first else {}
        message["content"] = delta.text or (None if delta.calls else "")
        if delta.reasoning:
            message["reasoning_content"] = delta.reasoning
        if delta.calls:
            message["tool_calls"] = list(map(self._call, delta.calls))
        wanted = self._params.logprobs is not None
        logprobs = chat_logprobs(self._tokenizer, delta.tokens, delta.scores) if wanted else None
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
            self._logprobs = [CompletionLogprobs(self._tokenizer, top, skip) for _ in self.choices]

    def _content(self, index: int, delta: Delta) -> Json:
        echo = self._echoes[index // self._params.n] if self._echoes and delta.first else None
        text = delta.text if echo is None else echo + delta.text
        if not self._logprobs:
            return {"text": text, "logprobs": None}
        logprobs, choice = self._logprobs[index], self.choices[index]
        if echo is not None:
            logprobs.add_prompt(echo, choice.submit.tokens, choice.prompt_scores)
        logprobs.add_output(delta.tokens, delta.scores)
        return {"text": text, "logprobs": logprobs.take()}
