"""A checkpoint's tokenizer, read without `AutoTokenizer`, which imports torch."""

import os
import re
from pathlib import Path
from typing import Any

import tokenizers
from msgspec import Struct, structs

from ekiden.core.errors import RequestError, StartupError
from ekiden.front.files import read_json, read_text
from ekiden.front.text.template import ChatTemplate

TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
)
REPLACEMENT = "\ufffd"  # what bytes that are not a whole character decode to
_TAG = re.compile(r"<[^<>\[\]]+>|\[[^<>\[\]]+\]")

# Byte-level vocabularies write a visible byte as its Latin-1 character, and the others from U+0100 up.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _VISIBLE}
_BYTE_OF |= {chr(0x100 + index): byte for index, byte in enumerate(sorted(set(range(0x100)) - set(_VISIBLE)))}


class _AddedToken(Struct):
    content: str
    single_word: bool = False
    lstrip: bool = False
    rstrip: bool = False
    normalized: bool = False
    special: bool = False


class _NamedTemplate(Struct):
    name: str
    template: str


class _Config(Struct):
    added_tokens_decoder: dict[str, _AddedToken] = {}
    chat_template: str | list[_NamedTemplate] | None = None


class Tokenizer:
    """Safe to use from several threads."""

    def __init__(self, folder: Path, chat_template: str | None = None) -> None:
        # The library's thread pool cannot be stopped once started, and would compete with the CPU kernels.
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
        config = read_json(folder / "tokenizer_config.json", _Config)
        self.backend = _load_backend(folder / "tokenizer.json", config)
        added = self.backend.get_added_tokens_decoder()
        self.added_tokens: dict[str, int] = {token.content: id for id, token in added.items()}
        self.special_ids = frozenset(id for id, token in added.items() if token.special)
        special_tokens = _special_tokens(folder)
        eos = special_tokens.get("eos_token")
        self.eos_token_id: int | None = self.backend.token_to_id(eos) if eos else None
        self.template = ChatTemplate(_template_sources(folder, config, chat_template), special_tokens)
        # Some decoders drop the space that opens a text. Output continues a prompt, so it is decoded after these.
        self.lead_in = self.encode("a", add_special_tokens=False)
        self._lead_in_chars = len(self.decode(self.lead_in, skip_special_tokens=False))
        self._is_byte_level = isinstance(self.backend.decoder, tokenizers.decoders.ByteLevel)
        self.known_texts: dict[int, str] = {}  # of tokens that stand alone, as streams come upon them

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        try:
            # Unlike `encode`, the batch call lets other threads run.
            return list(self.backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids)
        except (TypeError, UnicodeError):
            raise RequestError("the prompt is not valid Unicode", "prompt") from None

    def split_added(self, text: str) -> list[str | int]:
        """The text's tag-like added tokens as their ids, and the strings between them."""
        pieces: list[str | int] = []
        start = 0
        for tag in _TAG.finditer(text):
            if tag[0] in self.added_tokens:
                pieces += [text[start : tag.start()], self.added_tokens[tag[0]]]
                start = tag.end()
        return [piece for piece in (*pieces, text[start:]) if piece != ""]

    def decode(self, tokens: list[int], skip_special_tokens: bool) -> str:
        """Ids that the tokenizer lacks give no text."""
        return str(self.backend.decode(tokens, skip_special_tokens))

    def decode_continuation(self, tokens: list[int], skip_special_tokens: bool) -> str:
        return self.decode(self.lead_in + tokens, skip_special_tokens)[self._lead_in_chars :]

    def stands_alone(self, token: int) -> bool:
        """Whether the token adds the same text after any whole character, and has no effect on what follows."""
        return self._is_byte_level and token not in self.special_ids

    def token_bytes(self, token: int) -> bytes:
        """What one token adds to a text, which may be part of a character."""
        text = self.decode_continuation([token], skip_special_tokens=False)
        return _raw_bytes(self.backend.id_to_token(token)) if REPLACEMENT in text else text.encode()


def _raw_bytes(piece: str) -> bytes:
    if fallback := re.fullmatch(r"<0x([0-9A-Fa-f]{2})>", piece):
        return bytes.fromhex(fallback[1])
    return bytes(_BYTE_OF[char] for char in piece) if set(piece) <= _BYTE_OF.keys() else piece.encode()


def _load_backend(path: Path, config: _Config) -> Any:
    text = read_text(path)
    try:
        backend = tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # the library raises nothing narrower
        raise StartupError(f"cannot read {path}: {error}") from None
    # Settings left over from training would cut or pad prompts silently.
    backend.no_truncation()
    backend.no_padding()
    added = sorted(config.added_tokens_decoder.items(), key=lambda item: (len(item[0]), item[0]))
    missing = [token for _, token in added if backend.token_to_id(token.content) is None]
    backend.add_tokens([tokenizers.AddedToken(**structs.asdict(token)) for token in missing])
    return backend


def _special_tokens(folder: Path) -> dict[str, str]:
    """`bos_token`, `eos_token` and the like, which templates refer to."""
    found = {}
    for file in ("special_tokens_map.json", "tokenizer_config.json"):
        for key, value in read_json(folder / file, dict[str, Any]).items():
            content = value.get("content") if isinstance(value, dict) else value
            if key.endswith("_token") and isinstance(content, str):
                found[key] = content
    return found


def _template_sources(folder: Path, config: _Config, override: str | None) -> dict[str, str]:
    if override is not None:
        is_path = override.strip() and not re.search(r"\{[{%]", override)
        source = read_text(Path(override).expanduser()) if is_path else override
        if not source.strip():
            raise StartupError(f"the option 'chat_template' is empty, or names an empty file: {override!r}")
        return {"default": source}
    if (folder / "chat_template.jinja").exists():
        return {"default": read_text(folder / "chat_template.jinja")}
    if isinstance(config.chat_template, list):
        return {entry.name: entry.template for entry in config.chat_template}
    return {} if config.chat_template is None else {"default": config.chat_template}
