"""A model's files: in a folder of the user's, or fetched from the Hugging Face hub as they are needed."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec

from ekiden.core.errors import StartupError

_SINGLE_FILE = "model.safetensors"
_INDEX_FILE = "model.safetensors.index.json"


class _Index(msgspec.Struct):
    weight_map: dict[str, str] = {}


class ModelFiles:
    def __init__(self, name: str, revision: str | None) -> None:
        self._name, self.revision = name, revision
        path = Path(name).expanduser()
        self._local = path.resolve() if name and path.is_dir() else None
        self.source = str(self._local or name)
        if not self._local and (path.exists() or name.startswith(("/", ".", "~"))):
            raise StartupError(f"{name!r} is not a folder; give a model's folder or its Hugging Face name")

    def fetch(self, names: Sequence[str]) -> Path:
        """The folder, which now holds those of these files that the model has."""
        if self._local:
            return self._local
        from ekiden.front.hub import download

        folder = download(self._name, self.revision, names)
        # A snapshot is named for its commit. Later files come from the same one, even if the branch moves.
        self.revision = folder.name
        return folder

    def fetch_weights(self) -> None:
        folder = self.fetch([_SINGLE_FILE, _INDEX_FILE])
        if (folder / _SINGLE_FILE).exists():
            return
        if shards := set(read_json(folder / _INDEX_FILE, _Index).weight_map.values()):
            self.fetch(sorted(shards))


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise StartupError(f"cannot read {path}: {error}") from None


def read_json[T](path: Path, shape: type[T]) -> T:
    """A missing file reads as an empty object."""
    try:
        # Python's own parser, because transformers writes Infinity and NaN with it.
        values: Any = json.loads(read_text(path)) if path.exists() else {}
        return msgspec.convert(values, shape)
    except (ValueError, msgspec.ValidationError) as error:
        raise StartupError(f"cannot read {path}: {error}") from None
