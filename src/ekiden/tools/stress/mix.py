"""The requests of a stress test. Each is a function of the seed, its number and the server's limits."""

from collections.abc import Callable
from random import Random
from typing import Any, NamedTuple

from ekiden.core.errors import EkidenError
from ekiden.tools.stress.schemas import choose_schema

Body = dict[str, Any]

MAX_OUTPUT_TOKENS = 64
LONG_TOKENS = 4096
PREFIXES = 4
_MIN_TOKENS = 32
_LETTERS = "abcdefghijklmnopqrstuvwxyz     "


class Limits(NamedTuple):
    vocab_size: int
    tokens_per_block: int
    max_tokens: int  # of a prompt that every worker takes
    template_tokens: int | None  # what the chat template adds to one message; None if there is no chat
    has_tokenizer: bool


class Request(NamedTuple):
    number: int
    kind: str
    path: str
    body: Body
    # When a cancelled one hangs up: after this share of the time that a reply takes, or else at its first chunk.
    patience: float | None = None

    @property
    def schema(self) -> dict[str, Any] | None:
        return self.body["response_format"]["json_schema"]["schema"] if "response_format" in self.body else None

    def __str__(self) -> str:
        return f"request {self.number} ({self.kind}, {'streamed' if self.body['stream'] else 'whole'}, {self.path})"


class Mix:
    def __init__(self, seed: int, limits: Limits, max_output_tokens: int = MAX_OUTPUT_TOKENS) -> None:
        self._seed, self._limits = seed, limits
        # A reply is also checked as a prompt, padded to whole blocks and one token.
        total = (limits.max_tokens - 1) // limits.tokens_per_block * limits.tokens_per_block
        if total < _MIN_TOKENS:
            raise EkidenError(f"the server takes prompts of {limits.max_tokens} tokens, too few for a stress test")
        self._max_output = min(max_output_tokens, total // 4)
        self._long = min(LONG_TOKENS, total - self._max_output)
        self._short = min(4 * limits.tokens_per_block, self._long // 2)
        random = Random(f"{seed} prefixes")
        self._prefixes = [self._tokens(random, self._long // 4, self._long // 2) for _ in range(PREFIXES)]

    def request(self, number: int) -> Request:
        random = Random(f"{self._seed} {number}")
        kind = self.kind(number)
        body: Body = {"max_tokens": random.randint(1, self._max_output), "stream": random.random() < 0.5, "n": 1}
        # Penalties and cuts are set, or they would come from the model's defaults.
        body |= {"temperature": 0, "top_k": 0, "top_p": 1, "repetition_penalty": 1}
        body |= {"ignore_eos": True, "return_token_ids": True, **KINDS[kind](self, random)}
        if random.random() < 0.25:
            ask_for_logprobs(body, top=random.randint(0, 3))
        at_first_chunk = body["stream"] and random.random() < 0.5
        patience = random.random() ** 3 if kind == "cancelled" and not at_first_chunk else None
        return Request(
            number, kind, "/v1/chat/completions" if "messages" in body else "/v1/completions", body, patience
        )

    def kind(self, number: int) -> str:
        """Each round of requests has the kinds in a new order, so that a short run holds them all too."""
        round, place = divmod(number, len(ROUND))
        kind = Random(f"{self._seed} round {round}").sample(ROUND, len(ROUND))[place]
        return "sampled" if kind == "structured" and not self._limits.has_tokenizer else kind

    def _greedy(self, random: Random) -> Body:
        added = self._limits.template_tokens
        if added is not None and added < self._short and random.random() < 0.5:
            # A character is at most one token.
            text = "".join(random.choices(_LETTERS, k=random.randint(1, self._short - added)))
            return {"messages": [{"role": "user", "content": text}]}
        return {"prompt": self._tokens(random, 1, self._short)}

    def _sampled(self, random: Random) -> Body:
        return self._greedy(random) | _sampling(random)

    def _structured(self, random: Random) -> Body:
        format = {"type": "json_schema", "json_schema": {"name": "reply", "schema": choose_schema(random)}}
        ending = {"max_tokens": self._max_output, "ignore_eos": random.random() < 0.5}
        return self._sampled(random) | ending | {"response_format": format}

    def _long_prompt(self, random: Random) -> Body:
        return {"prompt": self._tokens(random, self._long // 4, self._long)}

    def _shared_prefix(self, random: Random) -> Body:
        prefix = random.choice(self._prefixes)
        prompt = prefix[: random.randint(len(prefix) // 2, len(prefix))] + self._tokens(random, 1, self._short)
        return {"prompt": prompt} | (_sampling(random) if random.random() < 0.5 else {})

    def _cancelled(self, random: Random) -> Body:
        first = Mix._structured if self._limits.has_tokenizer and random.random() < 0.5 else Mix._sampled
        like = random.choice([first, Mix._long_prompt, Mix._shared_prefix])
        return like(self, random) | {"max_tokens": self._max_output}

    def _tokens(self, random: Random, least: int, most: int) -> list[int]:
        return random.choices(range(self._limits.vocab_size), k=random.randint(least, most))


# A kind of request is a function that gives its own fields, and one or more places in a round.
KINDS: dict[str, Callable[[Mix, Random], Body]] = {
    "greedy": Mix._greedy,
    "sampled": Mix._sampled,
    "structured": Mix._structured,
    "long": Mix._long_prompt,
    "shared prefix": Mix._shared_prefix,
    "cancelled": Mix._cancelled,
}
ROUND = ["greedy"] * 2 + ["sampled"] * 2 + ["structured", "long"] + ["shared prefix"] * 2 + ["cancelled"] * 2


def ask_for_logprobs(body: Body, top: int) -> None:
    body |= {"logprobs": True, "top_logprobs": top} if "messages" in body else {"logprobs": top}


def _sampling(random: Random) -> Body:
    fields = {"temperature": random.uniform(0.5, 1.5), "seed": random.getrandbits(63), "n": random.choice([1, 1, 1, 3])}
    extras = {"top_k": 40, "top_p": 0.9, "min_p": 0.02, "repetition_penalty": 1.2, "frequency_penalty": 0.5}
    return fields | {name: value for name, value in extras.items() if random.random() < 0.25}
