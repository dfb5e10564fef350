"""Logprobs in the shapes that OpenAI's two endpoints give them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec
from msgspec import Raw, Struct

from ekiden.core.messages import Scored
from ekiden.front.text.detokenizer import Detokenizer
from ekiden.front.text.tokenizer import Tokenizer

_LOWEST = -9999.0  # OpenAI's stand-in for minus infinity, which JSON cannot hold


class _Spelling(NamedTuple):
    label: str  # the token's text; for one that has none of its own, a name that tells it from the others
    octets: Raw  # its bytes, as a JSON list


class Spellings(dict[int, _Spelling]):
    """By token, each worked out when it is first asked for."""

    def __init__(self, tokenizer: Tokenizer | None) -> None:
        self.tokenizer = tokenizer

    def __missing__(self, token: int) -> _Spelling:
        raw = self.tokenizer.token_bytes(token) if self.tokenizer else b""
        try:
            label = raw.decode() or f"token_id:{token}"
        except UnicodeDecodeError:
            label = "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)
        self[token] = _Spelling(label, Raw(msgspec.json.encode(list(raw) if self.tokenizer else None)))
        return self[token]


class _Entry(Struct, gc=False, omit_defaults=True):
    token: str
    logprob: float
    bytes: Raw
    top_logprobs: "list[_Entry] | None" = None


def chat_logprobs(spellings: Spellings, tokens: list[int], scores: list[Scored]) -> dict[str, Any]:
    def entry(token: int, logprob: float, top: list[_Entry] | None = None) -> _Entry:
        label, octets = spellings[token]
        return _Entry(label, _finite(logprob), octets, top)

    content = [
        entry(token, scored.logprob, list(map(entry, scored.top_tokens, scored.top_logprobs)))
        for token, scored in zip(tokens, scores, strict=True)
    ]
    return {"content": content}


def prompt_logprobs(spellings: Spellings, prompt: list[int], scores: list[Scored], top: int) -> list[Any]:
    """The field of that name: for each token of the prompt but the first, a map from token id to its score."""
    positions: list[Any] = [None]
    for token, scored in zip(prompt[1:], scores, strict=False):
        ranked = [*zip(scored.top_tokens, scored.top_logprobs, range(1, top + 1), strict=False)]
        if token not in scored.top_tokens[:top]:
            ranked.append((token, scored.logprob, scored.rank))
        positions.append(
            {
                id: {"logprob": _finite(logprob), "rank": rank, "decoded_token": spellings[id].label}
                for id, logprob, rank in ranked
            }
        )
    return positions


class CompletionLogprobs:
    """Those of one choice, whose text offsets run on from chunk to chunk."""

    def __init__(self, spellings: Spellings, top: int, skip_special_tokens: bool) -> None:
        self._spellings, self._tokenizer, self._top = spellings, spellings.tokenizer, top
        self._detokenizer = Detokenizer(self._tokenizer, skip_special_tokens) if self._tokenizer else None
        self._offset = 0
        self._columns = _empty_columns()

    def add_prompt(self, text: str, tokens: list[int], scores: list[Scored]) -> None:
        detokenizer = Detokenizer(self._tokenizer, skip_special_tokens=False) if self._tokenizer else None
        offsets = self._offsets(detokenizer, tokens)
        # What the tokenizer put before the text, such as a BOS token, takes no room in it.
        excess = max(0, self._offset - len(text))
        self._add(tokens, [None, *scores], [max(0, offset - excess) for offset in offsets])
        self._offset = len(text)

    def add_output(self, tokens: list[int], scores: list[Scored]) -> None:
        self._add(tokens, scores, self._offsets(self._detokenizer, tokens))

    def take(self) -> dict[str, list[Any]]:
        columns, self._columns = self._columns, _empty_columns()
        return columns

    def _offsets(self, detokenizer: Detokenizer | None, tokens: list[int]) -> list[int]:
        offsets = []
        for token in tokens:
            offsets.append(self._offset)
            self._offset += len(detokenizer.step(token)) if detokenizer else 0
        return offsets

    def _add(self, tokens: list[int], scores: Sequence[Scored | None], offsets: list[int]) -> None:
        self._columns["text_offset"] += offsets
        for token, scored in zip(tokens, scores, strict=True):
            self._columns["tokens"].append(self._spellings[token].label)
            self._columns["token_logprobs"].append(_finite(scored.logprob) if scored else None)
            self._columns["top_logprobs"].append(self._likeliest(token, scored) if scored else None)

    def _likeliest(self, token: int, scored: Scored) -> dict[str, float]:
        top = zip(scored.top_tokens[: self._top], scored.top_logprobs, strict=False)
        return {self._spellings[id].label: _finite(logprob) for id, logprob in (*top, (token, scored.logprob))}


def _empty_columns() -> dict[str, list[Any]]:
    return {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}


def _finite(logprob: float) -> float:
    return logprob if logprob > _LOWEST else _LOWEST
