"""The model's tokens as llguidance sees them, and grammars compiled against them."""

from pathlib import Path

import msgspec
from llguidance import LLExecutor, LLMatcher, LLParserLimits, LLTokenizer
from llguidance.numpy import fill_next_token_bitmask_par
from msgspec import Raw, Struct

from ekiden.core.errors import RequestError
from ekiden.core.messages import Launch
from ekiden.worker.kernels.ops import Ints

# llguidance's own limits bound the work of a mask. A verbose error would hold the whole grammar and output.
LIMITS = LLParserLimits(verbose_errors=False)
# A shared lexer grows with every output, so it serves only this many requests.
MAX_COPIES = 256
# On one thread, the masks of 32 requests take as long as a small model's step on a GPU.
MASK_THREADS = 4


class _Added(Struct):
    id: int
    special: bool = False


class _Model(Struct):
    vocab: dict[str, Raw] | list[Raw]


class _Config(Struct):
    eos_token_id: int | list[int] | None = None


class Vocabulary:
    """The model may have more tokens than the tokenizer, or fewer. Only those that both have can match a grammar."""

    def __init__(self, launch: Launch) -> None:
        if launch.tokenizer_file is None:
            raise ValueError("there is none")
        size = launch.spec.vocab_size
        parts = msgspec.json.decode(Path(launch.tokenizer_file).read_bytes(), type=dict[str, Raw])
        added = msgspec.json.decode(parts.get("added_tokens", b"[]"), type=list[_Added])
        self.eos = _choose_eos(Path(launch.folder), [one.id for one in added if one.special and one.id < size])
        text = msgspec.json.encode({**parts, "truncation": None, "padding": None}).decode()
        known = len(msgspec.json.decode(parts.get("model", b"{}"), type=_Model).vocab)
        most = max(size, known, *(one.id + 1 for one in added))
        self._tokenizer = LLTokenizer(text, n_vocab=most, eos_token=self.eos)
        self._threads = LLExecutor(MASK_THREADS)
        self._size, self.words = size, -(-most // 32)  # of the model, and of a mask
        self.has_surplus = most > size

    def is_text(self, token: int) -> bool:
        return token < self._tokenizer.vocab_size and not self._tokenizer.is_special_token(token)

    def compile(self, grammar: str) -> LLMatcher:
        """It may be in a state of error. Its first mask is computed too, as some faults show only then."""
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0, limits=LIMITS)
        matcher.compute_bitmask()
        return matcher

    def fill(self, masks: Ints, rows: list[tuple[LLMatcher, int]]) -> None:
        """Give each matcher's row a bit a token. That of `eos` is set where the grammar is met, and after an error."""
        fill_next_token_bitmask_par(self._threads, rows, masks)
        if self.has_surplus:
            last, bits = divmod(self._size, 32)
            masks[:, last] &= (1 << bits) - 1
            masks[:, last + 1 :] = 0


class Compiled:
    """A grammar at its start. Its copies share one lexer.

    So they take turns to compute masks, and all fail once one of them has taken the lexer past a limit.
    """

    def __init__(self, vocabulary: Vocabulary, grammar: str) -> None:
        self.vocabulary, self._grammar = vocabulary, grammar
        self._matcher, self._copies = vocabulary.compile(grammar), 0
        self.renewals = 0
        if self._matcher.is_error():
            raise RequestError(f"the grammar cannot be compiled: {explain(self._matcher)}")

    @property
    def is_worn(self) -> bool:
        return self._copies >= MAX_COPIES or self.renewals > 0

    def copy(self) -> LLMatcher:
        self._copies += 1
        return self._matcher.deep_copy()

    def renew(self) -> None:
        """Later copies get a new lexer."""
        self._matcher = self.vocabulary.compile(self._grammar)
        self.renewals += 1


def explain(matcher: LLMatcher) -> str:
    cause = matcher.get_error().removesuffix("<non-verbose/>").strip()
    return "no text can match it" if cause == "NoExtensionBias" else cause[:500]


def _choose_eos(folder: Path, special: list[int]) -> int:
    """Left to guess, llguidance falls back on token 0, which may be text."""
    if not special:
        raise ValueError("it has no special token to end the output with")
    named = msgspec.json.decode((folder / "config.json").read_bytes(), type=_Config).eos_token_id
    return next((token for token in (named if isinstance(named, list) else [named]) if token in special), special[0])
