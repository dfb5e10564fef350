"""Options as they are written for TensorRT-LLM, put into the schema's own words."""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from types import SimpleNamespace
from typing import Any

from msgspec import Struct, structs

from ekiden.core.errors import StartupError
from ekiden.core.foreign.tables import LACKING, LACKING_VALUES, NOT_NEEDED, RENAMED, SYNONYMS, VLLM_NAMES, Lack
from ekiden.core.schema import fold, overlay

logger = logging.getLogger(__name__)

# The sections that the tables look into.
_SECTIONS = {path.partition(".")[0] for path in (*NOT_NEEDED, *RENAMED, *LACKING) if "." in path}


def translate(values: Mapping[str, Any], also_not_needed: Sequence[str] = ()) -> dict[str, Any]:
    """Rename keys, drop those that are not needed, and refuse features that Ekiden lacks.

    Translate each source before laying it over another, as they may spell one key in two ways.
    """
    kept: dict[str, Any] = {}
    for written, value in sorted(_flatten(values), key=lambda item: item[0] in RENAMED):
        path = RENAMED.get(written, written)
        if _find(path, (*NOT_NEEDED, *also_not_needed)):
            logger.info("option %r is not needed by Ekiden", written)
        elif pattern := _find(path, LACKING):
            if not _is_off(value, LACKING[pattern]):
                raise _refusal(written, LACKING[pattern])
        elif path in VLLM_NAMES:
            raise StartupError(f"option {written!r} is vLLM's; Ekiden has {VLLM_NAMES[path]!r}")
        elif kept.get(path) in (None, "auto"):
            kept[path] = _translate_value(path, value)
        elif value is not None and _translate_value(path, value) != kept[path]:
            logger.warning("option %r is overruled by %r", written, path)
    nested: dict[str, Any] = {}
    for path, value in sorted(kept.items()):
        for key in reversed(path.split(".")):
            value = {key: value}
        nested = overlay(nested, value)
    return nested


def _flatten(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, given in values.items():
        path, value = prefix + str(key).replace("-", "_"), _plain(given)
        if path in _SECTIONS and isinstance(value, Mapping):
            yield from _flatten(value, f"{path}.")
        elif not (path in _SECTIONS and value is None):
            yield path, value


def _plain(value: Any) -> Any:
    """What Python programs pass, as a YAML file would hold it."""
    if isinstance(value, Struct):
        return structs.asdict(value)
    if isinstance(value, SimpleNamespace):
        return vars(value)
    if isinstance(value, Mapping):
        return {str(key): inner for key, inner in value.items()}
    return value.__fspath__() if hasattr(value, "__fspath__") else value


def _translate_value(path: str, value: Any) -> Any:
    if path in LACKING_VALUES:
        lack, words = LACKING_VALUES[path]
        for word in words:
            if fold(word) == fold(value):
                raise _refusal(path, lack._replace(feature=lack.feature.format(word)))
    return next((ours for word, ours in SYNONYMS.get(path, {}).items() if fold(word) == fold(value)), value)


def _find(path: str, patterns: Iterable[str]) -> str | None:
    """The pattern that matches a path, or the section that it lies in."""
    return next((one for one in patterns if fnmatchcase(path, one) or path.startswith(f"{one}.")), None)


def _is_off(value: Any, lack: Lack) -> bool:
    if isinstance(value, Mapping):
        return all(inner is None for inner in value.values())
    return value in (None, [], *lack.off) or str(value).lower() in (str(off).lower() for off in lack.off)


def _refusal(path: str, lack: Lack) -> StartupError:
    advice = f"; {lack.advice}" if lack.advice else ""
    return StartupError(f"option {path!r} asks for {lack.feature}, which Ekiden does not have{advice}")
