"""A grammar, put together from expressions in llguidance's dialect of Lark."""

import json
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import msgspec

from ekiden.core.errors import RequestError
from ekiden.front.text.tokenizer import Tokenizer

MAX_GRAMMAR_BYTES = 2**18

_ANY = "/(?s:.*)/"


class Draft(NamedTuple):
    """Not yet known to be safe to compile."""

    source: bytes  # JSON: the main grammar's Lark, and the user's parts that it refers to
    param: str  # the field to blame


class Builder:
    """Each method returns an expression."""

    def __init__(self, tokenizer: Tokenizer, param: str) -> None:
        self._tokenizer, self.param = tokenizer, param
        self._definitions: list[str] = []
        self._parts: list[tuple[str, str, Any]] = []
        self._bytes = 0

    def part(self, kind: Literal["json_schema", "regex", "ebnf"], value: Any) -> str:
        """A grammar of the user's. It is compiled by itself, so that it cannot reach into the rules around it."""
        name = f"part{len(self._parts)}"
        self._parts.append((name, kind, value))
        return f"@{name}"

    def literal(self, text: str) -> str:
        """Added tokens in the text stand for themselves, since llguidance matches them against no string."""
        self._spend(len(text))
        pieces = self._tokenizer.split_added(text)
        return " ".join(f"<[{piece}]>" if isinstance(piece, int) else _quote(piece) for piece in pieces) or '""'

    def text(self, without: Sequence[str] = ()) -> str:
        """Any text that holds none of these."""
        if not without:
            return self._define("TEXT", _ANY)
        return self._define("TEXT", f"{_ANY} & ~({_ANY} ({' | '.join(map(_quote, without))}) {_ANY})")

    def through(self, marker: str, text: str) -> str:
        """Free text up to the first `marker`, and the marker. `text` is from `self.text(self.tokens_among(...))`."""
        if self.tokens_among([marker]):
            return f"{text} {self.literal(marker)}"
        return self._define("through", f"{text} {_quote(marker)}", "[lazy]")

    def tokens_among(self, markers: Sequence[str]) -> list[str]:
        """Those that hold an added token, and that free text must therefore not spell out."""
        return [marker for marker in markers if self._tokenizer.split_added(marker) != [marker]]

    def rule(self, expression: str) -> str:
        """A name for an expression, to use it twice or to group it."""
        return self._define("rule", expression)

    def finish(self, start: str) -> Draft:
        try:
            source = msgspec.json.encode(["\n".join([f"start: {start}", *self._definitions]), self._parts])
        except (TypeError, ValueError, OverflowError, RecursionError) as error:
            raise RequestError(f"'{self.param}' cannot be written as JSON: {error}", self.param) from None
        self._bytes = 0
        self._spend(len(source))
        return Draft(source, self.param)

    def _define(self, stem: str, expression: str, options: str = "") -> str:
        self._spend(len(expression))
        name = f"{stem}{len(self._definitions)}"
        self._definitions.append(f"{name}{options}: {expression}")
        return name

    def _spend(self, size: int) -> None:
        self._bytes += size
        if self._bytes > MAX_GRAMMAR_BYTES:
            raise RequestError(f"'{self.param}' makes a grammar of over {MAX_GRAMMAR_BYTES} bytes", self.param)


def _quote(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")
