"""How families of models write tool calls and reasoning."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

THINK, END_THINK = "<think>", "</think>"
AFTER_THINKING = "\n\n"
ARGS, CALL_ID = "[ARGS]", "[CALL_ID]"


@dataclass(frozen=True)
class CallSyntax:
    """Calls are written `before`, then each one's `head`, JSON arguments and `tail`, then `after`."""

    opener: str  # the marker that begins calls
    before: str
    between: str
    after: str = ""
    closer: str = ""
    head: str = '{"name": "NAME", "arguments": '
    tail: str = "}"
    bare: bool = False  # the opener is optional, so calls can only lead the reply
    one_a_message: bool = False  # its templates refuse more
    id_chars: int | None = None  # its templates refuse ids of another length

    def head_of(self, name: str) -> str:
        return self.head.replace("NAME", name)

    def write(self, calls: Iterable[tuple[str, str]]) -> str:
        written = (self.head_of(name) + arguments + self.tail for name, arguments in calls)
        return self.before + self.between.join(written) + self.after


# Qwen3-Coder writes XML between the same tags. That is read too, but a grammar asks for JSON.
HERMES = CallSyntax("<tool_call>", "<tool_call>\n", "\n</tool_call>\n<tool_call>\n", "\n</tool_call>", "</tool_call>")
LLAMA = CallSyntax("<|python_tag|>", "", "; ", head='{"name": "NAME", "parameters": ', bare=True, one_a_message=True)
MISTRAL = CallSyntax("[TOOL_CALLS]", "[TOOL_CALLS][", ", ", "]", id_chars=9)
MISTRAL_SPACED = replace(MISTRAL, before="[TOOL_CALLS] [")
MISTRAL_NAMED = replace(MISTRAL, before="[TOOL_CALLS]", between="[TOOL_CALLS]", after="", head=f"NAME{ARGS}", tail="")

# By what a template holds. The first that fits counts.
BY_MARK = {
    ARGS: MISTRAL_NAMED,
    MISTRAL_SPACED.before: MISTRAL_SPACED,
    MISTRAL.opener: MISTRAL,
    HERMES.opener: HERMES,
    LLAMA.opener: LLAMA,
    "ipython": LLAMA,
}
# TensorRT-LLM's names and vLLM's.
BY_PARSER = {
    "qwen3": HERMES,
    "qwen3_coder": HERMES,
    "qwen3_xml": HERMES,
    "hermes": HERMES,
    "llama3_json": LLAMA,
    "mistral": MISTRAL,
}
