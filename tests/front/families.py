"""Small models that mark calls and reasoning as the real families do, with templates that are as strict."""

import json

from tests.front.helpers import TEMPLATE, byte_level_tokenizer, write_model

WEATHER = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "maxLength": 12},
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
    },
    "required": ["city"],
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "description": "The forecast.", "parameters": WEATHER}},
    {"type": "function", "function": {"name": "time"}},
]


def _template(call, prompt="", check=""):
    return (
        "{{ bos_token }}{% if tools %}(tools) {{ tools | tojson }}{% endif %}{% for m in messages %}"
        + check
        + "({{ m.role }}) {{ m.content }}{% for c in m.tool_calls or [] %}"
        + call
        + "{% endfor %}<|end|>\n{% endfor %}{% if add_generation_prompt %}(assistant) "
        + prompt
        + "{% endif %}"
    )


def _refuse(condition):
    return "{% if " + condition + " %}{{ raise_exception('refused') }}{% endif %}"


_TAGGED = "<tool_call>{{ c.function | tojson }}</tool_call>"
_THINKING_OFF = "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}"
_NINE = _refuse("m.role == 'tool' and m.tool_call_id | length != 9")
_XML = "<tool_call><function={{ c.function.name }}>{% for key, value in c.function.arguments | items %}{% endfor %}"

# The template, the ordinary added tokens, and the special ones.
FAMILIES = {
    "qwen": (_template(_TAGGED, _THINKING_OFF), ["<tool_call>", "</tool_call>", "<think>", "</think>"], []),
    "thinker": (_template(_TAGGED, "<think>\n"), [], []),
    "coder": (
        _template(_XML, check="{% for t in tools or [] %}{{ t.function.parameters.type }}{% endfor %}"),
        ["<tool_call>", "</tool_call>"],
        [],
    ),
    "llama": (
        _template("{{ c.function | tojson }}{# ipython #}", check=_refuse("m.tool_calls | length > 1")),
        [],
        ["<|python_tag|>"],
    ),
    "mistral": (
        _template("[TOOL_CALLS] [{{ c.id }}]" + _refuse("c.id | length != 9"), check=_NINE),
        [],
        ["[TOOL_CALLS]"],
    ),
    "mistral-small": (
        _template("[TOOL_CALLS]{{ c.function.name }}[ARGS]", check=_NINE),
        [],
        ["[TOOL_CALLS]", "[ARGS]", "[CALL_ID]"],
    ),
    "gemma": (
        "{% for m in messages %}" + _refuse("(m.role == 'user') != (loop.index is odd)") + "{% endfor %}" + TEMPLATE,
        [],
        [],
    ),
}


def write_family(folder, family):
    template, added, special = FAMILIES[family]

    def make_tokenizer():
        tokenizer = byte_level_tokenizer()
        tokenizer.add_tokens(added)
        tokenizer.add_special_tokens(special)
        return tokenizer

    return write_model(folder, make_tokenizer, template)


def tagged(name, arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}\n</tool_call>"
