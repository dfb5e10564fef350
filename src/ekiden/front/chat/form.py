"""What the reply to a chat may hold, and the grammar that says so."""

from dataclasses import dataclass
from typing import Any, Literal

from ekiden.front.chat.conversation import Function
from ekiden.front.chat.syntax import AFTER_THINKING, END_THINK, THINK, CallSyntax
from ekiden.front.grammar.builder import Builder

Thinking = Literal["off", "optional", "begun"]

_NO_BARE_CALL = r"(?s:[\s\[\],;]*[^{\s\[\],;].*)?"
_PLAIN_KEYWORDS = {"type", "properties", "required", "title", "description", "$defs", "definitions", "$schema"}


@dataclass(frozen=True)
class Form:
    thinking: Thinking
    syntax: CallSyntax
    functions: dict[str, Function]  # that the model may call
    must_call: bool
    parallel: bool
    barred: bool  # it is also shown tools that it may not call

    @property
    def constrains_calls(self) -> bool:
        return self.must_call or self.barred or any(function.strict for function in self.functions.values())

    @property
    def ends_at_first_call(self) -> bool:
        return bool(self.functions) and not self.parallel and not self.must_call

    def express(self, builder: Builder, answer: str) -> str:
        """The whole reply. `answer` is the user's guide, or empty."""
        if self.must_call:
            reply = self._calls(builder)
        elif not self.functions:
            reply = answer or builder.text()
        elif answer or self.syntax.bare:
            reply = f"{answer or builder.part('regex', _NO_BARE_CALL)} | {self._calls(builder)}"
        else:
            opener = self.syntax.opener
            text = builder.text(builder.tokens_among([opener]))
            reply = f"{text} | {builder.through(opener, text)} {self._calls(builder, opened=True)}"
        return f"{self._thoughts(builder)} ({reply})"

    def _thoughts(self, builder: Builder) -> str:
        if self.thinking == "off":
            return ""
        text = builder.text(builder.tokens_among([END_THINK]))
        thoughts = f"{builder.through(END_THINK, text)} {builder.literal(AFTER_THINKING)}"
        return thoughts if self.thinking == "begun" else f"({builder.literal(THINK)} {thoughts})?"

    def _calls(self, builder: Builder, opened: bool = False) -> str:
        syntax, literal = self.syntax, builder.literal
        options = (
            f"{literal(syntax.head_of(name))} {builder.part('json_schema', self._schema(function))}"
            for name, function in self.functions.items()
        )
        call = builder.rule(f"({' | '.join(options)}) {literal(syntax.tail)}")
        before = literal(syntax.before.removeprefix(syntax.opener) if opened else syntax.before)
        more = f"({literal(syntax.between)} {call})*" if self.parallel else ""
        return f"{before} {call} {more} {literal(syntax.after)}"

    def _schema(self, function: Function) -> dict[str, Any]:
        if not (self.must_call or function.strict):
            return {"type": "object"}
        schema = {**({"properties": {}} if function.parameters is None else function.parameters), "type": "object"}
        listed, required = schema.get("properties"), schema.get("required", [])
        # A function takes the parameters that it lists. Left free to, a weak model invents more without end.
        plain = schema.keys() <= _PLAIN_KEYWORDS and isinstance(listed, dict) and isinstance(required, list)
        closed = plain and all(isinstance(name, str) and name in schema["properties"] for name in required)
        return {**schema, "additionalProperties": False} if closed else schema
