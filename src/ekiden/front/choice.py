"""One sequence being generated: the tokens that a worker has sent, and the text made of them."""

import time
from collections.abc import Callable, Sequence
from typing import Literal

from msgspec import Struct

from ekiden.core.errors import EkidenError, RequestError, WorkerError
from ekiden.core.messages import Scored, Submit
from ekiden.core.routing.dispatcher import Request
from ekiden.front.chat.calls import CallDelta
from ekiden.front.chat.form import Form
from ekiden.front.chat.reader import Reader
from ekiden.front.grammar.builder import Draft
from ekiden.front.params import SamplingParams
from ekiden.front.text.detokenizer import Detokenizer
from ekiden.front.text.stops import StopStrings
from ekiden.front.text.tokenizer import Tokenizer

FinishReason = Literal["stop", "length", "tool_calls", "cancelled", "error"]


class Delta(Struct, gc=False):
    """What a choice has gained since it was last read. Thousands a step must not burden the garbage collector."""

    text: str
    start: int  # the new stretch of the choice's tokens and scores, which no longer changes
    end: int
    finish_reason: FinishReason | None
    reasoning: str = ""
    calls: Sequence[CallDelta] = ()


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
        form: Form | None = None,
    ) -> None:
        # A choice that need not `advance` with every token is decoded once, at its end.
        ends_here = bool(params.stop) or (form is not None and form.ends_at_first_call)
        super().__init__(submit, conversation, incremental=streaming or ends_here)
        self.params, self.draft = params, draft
        self.listener: Callable[[Choice], None] = _ignore  # called when there is something to `take`
        self.finish_reason: FinishReason | None = None
        self.stop_reason: str | int | None = None
        self.error: EkidenError | None = None
        self.decode_ms = 0.0
        self._streaming = streaming
        self._tokenizer = tokenizer
        markers = Reader.markers(form) if form else ()
        self._detokenizer = Detokenizer(tokenizer, params.skip_special_tokens, markers) if tokenizer else None
        self._reader = Reader(form, guided=params.guided_decoding is not None) if form else None
        stops = [params.stop] if isinstance(params.stop, str) else params.stop
        self._stops = StopStrings(stops, params.include_stop_str_in_output) if stops else None
        self._pieces: list[str] = []
        self._emit = self._reader.feed if self._reader else self._pieces.append
        self._found_end = False  # in the text, of which the worker knows nothing
        self._decoded = self._taken = 0

    def catch_up(self) -> None:
        """Take in what the dispatcher has changed."""
        finished = self.finished
        if finished is None:
            self.advance()
        elif finished.reason in ("stop", "length"):
            self.advance(finished.reason)
        else:
            if self.incremental:
                self.advance()  # a stop string may have come before the failure
            if not self.finish_reason:
                self.fail((RequestError if finished.reason == "invalid" else WorkerError)(finished.message))

    def advance(self, ending: FinishReason | None = None) -> None:
        """Turn the new tokens into text. The choice finishes if there is an `ending`, or a stop string in the text."""
        if self._detokenizer:
            hide_last = ending == "stop" and (self.draft is not None or not self.params.include_stop_str_in_output)
            self._decode(self._detokenizer, len(self.tokens) - hide_last, ending is not None)
        if self._found_end:
            del self.tokens[self._decoded :], self.scores[self._decoded :]
            ending, self.stop_reason = "stop", self._stops.found if self._stops else None
        elif ending == "stop" and self.tokens[-1] in (self.params.stop_token_ids or ()):
            self.stop_reason = self.tokens[-1]
        if ending:
            if self._reader:
                self._reader.end(cut=ending != "stop" or self._found_end)
            self.finish_reason = self._judge_stop() if ending == "stop" else ending
            self.decode_ms = (time.monotonic() - self.started_sec) * 1000 if self.started_sec else 0.0
            self._tell_last()
        elif self._streaming:
            self.listener(self)

    def fail(self, error: EkidenError) -> None:
        self.error, self.finish_reason = error, "error"
        self._tell_last()

    def take(self) -> Delta:
        start, self._taken = self._taken, len(self.tokens)
        delta = Delta("".join(self._pieces), start, self._taken, self.finish_reason)
        self._pieces.clear()
        if reader := self._reader:
            delta.text, delta.reasoning = reader.answer.take(), reader.reasoning.take()
            delta.calls = reader.calls.take()
        return delta

    def scored(self, delta: Delta) -> tuple[list[int], list[Scored]]:
        return self.tokens[delta.start : delta.end], self.scores[delta.start : delta.end]

    def _tell_last(self) -> None:
        """A listener holds its choices, and that cycle would leave every request to the garbage collector."""
        listener, self.listener = self.listener, _ignore
        listener(self)

    def _judge_stop(self) -> FinishReason:
        """Only an output that meets its grammar, and whose calls are whole, may say that it has stopped."""
        reason, tokenizer = self.stop_reason, self._tokenizer
        if self.draft and tokenizer and reason is not None and reason not in tokenizer.special_ids:
            return "length"  # to a grammar it was text like any other, and may have come anywhere
        if self._reader and self._reader.calls.count:
            return "length" if self._reader.calls.unfinished else "tool_calls"
        return "stop"

    def _decode(self, detokenizer: Detokenizer, end: int, final: bool) -> None:
        if not self.incremental:
            self._emit(detokenizer.whole(self.tokens[:end]))
            return
        while self._decoded < end:
            self._decoded += 1
            if self._add_text(detokenizer.step(self.tokens[self._decoded - 1])):
                return
        if final and not self._add_text(detokenizer.flush()) and self._stops:
            self._emit(self._stops.held)

    def _add_text(self, piece: str) -> bool:
        """Returns whether the output ends here: at a stop string, or with the only call that is wanted."""
        stops, reader = self._stops, self._reader
        self._emit(stops.feed(piece, armed=self._decoded > self.submit.sampling.min_tokens) if stops else piece)
        self._found_end = bool((stops and stops.found) or (reader and reader.has_enough))
        return self._found_end


def _ignore(choice: Choice) -> None:
    pass


def slowest_timings(choices: list[Choice]) -> Timings:
    def phases_ms(choice: Choice) -> tuple[float, ...]:
        return choice.started.queue_ms, choice.started.prefill_ms, choice.started.transfer_ms, choice.decode_ms

    slowest = max(choices, key=lambda choice: sum(phases_ms(choice)))
    queue_ms, prefill_ms, transfer_ms, decode_ms = (round(ms, 3) for ms in phases_ms(slowest))
    return Timings(queue_ms, prefill_ms, transfer_ms, decode_ms, slowest.worker)
