"""Messages to the text of a prompt, through the model's chat template."""

import logging
from collections.abc import Mapping
from typing import Any

from ekiden.core.errors import RequestError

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


class ChatTemplate:
    def __init__(self, sources: Mapping[str, str], special_tokens: Mapping[str, str]) -> None:
        """`sources` are by transformers' names: "default", and perhaps "tool_use"."""
        self._sources, self._special_tokens = sources, special_tokens

    def source(self, with_tools: bool) -> str | None:
        return self._sources.get("tool_use" if with_tools and "tool_use" in self._sources else "default")

    def warm_up(self) -> None:
        """Import the renderer and compile the template now, which would otherwise stall the first chat."""
        try:
            self.render([{"role": "user", "content": "Hi"}])
        except RequestError as error:
            logger.warning("%s", error)

    def render(
        self,
        messages: list[dict[str, Any]],
        tools: list[Any] | None = None,
        opens_reply: bool = True,
        continues: bool = False,
        variables: Mapping[str, Any] | None = None,
    ) -> str:
        if not (source := self.source(with_tools=bool(tools)) or "").strip():
            raise RequestError("the model has no chat template; use completions, or set 'chat_template' at start-up")
        if reserved := _RESERVED.intersection(variables or ()):
            raise RequestError(f"chat_template_kwargs cannot set {min(reserved)!r}", "chat_template_kwargs")
        from transformers.utils.chat_template_utils import render_jinja_template

        try:
            rendered: Any = render_jinja_template(  # in Jinja's sandbox
                [messages],
                tools=tools,
                chat_template=source,
                add_generation_prompt=opens_reply,
                continue_final_message=continues,
                **{**self._special_tokens, **(variables or {})},
            )
        except Exception as error:  # a template is a program, and can raise anything
            raise RequestError(f"the chat template failed: {error!s:.1000}", "messages") from None
        return str(rendered[0][0])
