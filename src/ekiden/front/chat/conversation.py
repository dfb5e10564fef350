"""A chat as a user gives it."""

from typing import Annotated, Any, Literal, NamedTuple

from msgspec import Meta, Struct

from ekiden.core.errors import RequestError
from ekiden.front.params import convert_field, lacking

# No character of these could be mistaken for the syntax of a call.
ToolName = Annotated[str, Meta(pattern=r"\A[\w.:/-]{1,128}\Z")]


class _Part(Struct):
    type: str
    text: str | None = None
    refusal: str | None = None


class _Called(Struct):
    name: str
    arguments: str | dict[str, Any] | None = None


class PastCall(Struct):
    function: _Called
    id: str | None = None


class Message(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[_Part] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None  # another name for it
    tool_calls: list[PastCall] | None = None
    tool_call_id: str | None = None
    function_call: Any = None
    audio: Any = None

    def text(self) -> str:
        if self.function_call:
            raise lacking("messages", "the deprecated 'function_call' (use 'tool_calls')")
        if self.audio:
            raise lacking("messages", "audio input")
        return "\n".join(map(_text_of, self.content)) if isinstance(self.content, list) else self.content or ""


class Function(Struct):
    name: ToolName
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class _Tool(Struct):
    function: Function
    type: Literal["function"] = "function"


class _AllowedTools(Struct):
    mode: Literal["auto", "required"]
    tools: list[_Tool]


class _ToolChoice(Struct):
    type: Literal["function", "allowed_tools"] = "function"
    function: Function | None = None
    allowed_tools: _AllowedTools | None = None


class Calling(NamedTuple):
    """What `tool_choice` leaves the model, as the last fields of a `Form`."""

    functions: dict[str, Function]
    must_call: bool
    parallel: bool
    barred: bool


class Conversation(Struct, kw_only=True, forbid_unknown_fields=True):
    messages: Annotated[list[Message], Meta(min_length=1, max_length=10_000)]
    tools: Annotated[list[dict[str, Any]], Meta(max_length=1024)] | None = None  # templates get them as they came
    tool_choice: Literal["auto", "none", "required"] | _ToolChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh"] | None = None
    add_generation_prompt: bool | None = None  # None: unless the final message is continued
    continue_final_message: bool = False
    add_special_tokens: bool = False  # the template writes them
    chat_template_kwargs: dict[str, Any] | None = None

    def calling(self) -> Calling:
        tools = convert_field(self.tools or [], list[_Tool], "tools")
        functions = {tool.function.name: tool.function for tool in tools}
        if len(functions) < len(tools):
            raise RequestError("two of the 'tools' have the same name", "tools")
        parallel = self.parallel_tool_calls
        match self.tool_choice:
            case str(mode):
                names, must_call = [] if mode == "none" else list(functions), mode == "required"
            case _ToolChoice("function", Function(name)):  # a named tool is called once
                names, must_call, parallel = [name], True, False
            case _ToolChoice("allowed_tools", _, _AllowedTools(mode, allowed)):
                names, must_call = [tool.function.name for tool in allowed], mode == "required"
            case _ToolChoice(kind):
                raise RequestError(f"a 'tool_choice' of type {kind!r} needs {kind!r}", "tool_choice")
        if unknown := [name for name in names if name not in functions]:
            raise RequestError(f"'tool_choice' names {unknown[0]!r}, which is not among the 'tools'", "tool_choice")
        if must_call and not names:
            raise RequestError("'tool_choice' is 'required', but there are no 'tools'", "tool_choice")
        left = {name: functions[name] for name in names}
        return Calling(left, must_call, parallel, barred=0 < len(left) < len(functions))

    def variables(self) -> dict[str, Any]:
        """For the template."""
        effort = self.reasoning_effort
        implied = {"reasoning_effort": effort, "enable_thinking": effort != "none"} if effort else {}
        return {**implied, **(self.chat_template_kwargs or {})}


def _text_of(part: _Part) -> str:
    if part.type not in ("text", "refusal"):
        raise RequestError(f"'messages' hold a part of type {part.type[:40]!r}; Ekiden reads only text", "messages")
    if (text := part.text if part.type == "text" else part.refusal) is None:
        raise RequestError(f"a content part of type {part.type!r} needs {part.type!r}", "messages")
    return text
