"""Request bodies. A field is used, known to be harmless, or refused by name."""

from itertools import chain
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from ekiden.core.errors import RequestError, suggest
from ekiden.core.messages import DEFAULT_PRIORITY
from ekiden.front.chat.conversation import Conversation
from ekiden.front.params import (
    Count,
    SamplingParams,
    Scheduling,
    TopLogprobs,
    convert,
    convert_field,
    lacking,
    parse_params,
)

COMPLETION_MAX_TOKENS = 16  # OpenAI's default; a chat has none
MAX_NESTING = 64
_WRAPPER_KEYS = {"name", "description", "strict", "schema"}  # of OpenAI's `json_schema`

# Bookkeeping for hosted services, and a hint that only their models were trained to take.
_HARMLESS = frozenset(
    {"metadata", "prompt_cache_key", "prompt_cache_retention", "safety_identifier", "service_tier", "store", "user"}
    | {"verbosity"}
)

# The feature that a field asks for, and the values that leave it off.
_LACKING: dict[str, tuple[str, tuple[object, ...]]] = {
    "audio": ("audio output", ()),
    "best_of": ("choosing the best of several outputs", (1,)),
    "chat_template": ("a template supplied by the request", ()),
    "detokenize": ("a reply without text", (True,)),
    "documents": ("documents beside the messages", ([],)),
    "early_stopping": ("beam search", (False,)),
    "function_call": ("the deprecated form of 'tool_choice'", ("none", "auto")),
    "functions": ("the deprecated form of 'tools'", ([],)),
    "length_penalty": ("beam search", (1,)),
    "lora_request": ("LoRA", ()),
    "modalities": ("output other than text", (["text"],)),
    "prediction": ("predicted outputs", ()),
    "prompt_ignore_length": ("penalties that skip part of the prompt", (0,)),
    "return_context_logits": ("raw logits", (False,)),
    "spaces_between_special_tokens": ("control of spaces around special tokens", (True, False)),
    "suffix": ("filling in the middle", ("",)),
    "thinking_token_budget": ("a budget for reasoning", ()),
    "top_p_min": ("a decaying top_p", (0,)),
    "truncate_prompt_tokens": ("cutting prompts", ()),
    "use_beam_search": ("beam search", (False,)),
    "web_search_options": ("web search", ()),
}


class StreamOptions(Struct, frozen=True):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class Delivery(Struct):
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False


class DisaggregatedParams(Struct):
    """Its other fields come back as they were given out, and are not needed."""

    request_type: Literal["context_only", "generation_only", "context_and_generation"]
    encoded_opaque_state: str | None = None


class RelayFields(Struct):
    disaggregated_params: DisaggregatedParams | None = None
    prompt_token_ids: list[int] | None = None  # instead of the prompt or the messages, in a second half


class CompletionFields(Struct):
    prompt: str | list[Any]
    echo: bool = False
    add_special_tokens: bool = True

    def prompts(self) -> list[Any]:
        if isinstance(self.prompt, str) or not self.prompt or not isinstance(self.prompt[0], str | list):
            return [self.prompt]
        return self.prompt


class _ChatFields(Struct):
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    max_completion_tokens: Count | None = None
    echo: bool = False


class _ResponseFormat(Struct):
    type: Literal["text", "json", "json_schema", "json_object", "regex", "ebnf", "structural_tag"]
    schema: dict[str, Any] | None = None
    json_schema: dict[str, Any] | None = None
    regex: str | None = None
    ebnf: str | None = None


class TokenizeFields(Struct):
    prompt: str
    add_special_tokens: bool = True


class DetokenizeFields(Struct):
    tokens: Annotated[list[int], Meta(max_length=2**20)]
    skip_special_tokens: bool = False


