"""`guided_decoding` as an expression. Structural tags are in XGrammar's notation, which TensorRT-LLM takes."""

from collections.abc import Mapping
from typing import Annotated, Any

from msgspec import Meta, Struct

from ekiden.core.errors import RequestError
from ekiden.front.grammar.builder import Builder
from ekiden.front.params import GuidedDecodingParams, convert_field

MAX_TAG_DEPTH = 16

Marker = Annotated[str, Meta(min_length=1)]


class _Format(Struct, forbid_unknown_fields=True):
    pass


class _Constant(_Format, tag="const_string"):
    value: str


class _Json(_Format, tag="json_schema"):
    json_schema: dict[str, Any] | bool


class _Regex(_Format, tag="regex"):
    pattern: str


class _Ebnf(_Format, tag="grammar"):
    grammar: str


class _AnyText(_Format, tag="any_text"):
    pass


class _Sequence(_Format, tag="sequence"):
    elements: Annotated[list["Format"], Meta(min_length=1)]


class _Or(_Format, tag="or"):
    elements: Annotated[list["Format"], Meta(min_length=1)]


class _Tag(_Format, tag="tag"):
    begin: str
    content: "Format"
    end: str


class _Tags(_Format, kw_only=True):
    tags: Annotated[list[_Tag], Meta(min_length=1, max_length=256)]
    at_least_one: bool = False
    stop_after_first: bool = False


class _Triggered(_Tags, tag="triggered_tags"):
    triggers: Annotated[list[Marker], Meta(min_length=1, max_length=16)]


class _Separated(_Tags, tag="tags_with_separator"):
    separator: str


Format = _Constant | _Json | _Regex | _Ebnf | _AnyText | _Sequence | _Or | _Tag | _Triggered | _Separated


class _StructuralTag(_Format, tag="structural_tag"):
    format: Format


class _Structure(Struct):
    begin: str
    schema: dict[str, Any] | bool
    end: str


class _OlderStructuralTag(Struct):
    structures: Annotated[list[_Structure], Meta(min_length=1, max_length=256)]
    triggers: Annotated[list[Marker], Meta(min_length=1, max_length=16)]


def guide(builder: Builder, asked: GuidedDecodingParams) -> str:
    """`asked` comes from `parse_params`."""
    if asked.structural_tag is not None:
        return _express(builder, _read_structural_tag(asked.structural_tag, builder.param), 0)
    if asked.regex is not None:
        return builder.part("regex", asked.regex)
    if asked.grammar is not None:
        return builder.part("ebnf", asked.grammar)
    return builder.part("json_schema", {"type": "object"} if asked.json_object else asked.json)


def _read_structural_tag(values: Any, param: str) -> Format:
    if not (isinstance(values, Mapping) and "structures" in values):
        return convert_field(values, _StructuralTag, param).format
    older = convert_field(values, _OlderStructuralTag, param)
    return _Triggered(older.triggers, tags=[_Tag(one.begin, _Json(one.schema), one.end) for one in older.structures])


def _express(builder: Builder, format: Format, depth: int) -> str:
    if depth > MAX_TAG_DEPTH:
        raise RequestError(f"a structural tag can nest {MAX_TAG_DEPTH} deep", builder.param)
    match format:
        case _Constant(value):
            return builder.literal(value)
        case _Json(schema):
            return builder.part("json_schema", schema)
        case _Regex(pattern):
            return builder.part("regex", pattern)
        case _Ebnf(grammar):
            return builder.part("ebnf", grammar)
        case _AnyText():
            return builder.text()
        case _Sequence(elements) | _Or(elements):
            joint = " | " if isinstance(format, _Or) else " "
            return builder.rule(joint.join(_express(builder, element, depth + 1) for element in elements))
        case _Tag(begin, _AnyText(), end) if end:
            return f"{builder.literal(begin)} {builder.through(end, builder.text(builder.tokens_among([end])))}"
        case _Tag(begin, content, end):
            return f"{builder.literal(begin)} {_express(builder, content, depth + 1)} {builder.literal(end)}"
        case _Separated():
            tag = builder.rule(" | ".join(_express(builder, one, depth + 1) for one in format.tags))
            more = "" if format.stop_after_first else f"({builder.literal(format.separator)} {tag})*"
            return f"({tag} {more})" + ("" if format.at_least_one else "?")
        case _Triggered():
            return _express_triggered(builder, format, depth)


def _express_triggered(builder: Builder, format: _Triggered, depth: int) -> str:
    """Free text, in which a trigger must go on as one of the tags that begin with it."""
    text = builder.text(builder.tokens_among(format.triggers))
    leads = {trigger: builder.through(trigger, text) for trigger in format.triggers}
    at_once, after_text = [], []
    for tag in format.tags:
        trigger = next((trigger for trigger in leads if tag.begin.startswith(trigger)), None)
        if trigger is None:
            raise RequestError(f"the structural tag {tag.begin[:100]!r} begins with no trigger", builder.param)
        rest = builder.rule(_express(builder, _Tag(tag.begin.removeprefix(trigger), tag.content, tag.end), depth + 1))
        at_once.append(f"{builder.literal(trigger)} {rest}")
        after_text.append(f"{leads[trigger]} {rest}")
    first, later = builder.rule(" | ".join(at_once)), builder.rule(" | ".join(after_text))
    if format.stop_after_first:
        return first if format.at_least_one else f"({later} | {text})"
    return f"{first if format.at_least_one else ''} {later}* {text}"
