"""A request as its worker sees it."""

from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from ekiden.core.handoff.messages import Id
from ekiden.core.messages import FetchOrder, Sampling
from ekiden.core.pages import Block


class State(Enum):
    """Only a waiting sequence holds nothing. A preempted or ended one keeps its pages while they may be written."""

    WAITING = auto()
    RUNNING = auto()
    PREEMPTED = auto()
    ENDED = auto()


class Guess(NamedTuple):
    """The latest tokens expected from a sequence's own history, kept to see whether they come true."""

    position: int
    matched: int  # the length of the repeat that they follow
    tokens: list[int]


@dataclass(slots=True)
class Run:
    """A sequence's pages in one group of layers, for consecutive blocks."""

    first: int
    pages: list[int]

    @property
    def end(self) -> int:
        return self.first + len(self.pages)

    def __getitem__(self, block: int) -> int:
        return self.pages[block - self.first]

    def numbered(self) -> Iterator[tuple[int, int]]:
        return enumerate(self.pages, self.first)

    def cut_before(self, block: int) -> list[int]:
        passed = self.pages[: max(block - self.first, 0)]
        del self.pages[: len(passed)]
        self.first += len(passed)
        return passed

    def cut_from(self, block: int) -> list[int]:
        surplus = self.pages[block - self.first :]
        del self.pages[block - self.first :]
        return surplus


@dataclass(slots=True, eq=False)
class Sequence:
    client: bytes
    id: int
    tokens: "array[int]"  # the prompt, then the output so far
    prompt_len: int
    max_len: int
    sampling: Sampling
    order: tuple[float, int]  # lowest runs first: minus the priority, then arrival
    cache_salt: str
    arrived_sec: float

    fetch_order: FetchOrder | None = None
    filled_by: Id | None = None  # the fetch or the load from a tier that is writing to its pages
    lent_for: Id | None = None  # the peer's fetch that it exists to serve

    state: State = State.WAITING
    computed: int = 0  # tokens whose KV is confirmed
    scheduled: int = 0  # the same, counting steps in flight
    scored: int = 0  # prompt positions whose logprobs are taken care of
    slot: int = -1
    begun: bool = False  # the runner has been told of its slot and pages
    runs: list[Run] = field(default_factory=list)  # by group
    room: int = 0  # the end of the positions that have pages, once it has begun
    blocks: list[Block] = field(default_factory=list)  # whole blocks of `tokens`, as far as they were needed
    awaited_block: int | None = None  # the index of one that it waits for another sequence to compute
    sealed: int = 0  # leading blocks that will not be written again
    unsettled: int = 0  # computed tokens whose entries a drafter has yet to write
    copy_sources: list[int] = field(default_factory=list)  # pages held until the step that copies them is done
    poisoned: bool = False  # a step gave NaN, so its pages are not to be trusted
    guess: Guess | None = None
    may_draft: bool = True

    resumed: bool = False
    started: bool = False
    admitted_sec: float = 0.0
    transfer_sec: float = 0.0
    cached_tokens: int = 0

    @property
    def pages(self) -> list[int]:
        return [page for run in self.runs for page in run.pages]

    @property
    def in_flight(self) -> bool:
        """Whether a step or a copy may still write to its pages."""
        return self.scheduled > self.computed or self.filled_by is not None

    @property
    def goal(self) -> int:
        """The known tokens that need KV. A lease's last token is only there to be scored."""
        return len(self.tokens) - (self.lent_for is not None)

    @property
    def cacheable(self) -> int:
        # A cancelled sequence never learns the token that its last step was fed.
        return min(self.computed - self.unsettled, len(self.tokens))

    @property
    def wants_prompt_scores(self) -> bool:
        return self.sampling.prompt_logprobs is not None and self.scored < self.prompt_len - 1
