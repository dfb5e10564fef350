"""Messages to the text of a prompt, through the model's chat template."""

import logging
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from ekiden.core.errors import RequestError
from ekiden.front.params import convert, lacking

logger = logging.getLogger(__name__)

# Arguments of the renderer itself. Through these a request could supply a template of its own.
_RESERVED = frozenset(
    {
        "add_generation_prompt",
        "chat_template",
        "continue_final_message",
        "conversations",
        "messages",
        "return_assistant_tokens_mask",
        "tools",
    }
)


class _Part(Struct):
    type: str
    text: str | None = None


class _Message(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[_Part] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[Any] | None = None
    function_call: Any = None
    audio: Any = None


class Conversation(Struct, kw_only=True, forbid_unknown_fields=True):
    messages: Annotated[list[_Message], Meta(min_length=1, max_length=10_000)]
    add_generation_prompt: bool | None = None  # None: unless the final message is continued
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] | None = None


class ChatTemplate:
    def __init__(self, source: str | None, special_tokens: Mapping[str, str]) -> None:
        self._source, self._special_tokens = source, special_tokens

    def warm_up(self) -> None:
        """Import the renderer and compile the template now, which would otherwise stall the first chat."""
        try:
            self.render(convert({"messages": [{"role": "user", "content": "Hi"}]}, Conversation))
        except RequestError as error:
            logger.warning("%s", error)

    def render(self, conversation: Conversation) -> str:
        if self._source is None:
            raise RequestError("the model has no chat template; use completions, or set 'chat_template' at start-up")
        variables = conversation.chat_template_kwargs or {}
        if reserved := _RESERVED.intersection(variables):
            raise RequestError(f"chat_template_kwargs cannot set {min(reserved)!r}", "chat_template_kwargs")
        continues = conversation.continue_final_message
        if continues and conversation.add_generation_prompt:
            raise RequestError("add_generation_prompt rules out continue_final_message", "continue_final_message")
        messages = [self._plain(message, self._source) for message in conversation.messages]
        from transformers.utils.chat_template_utils import render_jinja_template

        try:
            rendered: Any = render_jinja_template(  # in Jinja's sandbox
                [messages],
                chat_template=self._source,
                add_generation_prompt=conversation.add_generation_prompt is not False and not continues,
                continue_final_message=continues,
                **{**self._special_tokens, **variables},
            )
        except Exception as error:  # a template is a program, and can raise anything
            raise RequestError(f"the chat template failed: {error}", "messages") from None
        return str(rendered[0][0])

    @staticmethod
    def _plain(message: _Message, source: str) -> dict[str, str]:
        if message.tool_calls or message.function_call or message.role == "tool":
            raise lacking("messages", "tool calling")
        if message.audio:
            raise lacking("messages", "audio input")
        content = message.content or ""
        # A template that has never heard of developers would drop their message, or name a role unknown to the model.
        role = "system" if message.role == "developer" and "developer" not in source else message.role
        plain = {
            "role": role,
            "content": content if isinstance(content, str) else "\n".join(map(_text_of, content)),
            "name": message.name,
            "reasoning_content": message.reasoning_content,
        }
        return {key: value for key, value in plain.items() if value is not None}


def _text_of(part: _Part) -> str:
    if part.type != "text":
        raise lacking("messages", f"content of type {part.type!r}")
    if part.text is None:
        raise RequestError("a content part of type 'text' needs 'text'", "messages")
    return part.text
