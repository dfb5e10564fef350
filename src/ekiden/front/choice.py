"""One sequence being generated: the tokens that a worker has sent, and the text made of them."""

import time
from collections.abc import Callable
from typing import Literal

from msgspec import Struct

from ekiden.core.errors import EkidenError, RequestError, WorkerError
from ekiden.core.messages import Scored, Submit
from ekiden.core.routing.dispatcher import Request
from ekiden.front.grammar.builder import Draft
from ekiden.front.params import SamplingParams
from ekiden.front.text.detokenizer import Detokenizer
from ekiden.front.text.stops import StopStrings
from ekiden.front.text.tokenizer import Tokenizer

FinishReason = Literal["stop", "length", "cancelled", "error"]


class Delta(Struct):
    """What a choice has gained since it was last read."""

    text: str
    tokens: list[int]
    scores: list[Scored]
    first: bool
    finish_reason: FinishReason | None


class Timings(Struct, frozen=True):
    queue_ms: float
    prefill_ms: float
    transfer_ms: float
    decode_ms: float
    worker: str


class Choice(Request):
    """Once submitted, it belongs to the front's event loop."""

    def __init__(
        self,
        submit: Submit,
        params: SamplingParams,
        tokenizer: Tokenizer | None,
        streaming: bool,
        conversation: str | None = None,
        draft: Draft | None = None,
    ) -> None:
        # A choice that need not `advance` with every token is decoded once, at its end.
        super().__init__(submit, conversation, incremental=streaming or bool(params.stop))
        self.params, self.draft = params, draft
        self.listener: Callable[[Choice], None] = lambda choice: None  # called when there is something to `take`
        self.finish_reason: FinishReason | None = None
        self.stop_reason: str | int | None = None
        self.error: EkidenError | None = None
        self.decode_ms = 0.0
        self._streaming = streaming
        self._detokenizer = Detokenizer(tokenizer, params.skip_special_tokens) if tokenizer else None
        stops = [params.stop] if isinstance(params.stop, str) else params.stop
        self._stops = StopStrings(stops, params.include_stop_str_in_output) if stops else None
        self._pieces: list[str] = []
        self._decoded = self._taken = 0

    def catch_up(self) -> None:
        """Take in what the dispatcher has changed."""
        finished = self.finished
        if finished is None:
            self.advance()
        elif finished.reason in ("stop", "length"):
            self.advance(finished.reason)
        else:
            if self._stops:
                self.advance()  # a stop string may have come before the failure
            if not self.finish_reason:
                self.fail((RequestError if finished.reason == "invalid" else WorkerError)(finished.message))

    def advance(self, ending: FinishReason | None = None) -> None:
        """Turn the new tokens into text. The choice finishes if there is an `ending`, or a stop string in the text."""
        if self._detokenizer:
            hide_last = ending == "stop" and (self.draft is not None or not self.params.include_stop_str_in_output)
            self._decode(self._detokenizer, len(self.tokens) - hide_last, ending is not None)
        if self._stops and self._stops.found:
            del self.tokens[self._decoded :], self.scores[self._decoded :]
            # "stop" promises that the output meets its grammar, and a stop string may have cut it anywhere.
            ending, self.stop_reason = "length" if self.draft else "stop", self._stops.found
        elif ending == "stop" and self.tokens[-1] in (self.params.stop_token_ids or ()):
            self.stop_reason = self.tokens[-1]
        if ending:
            self.finish_reason = ending
            self.decode_ms = (time.monotonic() - self.started_sec) * 1000 if self.started_sec else 0.0
        if ending or self._streaming:
            self.listener(self)

    def fail(self, error: EkidenError) -> None:
        self.error, self.finish_reason = error, "error"
        self.listener(self)

    def take(self) -> Delta:
        start, self._taken = self._taken, len(self.tokens)
        text = "".join(self._pieces)
        self._pieces.clear()
        return Delta(text, self.tokens[start:], self.scores[start:], start == 0, self.finish_reason)

    def _decode(self, detokenizer: Detokenizer, end: int, final: bool) -> None:
        if not self.incremental:
            self._pieces.append(detokenizer.whole(self.tokens[:end]))
            return
        while self._decoded < end:
            self._decoded += 1
            if self._add_text(detokenizer.step(self.tokens[self._decoded - 1])):
                return
        if final and not self._add_text(detokenizer.flush()) and self._stops:
            self._pieces.append(self._stops.held)

    def _add_text(self, piece: str) -> bool:
        """Returns whether it completed a stop string."""
        if self._stops is None:
            self._pieces.append(piece)
            return False
        self._pieces.append(self._stops.feed(piece, armed=self._decoded > self.submit.sampling.min_tokens))
        return self._stops.found is not None


def slowest_timings(choices: list[Choice]) -> Timings:
    def phases_ms(choice: Choice) -> tuple[float, ...]:
        return choice.started.queue_ms, choice.started.prefill_ms, choice.started.transfer_ms, choice.decode_ms

    slowest = max(choices, key=lambda choice: sum(phases_ms(choice)))
    queue_ms, prefill_ms, transfer_ms, decode_ms = (round(ms, 3) for ms in phases_ms(slowest))
    return Timings(queue_ms, prefill_ms, transfer_ms, decode_ms, slowest.worker)
