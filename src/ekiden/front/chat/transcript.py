"""Messages in the form that a template takes."""

import hashlib
import json
from collections.abc import Iterator
from typing import Any

import msgspec

from ekiden.core.errors import RequestError
from ekiden.front.chat.conversation import Message, PastCall
from ekiden.front.chat.syntax import CallSyntax

Plain = dict[str, Any]

_INSTRUCTIONS = """You can call these tools:
{tools}

If one of them helps, reply with only a call in this form, and its result will be sent to you:
{example}
Otherwise, reply as usual."""


def with_native_tools(messages: list[Message], syntax: CallSyntax) -> Iterator[Plain]:
    """In transformers' conventions."""
    for message in messages:
        plain = _plain(message)
        if message.role == "tool":
            plain["tool_call_id"] = _fit_id(message.tool_call_id, syntax)
        calls = [
            {
                "type": "function",
                "id": _fit_id(call.id, syntax),
                "function": {"name": call.function.name, "arguments": _arguments(call)},
            }
            for call in message.tool_calls or ()
        ]
        if calls:
            groups = [[call] for call in calls] if syntax.one_a_message else [calls]
            yield from ({**plain, "tool_calls": group} for group in groups)
        else:
            yield plain


def with_tools_as_text(messages: list[Message], tools: list[Plain], syntax: CallSyntax) -> list[Plain]:
    """For a template that knows no tools. Such templates may want users and the assistant to take strict turns."""
    turns: list[tuple[Plain, list[str]]] = []
    after_result = False
    for message in messages:
        plain = _plain(message)
        texts = [plain["content"]]
        if message.tool_calls:
            texts.append(syntax.write((call.function.name, _to_json(_arguments(call))) for call in message.tool_calls))
        if message.role == "tool":
            plain, texts = {"role": "user"}, [f"<tool_response>\n{texts[0]}\n</tool_response>"]
        if after_result and plain["role"] == "user":
            turns[-1][1].extend(texts)
        else:
            turns.append((plain, texts))
        after_result = message.role == "tool"
    if tools:
        listed = "\n".join(_to_json(tool["function"]) for tool in tools)
        example = syntax.write([("tool_name", '{"parameter_name": "value"}')])
        # Not as a system message of its own, which would replace a template's default one, or be refused.
        turns[0][1].insert(0, _INSTRUCTIONS.format(tools=listed, example=example))
    return [{**plain, "content": "\n\n".join(filter(None, texts))} for plain, texts in turns]


def _plain(message: Message) -> Plain:
    plain = {
        "role": message.role,
        "content": message.text(),
        "name": message.name,
        "reasoning_content": message.reasoning_content or message.reasoning,
    }
    return {key: value for key, value in plain.items() if value is not None}


def _arguments(call: PastCall) -> Plain:
    """Empty for a call that was cut short, since templates need a mapping."""
    if not isinstance(given := call.function.arguments, str):
        return given or {}
    try:
        return msgspec.json.decode(given, type=Plain)
    except (ValueError, msgspec.DecodeError, RecursionError):
        return {}


def _fit_id(id: str | None, syntax: CallSyntax) -> str:
    id = id or ""
    if syntax.id_chars is None or (len(id) == syntax.id_chars and id.isalnum()):
        return id
    return hashlib.sha256(id.encode(errors="replace")).hexdigest()[: syntax.id_chars]


def _to_json(value: Any) -> str:
    try:
        return json.dumps(value, ensure_ascii=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(f"a tool or its arguments cannot be written as JSON: {error}", "tools") from None
