"""Reading tool calls, in any of the shapes that models give them."""

import json
import secrets
from typing import Any

import msgspec
from msgspec import Struct

from ekiden.front.chat.cursor import Cursor, Waiting
from ekiden.front.chat.form import Form
from ekiden.front.chat.syntax import ARGS, CALL_ID

_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}


class CallDelta(Struct):
    """What a call has gained. The first one has its id and name."""

    index: int
    pieces: list[str]  # of the arguments
    id: str | None = None
    name: str | None = None


class _WholeCall(Struct):
    name: str
    arguments: dict[str, Any] | str | None = None
    parameters: dict[str, Any] | str | None = None


class Calls:
    """A call counts once its name is known and its arguments begin, so that those can be streamed."""

    def __init__(self, cursor: Cursor, form: Form) -> None:
        self.count = 0
        self.unfinished = False  # whether the arguments of the last one are
        self._cursor, self._form = cursor, form
        self._deltas: list[CallDelta] = []

    def take(self) -> list[CallDelta]:
        deltas, self._deltas = self._deltas, []
        return deltas

    def read_one(self) -> Waiting[bool]:
        """Returns whether what it has consumed was a call."""
        count = self.count
        if (yield from self._cursor.take("{")):
            yield from self._read_json()
        elif not self._form.syntax.bare and (yield from self._cursor.take("<function=")):
            yield from self._read_xml()
        elif ARGS in self._form.syntax.head and (name := (yield from self._cursor.text_until(ARGS))):
            yield from self._read_arguments(name.partition(CALL_ID)[0].strip())
        return self.count > count

    def _read_json(self) -> Waiting[None]:
        tape = self._cursor.tape
        assert tape is not None
        start = len(tape) - 1
        name = yield from self._read_head()
        streamed = name is not None and (yield from self._read_arguments(name))
        if (yield from self._cursor.close_object(len)) and not streamed:
            self._add_whole("".join(tape[start:]))

    def _read_head(self) -> Waiting[str | None]:
        """The name, if that comes first and the arguments next."""
        pieces: list[str] = []
        found = (
            (yield from self._expect('"name"'))
            and (yield from self._expect(":"))
            and (yield from self._expect('"'))
            and (yield from self._cursor.close_string(pieces.append))
            and (yield from self._expect(","))
            and (yield from self._expect('"arguments"', '"parameters"'))
            and (yield from self._expect(":"))
        )
        return name if found and "\\" not in (name := "".join(pieces)[:-1]) else None

    def _read_arguments(self, name: str) -> Waiting[bool]:
        if not (self._may_be(name) and (yield from self._expect("{"))):
            return False
        self._begin(name, "{")
        self.unfinished = not (yield from self._cursor.close_object(self._extend))
        return True

    def _add_whole(self, text: str) -> None:
        try:
            call = msgspec.json.decode(text, type=_WholeCall)
            given = call.arguments or call.parameters or {}
            arguments = given if isinstance(given, str) else _to_json(given)
        except (ValueError, msgspec.DecodeError, RecursionError):
            return
        if self._may_be(call.name):
            self._begin(call.name, arguments)
            self.unfinished = False

    def _read_xml(self) -> Waiting[None]:
        """Qwen3-Coder's form, in which a value is raw text and only the schema tells its type."""
        if not (name := (yield from self._cursor.text_until(">"))):
            return
        self._begin(name, "{")
        function, separator = self._form.functions.get(name), ""
        properties = function and function.parameters and function.parameters.get("properties")
        while (yield from self._expect("<parameter=")):
            key = yield from self._cursor.text_until(">")
            text = yield from self._cursor.text_until("</parameter>")
            if key is None or text is None:
                return
            schema = properties.get(key) if isinstance(properties, dict) else None
            value = _typed(text.removeprefix("\n").removesuffix("\n"), schema)
            self._extend(f"{separator}{_to_json(key)}: {value}")
            separator = ", "
        if (yield from self._cursor.take("</function>")) or (yield from self._cursor.sees("</tool_call>")):
            self._extend("}")
            self.unfinished = False

    def _expect(self, *markers: str) -> Waiting[str]:
        yield from self._cursor.space()
        return (yield from self._cursor.take(*markers))

    def _may_be(self, name: str) -> bool:
        """With no marker, only the name tells a call from an answer in JSON."""
        return name in self._form.functions if self._form.syntax.bare else bool(name)

    def _begin(self, name: str, arguments: str) -> None:
        self._deltas.append(CallDelta(self.count, [arguments], f"call_{secrets.token_hex(12)}", name))
        self.count += 1
        self.unfinished = True

    def _extend(self, piece: str) -> None:
        if self._deltas:
            self._deltas[-1].pieces.append(piece)
        elif piece:
            self._deltas.append(CallDelta(self.count - 1, [piece]))


def _typed(text: str, schema: Any) -> str:
    """As JSON."""
    types = _types(schema)
    literal = _PYTHON_WORDS.get(text.strip(), text.strip())
    if not isinstance(schema, dict) or ("string" in types and not (literal == "null" and "null" in types)):
        return _to_json(text)
    try:
        msgspec.json.decode(literal)
    except (ValueError, msgspec.DecodeError, RecursionError):
        return _to_json(text)
    return literal


def _types(schema: Any) -> list[Any]:
    if not isinstance(schema, dict):
        return []
    named, choices = schema.get("type"), schema.get("anyOf") or schema.get("oneOf")
    nested = [one for choice in choices for one in _types(choice)] if isinstance(choices, list) else []
    return [*(named if isinstance(named, list) else [named]), *nested]


def _to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
