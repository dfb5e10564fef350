"""How one model is spoken to: what its template can do, and how it writes calls and reasoning."""

from collections.abc import Collection
from functools import cached_property
from typing import Any

from msgspec import structs

from ekiden.core.config import Options
from ekiden.core.errors import RequestError, StartupError, suggest
from ekiden.front.chat.conversation import Conversation
from ekiden.front.chat.form import Form, Thinking
from ekiden.front.chat.syntax import BY_MARK, BY_PARSER, END_THINK, HERMES, THINK
from ekiden.front.chat.transcript import with_native_tools, with_tools_as_text
from ekiden.front.text.tokenizer import Tokenizer

# Where the prompt leaves it open, a reply begins like this.
_THINKING: dict[str, Thinking] = {
    "qwen3": "optional",
    "deepseek-r1": "begun",
    "deepseek_r1": "begun",
    "qwen3_5": "begun",
    "none": "off",
}
_PROBE = "a_probe"
_BLANKS: dict[str, Any] = {"description": "", "parameters": {"type": "object", "properties": {}}}


def check_parsers(options: Options) -> None:
    def check(option: str, name: str | None, known: Collection[str]) -> None:
        if _named(name) not in (None, *known):
            problem = f"Ekiden has no {option} {name!r}, only auto, {', '.join(known)}"
            raise StartupError(problem + suggest(str(name), known))

    check("tool_parser", options.tool_parser, BY_PARSER)
    check("reasoning_parser", options.reasoning_parser, _THINKING)


class Dialect:
    def __init__(self, tokenizer: Tokenizer, options: Options) -> None:
        self._template = tokenizer.template
        source = self._template.source(with_tools=True) or ""
        found = next((syntax for mark, syntax in BY_MARK.items() if mark in source), None)
        if (parser := _named(options.tool_parser)) and (not found or found.opener != BY_PARSER[parser].opener):
            found = BY_PARSER[parser]
        self._syntax_is_known = found is not None
        by_token = (syntax for mark, syntax in BY_MARK.items() if mark in tokenizer.added_tokens)
        self._syntax = found or next(by_token, HERMES)
        thinks = THINK in source or END_THINK in source or END_THINK in tokenizer.added_tokens
        self._thinking = _THINKING[_named(options.reasoning_parser) or ("qwen3" if thinks else "none")]
        self._knows_developers = "developer" in source

    def write(self, conversation: Conversation) -> tuple[str, Form | None]:
        """The prompt, and the form of the reply unless that is plain text."""
        continues = conversation.continue_final_message
        if continues and conversation.add_generation_prompt:
            raise RequestError("add_generation_prompt rules out continue_final_message", "continue_final_message")
        calling = conversation.calling()
        tools = (conversation.tools or []) if calling.functions else []
        messages = conversation.messages
        if not self._knows_developers:  # the template would drop the message, or name a role unknown to the model
            messages = [structs.replace(one, role="system") if one.role == "developer" else one for one in messages]
        has_tools = tools or any(message.tool_calls or message.role == "tool" for message in messages)
        if has_tools and not self._has_native_tools:
            plain, tools = with_tools_as_text(messages, tools, self._syntax), []
        else:
            plain = list(with_native_tools(messages, self._syntax))
        if tools and self._needs_every_key:
            tools = list(map(_with_every_key, tools))
        variables = conversation.variables()
        opens_reply = conversation.add_generation_prompt is not False and not continues
        prompt = self._template.render(plain, tools or None, opens_reply, continues, variables)
        thinking = self._thinking_after(prompt, messages[-1].text() if continues else "", variables)
        if thinking == "off" and not calling.functions:
            return prompt, None
        return prompt, Form(thinking, self._syntax, *calling)

    @cached_property
    def _has_native_tools(self) -> bool:
        return self._syntax_is_known and self._shows(_BLANKS)

    @cached_property
    def _needs_every_key(self) -> bool:
        """OpenAI lets a function leave keys out, and some templates fail on that."""
        return not self._shows({})

    def _shows(self, function: dict[str, Any]) -> bool:
        tools = [{"type": "function", "function": {"name": _PROBE, **function}}]
        try:
            return _PROBE in self._template.render([{"role": "user", "content": "Hi"}], tools)
        except RequestError:
            return False

    def _thinking_after(self, prompt: str, continued: str, variables: dict[str, Any]) -> Thinking:
        end = prompt.rstrip()
        if self._thinking == "off" or end.endswith(END_THINK):
            return "off"
        if end.endswith(THINK) or continued.rfind(THINK) > continued.rfind(END_THINK):
            return "begun"
        return "off" if continued or variables.get("enable_thinking") is False else self._thinking


def _with_every_key(tool: dict[str, Any]) -> dict[str, Any]:
    missing = {key: blank for key, blank in _BLANKS.items() if tool["function"].get(key) is None}
    return {**tool, "function": {**tool["function"], **missing}}


def _named(parser: str | None) -> str | None:
    return None if parser is None or parser.lower() == "auto" else parser.lower()