class Body:
    """A JSON object whose fields are taken out as they are understood. A null counts as absent."""

    def __init__(self, raw: bytes) -> None:
        try:
            values = msgspec.json.decode(raw, type=dict[str, Any])
        except (ValueError, msgspec.DecodeError, RecursionError) as error:
            raise RequestError(f"the body is not a valid JSON object: {error}") from None
        if raw.count(b"[") + raw.count(b"{") > MAX_NESTING:
            _check_nesting(values)
        self._values = {key: value for key, value in values.items() if value is not None and key not in _HARMLESS}
        self._known: list[str] = []
        self.model = self._values.pop("model", None)
        self.guide_param = "guided_decoding"  # or the field that stood in for it
        for key in sorted(self._values.keys() & _LACKING.keys()):
            feature, off = _LACKING[key]
            if self._values.pop(key) not in off:
                raise lacking(key, feature)

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def take[S: Struct](self, shape: type[S]) -> S:
        return convert(self._pop_fields(shape), shape)

    def take_scheduling(self) -> Scheduling:
        return convert({"priority": DEFAULT_PRIORITY, "cache_salt": "", **self._pop_fields(Scheduling)}, Scheduling)

    def take_completion_params(self, defaults: dict[str, Any]) -> SamplingParams:
        return parse_params({**defaults, "max_tokens": COMPLETION_MAX_TOKENS, **self._pop_sampling()})

    def take_chat(self, defaults: dict[str, Any]) -> tuple[Conversation, SamplingParams]:
        fields = self.take(_ChatFields)
        values = {**defaults, **self._pop_sampling()}
        if fields.echo:
            raise lacking("echo", "repeating a message in a chat")
        if fields.top_logprobs and not fields.logprobs:
            raise RequestError("'top_logprobs' needs 'logprobs' to be true", "top_logprobs")
        if fields.logprobs:
            values["logprobs"] = fields.top_logprobs
        if fields.max_completion_tokens is not None:
            values["max_tokens"] = fields.max_completion_tokens
        return self.take(Conversation), parse_params(values)

    def refuse_the_rest(self) -> None:
        for key in self._values:
            name = key[:100]
            raise RequestError(f"unknown field {name!r}{suggest(name, self._known)}", name)

    def _pop_sampling(self) -> dict[str, Any]:
        values = self._pop_fields(SamplingParams)
        self._known.append("response_format")
        if guide := _guide_of(self._values.pop("response_format", {"type": "text"})):
            if "guided_decoding" in values:
                raise RequestError("'response_format' rules out 'guided_decoding'", "response_format")
            values["guided_decoding"], self.guide_param = guide, "response_format"
        return values

    def _pop_fields(self, shape: type[Struct]) -> dict[str, Any]:
        self._known += shape.__struct_fields__
        return {key: self._values.pop(key) for key in shape.__struct_fields__ if key in self._values}


def _guide_of(values: Any) -> dict[str, Any] | None:
    """A `response_format` as `guided_decoding`."""

    def needed(field: str) -> Any:
        if (value := getattr(asked, field)) is None:
            raise RequestError(f"a 'response_format' of type {asked.type!r} needs {field!r}", "response_format")
        return value

    asked = convert_field(values, _ResponseFormat, "response_format")
    match asked.type:
        case "text":
            return None
        case "json_schema":  # OpenAI wraps the schema, and TensorRT-LLM also takes it bare
            wrapper = needed("json_schema")
            if "name" in wrapper and wrapper.get("schema") is None and wrapper.keys() <= _WRAPPER_KEYS:
                return {"json_object": True}
            return {"json": convert_field(wrapper.get("schema", wrapper), dict[str, Any], "response_format")}
        case "json_object" if asked.schema is None:
            return {"json_object": True}
        case "json" | "json_object":
            return {"json": needed("schema")}
        case "regex":
            return {"regex": needed("regex")}
        case "ebnf":
            return {"grammar": needed("ebnf")}
        case "structural_tag":
            return {"structural_tag": values}


def _check_nesting(values: dict[str, Any]) -> None:
    level: list[Any] = [values]
    for _ in range(MAX_NESTING):
        inner = chain.from_iterable(one.values() if type(one) is dict else one for one in level)
        level = [one for one in inner if type(one) in (dict, list)]
    if level:
        raise RequestError(f"the body nests arrays and objects more than {MAX_NESTING} deep")
