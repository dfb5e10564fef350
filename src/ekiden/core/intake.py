"""From a request on the wire to a sequence."""

from array import array
from itertools import count
from typing import NamedTuple

from ekiden.core.layout import PageLayout, arrange_pages
from ekiden.core.messages import MAX_TOP_LOGPROBS, Submit
from ekiden.core.sequence import Sequence


class Limits(NamedTuple):
    vocab_size: int
    pages: int
    max_seq_len: int
    max_prompt_len: int
    layout: PageLayout = arrange_pages((None,))


class Intake:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._arrivals = count()

    def find_problem(self, request: Submit) -> str | None:
        """The front words its users' errors. These checks keep a faulty client from stalling or corrupting a worker."""
        limits, sampling = self._limits, request.sampling
        if not 1 <= request.prompt_len <= min(len(request.tokens), limits.max_prompt_len):
            return f"a prompt must have from 1 to {limits.max_prompt_len} tokens, not {request.prompt_len}"
        if len(request.tokens) > limits.max_seq_len:
            return f"a sequence can have at most {limits.max_seq_len} tokens, not {len(request.tokens)}"
        ids = [*request.tokens, *sampling.stop_token_ids, *(token for token, _ in sampling.logit_bias)]
        if min(ids) < 0 or max(ids) >= limits.vocab_size:
            return f"token ids must be from 0 to {limits.vocab_size - 1}"
        if not all(0 <= (top or 0) <= MAX_TOP_LOGPROBS for top in (sampling.logprobs, sampling.prompt_logprobs)):
            return f"logprobs must be from 0 to {MAX_TOP_LOGPROBS}"
        if not (0 <= request.priority <= 1 and 0 <= sampling.seed < 2**64):
            return "the priority must be from 0 to 1, and the seed from 0 to 2**64 - 1"
        return None

    def make_sequence(self, client: bytes, request: Submit, now_sec: float) -> Sequence:
        return Sequence(
            client=client,
            id=request.id,
            tokens=array("i", request.tokens),
            prompt_len=request.prompt_len,
            max_len=min(request.prompt_len + request.sampling.max_tokens, self._limits.max_seq_len),
            sampling=request.sampling,
            order=(-request.priority, next(self._arrivals)),
            cache_salt=request.cache_salt,
            arrived_sec=now_sec,
            fetch_order=request.fetch,
        )
