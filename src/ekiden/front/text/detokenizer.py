"""Output tokens to text, a token at a time."""

from collections.abc import Iterable

from tokenizers.decoders import DecodeStream

from ekiden.front.text.tokenizer import REPLACEMENT, Tokenizer

# The stream decodes all its silent tokens again at each step, so an endless run of them would cost quadratic time.
_MAX_SILENT_TOKENS = 64


class Detokenizer:
    def __init__(self, tokenizer: Tokenizer, skip_special_tokens: bool, markers: Iterable[str] = ()) -> None:
        """The tokens of `markers` are never skipped."""
        self._markers = {tokenizer.added_tokens[text]: text for text in markers if text in tokenizer.added_tokens}
        self._tokenizer, self._skip_special_tokens = tokenizer, skip_special_tokens
        self._stream = DecodeStream(tokenizer.lead_in, skip_special_tokens)
        self._known = tokenizer.known_texts
        self._silent: list[int] = []  # the tokens since the last text, such as the first bytes of a character

    def step(self, token: int) -> str:
        """The text that this token completes."""
        if token in self._markers:
            return self.flush() + self._markers[token]
        if not self._silent and token in self._known:
            return self._known[token]
        try:
            text: str | None = self._stream.step(self._tokenizer.backend, token)
        except Exception:  # with byte fallback, a stray byte changes how the bytes before it decode
            self._silent.append(token)
            return self.flush()
        if text is None:
            self._silent.append(token)
            return self.flush() if len(self._silent) >= _MAX_SILENT_TOKENS else ""
        if self._silent:
            self._silent.clear()
        elif self._tokenizer.stands_alone(token):
            self._known[token] = text
        return text

    def flush(self) -> str:
        """Give up on the character in progress."""
        text = self._tokenizer.decode_continuation(self._silent, self._skip_special_tokens)
        self._stream = DecodeStream(self._tokenizer.lead_in, self._skip_special_tokens)
        self._silent.clear()
        return text

    def whole(self, tokens: list[int]) -> str:
        """The text of a whole output, equal to that of its steps and a flush."""
        text = self._tokenizer.decode_continuation(tokens, self._skip_special_tokens)
        # Only broken characters and markers can come out differently in one piece.
        if REPLACEMENT in text or not self._markers.keys().isdisjoint(tokens):
            return "".join(map(self.step, tokens)) + self.flush()
        return text
