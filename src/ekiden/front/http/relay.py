"""TensorRT-LLM's `disaggregated_params`, by which a client or a proxy takes a request from one member to another.

The first request only warms a cache. The second is an ordinary request that is told where to fetch from.
"""

import base64
import hashlib
from collections.abc import Callable
from functools import partial

import msgspec
from msgspec import Struct, structs

from ekiden.core.cluster_config import Address
from ekiden.core.errors import RequestError
from ekiden.core.messages import FetchOrder, Peer, Submit
from ekiden.front.choice import Choice
from ekiden.front.front import Front
from ekiden.front.http.bodies import DisaggregatedParams
from ekiden.front.http.replies import Json, Reply
from ekiden.front.params import SamplingParams
from ekiden.front.seal import ForgedError, Sealer

PARAM = "disaggregated_params"


class _Baton(Struct):
    """The opaque state. It is sealed, so a client cannot choose what a worker dials."""

    peer: Peer
    seed: int
    prompt_digest: str
    cached_tokens: int  # what the first half computed is in a cache now, but is no reuse


class Relay:
    def __init__(self, front: Front, sealer: Sealer, own_host: Callable[[], str]) -> None:
        self._front, self._sealer, self._own_host = front, sealer, own_host

    def seed(self, asked: DisaggregatedParams, params: SamplingParams) -> SamplingParams:
        """Both halves must draw the same first token."""
        if asked.request_type != "generation_only" or params.seed is not None:
            return params
        return structs.replace(params, seed=self._open(asked).seed)

    def arrange(self, asked: DisaggregatedParams, reply: Reply) -> None:
        """Make one half of a reply that has not been submitted."""
        first = reply.choices[0]
        if len(reply.choices) > first.params.n:
            raise RequestError(f"'{PARAM}' takes one prompt at a time", PARAM)
        if asked.request_type == "generation_only":
            baton = self._open(asked)
            if baton.prompt_digest != _digest(first.submit):
                raise RequestError(f"'{PARAM}' were made for another prompt or cache_salt", PARAM)
            for choice in reply.choices:
                choice.submit.fetch = FetchOrder(baton.peer)
            reply.most_cached_tokens = baton.cached_tokens
            return
        if reply.delivery.stream:
            raise RequestError("a 'context_only' request cannot be streamed", "stream")
        for submit in (choice.submit for choice in reply.choices):
            most, least = min(submit.sampling.max_tokens, 1), min(submit.sampling.min_tokens, 1)
            submit.sampling = structs.replace(submit.sampling, max_tokens=most, min_tokens=least)
        reply.amend = partial(self._hand_over, reply.choices)

    def _hand_over(self, choices: list[Choice], whole: Json) -> None:
        submit, [worker] = choices[0].submit, self._front.limits
        peer = Peer(worker.id, f"tcp://{Address(self._own_host(), worker.tcp_port)}")
        baton = _Baton(peer, submit.sampling.seed, _digest(submit), choices[0].started.cached_tokens)
        state = base64.b64encode(self._sealer.seal(baton)).decode()
        whole["prompt_token_ids"] = submit.tokens
        for choice, entry in zip(choices, whole["choices"], strict=True):
            entry[PARAM] = {
                "request_type": "context_only",
                "first_gen_tokens": choice.tokens,
                "ctx_request_id": submit.id,
                "encoded_opaque_state": state,
                "draft_tokens": None,
            }

    def _open(self, asked: DisaggregatedParams) -> _Baton:
        try:
            return self._sealer.open(base64.b64decode(asked.encoded_opaque_state or "", validate=True), _Baton)
        except (ForgedError, ValueError):
            problem = "needs the 'encoded_opaque_state' of a 'context_only' reply from this cluster"
            raise RequestError(f"a 'generation_only' request {problem}", PARAM) from None


def _digest(submit: Submit) -> str:
    return hashlib.sha256(msgspec.json.encode([submit.cache_salt, submit.tokens])).hexdigest()
