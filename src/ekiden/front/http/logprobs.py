"""Logprobs in the shapes that OpenAI's two endpoints give them."""

from collections.abc import Iterable, Sequence
from typing import Any

from ekiden.core.messages import Scored
from ekiden.front.text.detokenizer import Detokenizer
from ekiden.front.text.tokenizer import Tokenizer

_LOWEST = -9999.0  # OpenAI's stand-in for minus infinity, which JSON cannot hold


def chat_logprobs(tokenizer: Tokenizer | None, tokens: list[int], scores: list[Scored]) -> dict[str, Any]:
    def entry(token: int, logprob: float) -> dict[str, Any]:
        raw = list(tokenizer.token_bytes(token)) if tokenizer else None
        return {"token": _label(tokenizer, token), "logprob": _finite(logprob), "bytes": raw}

    content = [
        {**entry(token, scored.logprob), "top_logprobs": list(map(entry, scored.top_tokens, scored.top_logprobs))}
        for token, scored in zip(tokens, scores, strict=True)
    ]
    return {"content": content}


def prompt_logprobs(tokenizer: Tokenizer | None, prompt: list[int], scores: list[Scored], top: int) -> list[Any]:
    """The field of that name: for each token of the prompt but the first, a map from token id to its score."""
    positions: list[Any] = [None]
    for token, scored in zip(prompt[1:], scores, strict=False):
        ranked = [*zip(scored.top_tokens, scored.top_logprobs, range(1, top + 1), strict=False)]
        if token not in scored.top_tokens[:top]:
            ranked.append((token, scored.logprob, scored.rank))
        positions.append(
            {
                id: {"logprob": _finite(logprob), "rank": rank, "decoded_token": _label(tokenizer, id)}
                for id, logprob, rank in ranked
            }
        )
    return positions


class CompletionLogprobs:
    """Those of one choice, whose text offsets run on from chunk to chunk."""

    def __init__(self, tokenizer: Tokenizer | None, top: int, skip_special_tokens: bool) -> None:
        self._tokenizer, self._top = tokenizer, top
        self._detokenizer = Detokenizer(tokenizer, skip_special_tokens) if tokenizer else None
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
            self._columns["tokens"].append(_label(self._tokenizer, token))
            self._columns["token_logprobs"].append(_finite(scored.logprob) if scored else None)
            self._columns["top_logprobs"].append(self._likeliest(token, scored) if scored else None)

    def _likeliest(self, token: int, scored: Scored) -> dict[str, float]:
        top: Iterable[tuple[int, float]] = zip(scored.top_tokens[: self._top], scored.top_logprobs, strict=False)
        return {_label(self._tokenizer, id): _finite(logprob) for id, logprob in (*top, (token, scored.logprob))}


def _empty_columns() -> dict[str, list[Any]]:
    return {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}


def _label(tokenizer: Tokenizer | None, token: int) -> str:
    """A token's text; for one that has none of its own, a name that tells it from the others."""
    raw = tokenizer.token_bytes(token) if tokenizer else b""
    try:
        return raw.decode() or f"token_id:{token}"
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)


def _finite(logprob: float) -> float:
    return logprob if logprob > _LOWEST else _LOWEST
