"""Checking a user's options against a struct, and reading that struct's descriptions."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple, cast

import msgspec
from msgspec import Meta, Struct, inspect

from ekiden.core.errors import StartupError, suggest

_PLAIN_TYPES = {inspect.BoolType: bool, inspect.IntType: int, inspect.FloatType: float}


class Setting(NamedTuple):
    flag_type: type
    default: object
    description: str
    choices: tuple[Any, ...]
    section: type[Struct] | None  # if it can hold keys of its own

    def describe(self) -> str:
        choices = ", ".join(f"`{choice}`" for choice in self.choices)
        return f"{self.description} One of {choices}." if choices else self.description


def about(description: str) -> Meta:
    """The text that `--help` and docs/configuration.md show for a field."""
    return Meta(description=description)


@cache
def settings(shape: type[Struct]) -> dict[str, Setting]:
    return {field.name: _setting(field) for field in cast(inspect.StructType, inspect.type_info(shape)).fields}


def all_settings(shape: type[Struct], prefix: str = "") -> Iterator[tuple[str, Setting]]:
    """By dotted path, those of nested sections included."""
    for name, setting in settings(shape).items():
        if setting.description:
            yield prefix + name, setting
        if setting.section:
            yield from all_settings(setting.section, f"{prefix}{name}.")


def parse[S: Struct](values: Mapping[str, Any], shape: type[S], prefix: str = "") -> S:
    """A key set to None takes its default. Numbers and truth values may come as text, as YAML leaves 1e9."""
    try:
        return msgspec.convert(_checked(values, shape, prefix), shape, strict=False)
    except msgspec.ValidationError as error:
        raise StartupError(f"invalid option: {error}".replace("`$.", f"`{prefix}")) from None


def refuse_unknown(keys: Iterable[str], shapes: Sequence[type[Struct]], prefix: str = "") -> None:
    for key in map(str, keys):
        if not any(key in settings(shape) for shape in shapes):
            paths = [path for shape in shapes for path in (*settings(shape), *dict(all_settings(shape))) if path != key]
            misplaced = [path for path in paths if path.endswith(f".{key}")]
            hint = f"; did you mean {misplaced[0]!r}?" if misplaced else suggest(key, paths)
            raise StartupError(f"unknown option {prefix + key!r}{hint}")


def fold(word: object) -> str:
    """What the spellings of one word share, such as Draft_Target and DRAFTTARGET."""
    return str(word).strip().lower().replace("_", "").replace("-", "")


def overlay(under: Mapping[str, Any], over: Mapping[str, Any]) -> dict[str, Any]:
    """Nested mappings are merged."""
    merged = {**under, **over}
    for key in under.keys() & over.keys():
        if isinstance(under[key], Mapping) and isinstance(over[key], Mapping):
            merged[key] = overlay(under[key], over[key])
        elif isinstance(over[key], Mapping) and under[key] is not None:
            raise StartupError(f"{key!r} must hold lines of the form 'key: value', not {under[key]!r:.80}")
    return merged


def _checked(values: Mapping[str, Any], shape: type[Struct], prefix: str) -> dict[str, Any]:
    refuse_unknown(values, [shape], prefix)
    given = {key: value for key, value in values.items() if value is not None}
    for key, value in given.items():
        setting = settings(shape)[key]
        if setting.section and isinstance(value, Mapping):
            given[key] = _checked(value, setting.section, f"{prefix}{key}.")
        elif setting.choices:
            given[key] = _choose(value, setting.choices, prefix + key)
    return given


def _choose(value: object, choices: tuple[Any, ...], path: str) -> object:
    for choice in choices:
        if str(value) == str(choice) or (isinstance(choice, str) and fold(value) == fold(choice)):
            return choice
    raise StartupError(f"option {path!r} takes one of {', '.join(map(str, choices))}, not {value!r:.80}")


def _setting(field: inspect.Field) -> Setting:
    kind, description = field.type, ""
    if isinstance(kind, inspect.Metadata):
        description = (kind.extra_json_schema or {}).get("description", "")
        kind = kind.type
    kinds = kind.types if isinstance(kind, inspect.UnionType) else (kind,)
    choices = next((one.values for one in kinds if isinstance(one, inspect.LiteralType)), ())
    section = next((one.cls for one in kinds if isinstance(one, inspect.StructType)), None)
    return Setting(_PLAIN_TYPES.get(type(kinds[0]), str), field.default, description, choices, section)
