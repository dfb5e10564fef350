"""Finding the model that drafts for another."""

from pathlib import Path
from typing import Any

from msgspec import Struct

from ekiden.core.config import Options
from ekiden.core.errors import StartupError
from ekiden.core.spec import ModelSpec
from ekiden.core.spec.drafter import DrafterSpec, parse_draft_model, parse_eagle_head
from ekiden.core.speculation import draft_length
from ekiden.front.files import ModelFiles, read_json


class _Vocabulary(Struct):
    vocab: Any = None


class _TokenizerFile(Struct):
    model: _Vocabulary | None = None


def fetch_drafter(target: ModelSpec, options: Options, tokenizer_file: Path | None) -> DrafterSpec | None:
    config = options.speculative_config
    if not (config.speculative_model and draft_length(config)):
        return None
    try:
        files = ModelFiles(config.speculative_model, None)
        folder = files.fetch(["config.json", "tokenizer.json"])
        if not (folder / "config.json").exists():
            raise StartupError("it has no config.json")
        values = read_json(folder / "config.json", dict[str, Any])
        if config.decoding_type == "Eagle3":
            drafter = parse_eagle_head(str(folder), values, target)
        else:
            drafter = parse_draft_model(str(folder), values)
            _check_same_tokens(drafter.spec, folder / "tokenizer.json", target, tokenizer_file)
        if options.load_format != "dummy":
            files.fetch_weights()
    except StartupError as error:
        raise StartupError(f"speculative_model {config.speculative_model!r}: {error}") from None
    return drafter


def _check_same_tokens(draft: ModelSpec, draft_file: Path, target: ModelSpec, target_file: Path | None) -> None:
    """Models of one family may pad the same vocabulary to different sizes."""
    if target_file and draft_file.exists():
        if read_json(draft_file, _TokenizerFile) != read_json(target_file, _TokenizerFile):
            raise StartupError("its tokenizer has another vocabulary than the model's")
    elif draft.vocab_size != target.vocab_size:
        raise StartupError(f"its vocab_size is {draft.vocab_size}, and the model's is {target.vocab_size}")
