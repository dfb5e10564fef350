"""The model's tokens as llguidance sees them."""

from pathlib import Path

import msgspec
import numpy as np
from llguidance import LLTokenizer
from msgspec import Raw, Struct

from ekiden.core.errors import RequestError


class _Added(Struct):
    id: int
    special: bool = False


class _Config(Struct):
    eos_token_id: int | list[int] | None = None


class Vocabulary:
    """The model may have more tokens than the tokenizer, or fewer. Only those that both have can match a grammar."""

    def __init__(self, tokenizer_file: str, model_folder: str, size: int) -> None:
        self.last_word = np.int32(-1 if size % 32 == 0 else (1 << size % 32) - 1)
        try:
            parts = msgspec.json.decode(Path(tokenizer_file).read_bytes(), type=dict[str, Raw])
            added = msgspec.json.decode(parts.get("added_tokens", b"[]"), type=list[_Added])
            self.eos = _choose_eos(
                Path(model_folder), [token.id for token in added if token.special and token.id < size]
            )
            text = msgspec.json.encode({**parts, "truncation": None, "padding": None}).decode()
            self.tokenizer = LLTokenizer(text, eos_token=self.eos)
        except (OSError, ValueError) as error:
            raise RequestError(f"this model's tokenizer cannot be used with a grammar: {error}") from None

    def is_text(self, token: int) -> bool:
        return token < self.tokenizer.vocab_size and not self.tokenizer.is_special_token(token)


def _choose_eos(folder: Path, special: list[int]) -> int:
    """Left to guess, llguidance falls back on token 0, which may be text."""
    if not special:
        raise ValueError("it has no special token to end the output with")
    named = msgspec.json.decode((folder / "config.json").read_bytes(), type=_Config).eos_token_id
    return next((token for token in (named if isinstance(named, list) else [named]) if token in special), special[0])
