"""`SamplingParams`, with the range of every field."""

import re
from collections.abc import Mapping
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct, structs

from ekiden.core.errors import RequestError
from ekiden.core.messages import MAX_TOP_LOGPROBS

Count = Annotated[int, Meta(ge=0)]
Share = Annotated[float, Meta(ge=0, le=1)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
TopLogprobs = Annotated[int, Meta(ge=0, le=MAX_TOP_LOGPROBS)]
StopString = Annotated[str, Meta(min_length=1, max_length=256)]


class GuidedDecodingParams(Struct, forbid_unknown_fields=True, repr_omit_defaults=True):
    """What the output must look like. Set one of the fields."""

    json: Any = None  # a JSON schema: a dict, its JSON text, or a pydantic model
    regex: str | None = None
    grammar: str | None = None  # EBNF in llama.cpp's notation, or Lark
    json_object: bool = False
    structural_tag: Any = None  # a dict, or its JSON text


class SamplingParams(Struct, kw_only=True, repr_omit_defaults=True):
    """How to generate. With `temperature`, `top_p` and `top_k` all unset, decoding is greedy.

    Values are checked when a request is made.
    """

    max_tokens: Count | None = 32  # None runs to the end of the context
    min_tokens: Count | None = None
    n: Annotated[int, Meta(ge=1, le=128)] = 1
    temperature: Annotated[float, Meta(ge=0, le=100)] | None = None
    top_p: Share | None = None
    top_k: Annotated[int, Meta(ge=-1)] | None = None  # 0 and -1 are off
    min_p: Share | None = None
    seed: int | None = None
    stop: StopString | Annotated[list[StopString], Meta(max_length=32)] | None = None
    stop_token_ids: Annotated[list[int], Meta(max_length=256)] | None = None
    ignore_eos: bool = False
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    logit_bias: Annotated[dict[int, Annotated[float, Meta(ge=-100, le=100)]], Meta(max_length=1024)] | None = None
    logprobs: TopLogprobs | None = None
    prompt_logprobs: TopLogprobs | None = None
    guided_decoding: GuidedDecodingParams | None = None
    skip_special_tokens: bool = True
    include_stop_str_in_output: bool = False


class ConversationParams(Struct, frozen=True, forbid_unknown_fields=True):
    conversation_id: Annotated[str, Meta(min_length=1, max_length=256)] | None = None


class Scheduling(Struct, frozen=True, kw_only=True):
    priority: Share
    cache_salt: Annotated[str, Meta(max_length=1024, pattern=r"^[^\ud800-\udfff]*$")]
    conversation_params: ConversationParams = ConversationParams()


def parse_params(values: Mapping[str, Any]) -> SamplingParams:
    params = convert({**values, "guided_decoding": None}, SamplingParams)
    if (guided := values.get("guided_decoding")) is not None:
        params.guided_decoding = _parse_guide(guided)
    if params.max_tokens is not None and (params.min_tokens or 0) > params.max_tokens:
        raise RequestError(f"min_tokens ({params.min_tokens}) is above max_tokens ({params.max_tokens})", "min_tokens")
    return params


def _parse_guide(given: Any) -> GuidedDecodingParams | None:
    values = structs.asdict(given) if isinstance(given, GuidedDecodingParams) else given
    guide = convert_field(values, GuidedDecodingParams, "guided_decoding")
    fields = {**structs.asdict(guide), "json_object": guide.json_object or None}
    asked = [name for name, value in fields.items() if value is not None]
    if len(asked) > 1:
        raise RequestError(f"'guided_decoding' takes one guide, not {' and '.join(asked)}", "guided_decoding")
    if hasattr(guide.json, "model_json_schema"):
        guide.json = guide.json.model_json_schema()
    try:
        guide.json, guide.structural_tag = (
            msgspec.json.decode(one) if isinstance(one, str) else one for one in (guide.json, guide.structural_tag)
        )
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise RequestError(f"invalid 'guided_decoding.{asked[0]}': {error}", "guided_decoding") from None
    return guide if asked else None


def convert_field[T](value: Any, shape: type[T], param: str) -> T:
    """Like `convert`, for the value of one field."""
    try:
        return msgspec.convert(value, shape)
    except (msgspec.ValidationError, UnicodeError, RecursionError) as error:
        raise RequestError(f"invalid '{param}': {error!s:.500}", param) from None


def convert[T](values: Mapping[str, Any], shape: type[T]) -> T:
    """Check a user's values against a struct's types and ranges. The error names the field."""
    try:
        return msgspec.convert(values, shape, str_keys=True)
    except msgspec.ValidationError as error:
        found = re.fullmatch(r"(.*) - at (?:`key` in )?`\$\.((\w+).*)`", str(error), re.DOTALL)
        if found is None:
            raise RequestError(str(error)) from None
        problem, path, field = found.groups()
        raise RequestError(f"invalid '{path}': {problem}", field) from None


def lacking(param: str, feature: str) -> RequestError:
    return RequestError(f"'{param}' asks for {feature}, which Ekiden does not have", param)
