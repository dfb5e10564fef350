"""What the front knows of a model: its shape, its tokenizer and its sampling defaults."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from msgspec import Struct

from ekiden.core.config import Options
from ekiden.core.errors import RequestError, StartupError
from ekiden.core.spec import ModelSpec, parse_spec
from ekiden.core.spec.quantization import MODELOPT_FILE
from ekiden.front.chat.dialect import Dialect, check_parsers
from ekiden.front.files import ModelFiles, read_json
from ekiden.front.params import parse_params
from ekiden.front.text.tokenizer import TOKENIZER_FILES, Tokenizer

_CONFIG_FILES = ("config.json", "generation_config.json")
# Keys of generation_config.json, and the fields of SamplingParams that they give a default.
_DEFAULTS = {
    "temperature": "temperature",
    "top_p": "top_p",
    "top_k": "top_k",
    "min_p": "min_p",
    "repetition_penalty": "repetition_penalty",
    "max_new_tokens": "max_tokens",
}


class _Eos(Struct):
    eos_token_id: int | list[int] | None = None
    text_config: "_Eos | None" = None


@dataclass(frozen=True)
class Model:
    name: str  # in the API
    source: str  # a hub name or an absolute path
    spec: ModelSpec
    options: Options
    tokenizer: Tokenizer | None
    dialect: Dialect | None  # if there is a tokenizer
    eos_token_ids: frozenset[int]
    sampling_defaults: dict[str, Any]  # for requests over HTTP and for `ekiden chat`

    def need_tokenizer(self, param: str) -> Tokenizer:
        if self.tokenizer is None:
            raise RequestError(f"'{param}' needs a tokenizer, and none is loaded; only token ids work", param)
        return self.tokenizer


class Found(NamedTuple):
    """A model on this machine, perhaps still without its weights."""

    files: ModelFiles
    folder: Path
    spec: ModelSpec
    options: Options
    tokenizer_folder: Path | None


def find_model(name: str, options: Options) -> Found:
    files = ModelFiles(name, options.revision)
    folder = files.fetch([*_CONFIG_FILES, MODELOPT_FILE])
    if not (folder / "config.json").exists():
        raise StartupError(f"model {name!r} has no config.json")
    spec = parse_spec(
        read_json(folder / "config.json", dict[str, Any]), read_json(folder / MODELOPT_FILE, dict[str, Any])
    )
    return Found(files, folder, spec, options, _fetch_tokenizer(name, files, options))


def load_model(
    name: str, options: Options, load_weights: Callable[[Found], None] | None, served_name: str | None = None
) -> Model:
    """Find the files, set any workers loading them, and read the front's share meanwhile."""
    check_parsers(options)
    files, folder, spec, _, tokenizer_folder = found = find_model(name, options)
    if load_weights:
        load_weights(found)
    tokenizer = Tokenizer(tokenizer_folder, options.chat_template) if tokenizer_folder else None
    eos_token_ids = frozenset(token for token in _eos_token_ids(folder, tokenizer) if 0 <= token < spec.vocab_size)
    dialect = Dialect(tokenizer, options) if tokenizer else None
    defaults = _sampling_defaults(folder, options)
    return Model(served_name or name, files.source, spec, options, tokenizer, dialect, eos_token_ids, defaults)


def _fetch_tokenizer(name: str, files: ModelFiles, options: Options) -> Path | None:
    if options.skip_tokenizer_init:
        return None
    folder = (ModelFiles(options.tokenizer, None) if options.tokenizer else files).fetch(TOKENIZER_FILES)
    if (folder / "tokenizer.json").exists():
        return folder
    if options.load_format == "dummy" and not options.tokenizer:
        return None
    raise StartupError(
        f"{options.tokenizer or name!r} has no tokenizer.json; "
        "set 'tokenizer' to a model that has one, or 'skip_tokenizer_init' to work on token ids"
    )


def _eos_token_ids(folder: Path, tokenizer: Tokenizer | None) -> list[int]:
    configs = [read_json(folder / file, _Eos) for file in _CONFIG_FILES]
    found = [section.eos_token_id for config in configs for section in (config, config.text_config) if section]
    found.append(tokenizer.eos_token_id if tokenizer else None)
    return [token for entry in found for token in ([entry] if isinstance(entry, int) else entry or [])]


def _sampling_defaults(folder: Path, options: Options) -> dict[str, Any]:
    wanted = options.generation_config != "trtllm"
    config = read_json(folder / "generation_config.json", dict[str, Any]) if wanted else {}
    defaults = {"temperature": 1.0, "max_tokens": None}
    defaults |= {field: config[key] for key, field in _DEFAULTS.items() if config.get(key) is not None}
    if config.get("do_sample") is False:
        defaults["temperature"] = 0.0
    try:
        parse_params(defaults)
    except RequestError as error:
        raise StartupError(f"generation_config.json: {error}") from None
    return defaults
