"""A script that reads a draft from stdin and compiles it under limits. It prints the grammar, or why it is refused.

It runs without `site`, so it imports nothing of Ekiden's. Its argument is the folder that holds llguidance.
"""

import json
import math
import resource
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

REFUSED = 3  # the exit code
CPU_SEC, MEMORY_BYTES = 2, 2**30
STACK_BYTES = 2**20  # half of the smallest stack on which a worker's llguidance runs
TOO_COMPLEX = (
    f"it is too complex: compiling it takes over {CPU_SEC} seconds or {MEMORY_BYTES >> 30} GiB, "
    "or its references form too long a chain"
)
# Enough for indented JSON. Without a bound, a weak model writes whitespace until it runs out of tokens.
WHITESPACE = r"\x20|\n[\x20\t]{0,24}"
_LINE_CHARS = 160
_BOUNDS = {"minimum": math.inf, "exclusiveMinimum": math.inf, "maximum": -math.inf, "exclusiveMaximum": -math.inf}
_DATA_KEYWORDS = ("const", "enum", "default", "examples")
_NAMING_KEYWORDS = ("properties", "patternProperties", "$defs", "definitions")


def compile_draft(main: str, parts: list[tuple[str, str, Any]]) -> str:
    from llguidance import LLMatcher, LLParserLimits, LLTokenizer, regex_to_lark
    from llguidance.gbnf_to_lark import any_to_lark

    grammars: list[dict[str, Any]] = [{"name": "main", "lark_grammar": main}]
    for name, kind, value in parts:
        if kind == "json_schema":
            grammars.append({"name": name, "json_schema": _strict_schema(value)})
        elif kind == "regex" and (len(value) - len(value.rstrip("\\"))) % 2:  # the converter would double it
            raise ValueError("the regex ends in a lone backslash")
        else:
            lark = f"start: /{regex_to_lark(value, use_ascii='d')}/" if kind == "regex" else any_to_lark(value)
            grammars.append({"name": name, "lark_grammar": lark})
    grammar = json.dumps({"grammars": grammars}, ensure_ascii=False, separators=(",", ":"))
    limits, bytewise = LLParserLimits(verbose_errors=False), LLTokenizer("byte", slices=[])
    failed, remarks = LLMatcher.validate_grammar_with_warnings(grammar, limits=limits)
    if failed:
        overlap = "'oneOf' cannot be enforced where its options may overlap; use 'anyOf'"
        raise ValueError(overlap if "coerce_one_of" in remarks[0] else remarks[0])
    for part in grammars[1:]:
        matcher = LLMatcher(bytewise, json.dumps({"grammars": [part]}), log_level=0, limits=limits)
        if not matcher.is_error():  # else it names tokens, which only a worker knows
            matcher.compute_bitmask()
            if matcher.is_error():
                raise ValueError(f"no output can match it ({matcher.get_error().splitlines()[0]})")
    return grammar


def _strict_schema(schema: Any) -> dict[str, Any]:
    """llguidance refuses most of what it cannot enforce. This refuses the rest."""
    schema = {} if schema is True else schema
    if not isinstance(schema, dict):
        raise ValueError("a schema must be a JSON object")
    references = set()
    for node in _subschemas(schema):
        if isinstance(reference := node.get("$ref"), str):
            references.add(reference)
        _tighten(node)
    for reference in references:
        if not reference.startswith("#"):
            raise ValueError(f"'$ref' must point into the schema itself, not to {reference!r}")
    targets = {reference: _follow(schema, reference) for reference in references}
    ending: set[str] = set()
    while found := {name for name in references - ending if _can_end(targets[name], ending)}:
        ending |= found
    if not _can_end(schema, ending):
        raise ValueError("its '$ref's form a cycle that no finite value can leave")
    # A schema's own options could make the compiler lenient.
    return {**schema, "x-guidance": {"whitespace_pattern": WHITESPACE}}


def _tighten(node: dict[str, Any]) -> None:
    least, required = node.get("minProperties"), node.get("required")
    if isinstance(least, int | float) and least > 1 + (len(required) if isinstance(required, list) else 0):
        raise ValueError("'minProperties' cannot be enforced, because a model may repeat a key")
    # llguidance holds numbers as doubles.
    for keyword in ("const", "enum"):
        if _holds_inexact_integer(node.get(keyword)):
            raise ValueError(f"{keyword!r} cannot be enforced for integers beyond 2**53")
    for keyword, inward in _BOUNDS.items():
        if isinstance(bound := node.get(keyword), int) and _holds_inexact_integer(bound):
            node[keyword] = math.nextafter(math.nextafter(bound, inward), inward)


def _holds_inexact_integer(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_holds_inexact_integer, value.values() if isinstance(value, dict) else value))
    return isinstance(value, int) and abs(value) > 2**53


def _subschemas(node: Any) -> Iterator[dict[str, Any]]:
    if isinstance(node, list):
        for item in node:
            yield from _subschemas(item)
    elif isinstance(node, dict):
        yield node
        for key, value in node.items():
            if key in _NAMING_KEYWORDS and isinstance(value, dict):
                yield from _subschemas(list(value.values()))
            elif key not in _DATA_KEYWORDS:
                yield from _subschemas(value)


def _follow(node: Any, reference: str) -> Any:
    """None for what is no plain pointer, which is left to llguidance."""
    if reference != "#" and not reference.startswith("#/"):
        return None
    with suppress(LookupError, TypeError, ValueError):
        for step in unquote(reference).split("/")[1:]:
            node = node[int(step) if isinstance(node, list) else step.replace("~1", "/").replace("~0", "~")]
        return node
    return None


def _can_end(node: Any, ending: set[str]) -> bool:
    """Whether a value can match without following any reference but these."""
    if not isinstance(node, dict):
        return True

    def listed(key: str) -> list[Any]:
        return node[key] if isinstance(node.get(key), list) else []

    needed = [*listed("allOf")]
    if node.get("type") == "object" and isinstance(properties := node.get("properties"), dict):
        needed += [properties.get(key) for key in listed("required") if isinstance(key, str)]
    if node.get("type") == "array" and node.get("minItems"):
        needed += listed("prefixItems")[:1] or [node.get("items")]
    return (
        (not isinstance(node.get("$ref"), str) or node["$ref"] in ending)
        and all(_can_end(one, ending) for one in needed)
        and all(any(_can_end(one, ending) for one in listed(key) or [None]) for key in ("anyOf", "oneOf"))
    )


def _shorten(message: str) -> str:
    """A message may quote all of the input, several times, on the lines around its cause."""
    lines = (line if len(line) <= _LINE_CHARS else f"{line[:_LINE_CHARS]}..." for line in message.splitlines()[:5])
    return "\n".join(lines)


def main() -> int:
    sys.path.append(sys.argv[1])
    import llguidance  # noqa: F401  so that a broken installation is not blamed on the grammar

    limits = {"CORE": 0, "CPU": CPU_SEC, "AS": MEMORY_BYTES, "STACK": STACK_BYTES}
    for name, limit in limits.items():
        with suppress(ValueError):  # it is lower already
            resource.setrlimit(getattr(resource, f"RLIMIT_{name}"), (limit, limit))
    try:
        code, text = 0, compile_draft(*json.load(sys.stdin.buffer))
    except (RecursionError, MemoryError):
        code, text = REFUSED, TOO_COMPLEX
    except BaseException as error:  # the converter from EBNF raises plain exceptions, and a panic is not even one
        code, text = REFUSED, _shorten(str(error).strip())
    sys.stdout.buffer.write(text.encode(errors="replace"))
    return code


if __name__ == "__main__":
    sys.exit(main())
