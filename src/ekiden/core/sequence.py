"""A request as its worker sees it."""

from array import array
from dataclasses import dataclass, field
from enum import Enum, auto

from ekiden.core.messages import Sampling
from ekiden.core.pages import Block


class State(Enum):
    """Only a waiting sequence holds nothing. A preempted or ended one keeps its pages while a step is in flight."""

    WAITING = auto()
    RUNNING = auto()
    PREEMPTED = auto()
    ENDED = auto()


@dataclass(slots=True, eq=False)
class Sequence:
    client: bytes
    id: int
    tokens: "array[int]"  # the prompt, then the output so far
    prompt_len: int
    max_len: int
    sampling: Sampling
    order: tuple[float, int]  # lowest runs first: minus the priority, then arrival
    root: bytes
    arrived_sec: float

    state: State = State.WAITING
    computed: int = 0  # tokens whose KV is confirmed
    scheduled: int = 0  # the same, counting steps in flight
    scored: int = 0  # prompt positions whose logprobs are taken care of
    slot: int = -1
    pages: list[int] = field(default_factory=list)
    blocks: list[Block] = field(default_factory=list)  # whole blocks of `tokens`, as far as they were needed
    published: int = 0  # leading pages offered for reuse
    poisoned: bool = False  # a step gave NaN, so its pages are not to be trusted

    admitted_sec: float | None = None
    cached_tokens: int = 0
    started: bool = False

    @property
    def in_flight(self) -> bool:
        return self.scheduled > self.computed

    @property
    def cacheable(self) -> int:
        # A cancelled sequence never learns the token that its last step was fed.
        return min(self.computed, len(self.tokens))

    @property
    def wants_prompt_scores(self) -> bool:
        return self.sampling.prompt_logprobs is not None and self.scored < self.prompt_len - 1
