"""What a reader and an owner say to each other, and what their machines ask of the worker around them."""

from typing import NamedTuple

from msgspec import Struct

from ekiden.core.messages import Peer, Scored, Submit

# Changes with these messages, and with what any back end keeps in a page.
PROTOCOL = "2"

# (incarnation, counter), never reused. The reader mints a fetch's, and the owner a lease's.
Id = tuple[str, int]
# Whatever must be equal on two workers for a page to mean the same on both, by the name that the log gives it.
Likeness = dict[str, str]


class Ask(Struct, tag=True):
    """Lend the blocks from `first_block` on. The request's tokens are whole blocks and then one more, which is
    not computed: prompt logprobs need it as their last target."""

    fetch: Id
    owner: str
    likeness: Likeness
    request: Submit
    first_block: int
    patient: bool  # whether to queue behind the owner's own work; if not, the reader would sooner compute


class Offer(Struct, tag=True):
    """These blocks are written. An offer of none only says that the owner is still at work."""

    fetch: Id
    lease: Id
    first_block: int
    end_block: int
    pages: list[int]  # for `KvCache.cells` of those blocks
    source: bytes  # how a transport reaches the pages
    reused_tokens: int
    prompt_scores: list[Scored]


class Release(Struct, tag=True):
    """Every rank has copied every page."""

    fetch: Id
    lease: Id


class Abandon(Struct, tag=True):
    fetch: Id


class Verdict(Struct, tag=True):
    """Whether the lease held from its first offer until its release. Unasked, it refuses or revokes."""

    fetch: Id
    lease: Id | None
    held: bool
    reason: str = ""
    unlike: bool = False  # the two workers can never exchange pages


ReaderMessage = Ask | Release | Abandon
OwnerMessage = Offer | Verdict
# One offer's copy, which each rank makes for its own share of the pages.
Ticket = tuple[Id, int]


class TellOwner(NamedTuple):
    owner: Peer
    message: ReaderMessage


class TellReader(NamedTuple):
    client: bytes
    message: OwnerMessage


class StartRead(Struct, tag=True):
    """Each rank reports the end of the read exactly once, when no byte of it can land any more."""

    ticket: Ticket
    owner: Peer
    source: bytes
    pairs: list[tuple[int, int]]  # (the owner's page, ours)
    groups: list[int]  # of each pair


class AbortRead(Struct, tag=True):
    ticket: Ticket


class Warn(NamedTuple):
    message: str


class Exit(NamedTuple):
    """Only the end of the process can take back the pages that a transport will not let go of."""

    reason: str


Action = TellOwner | TellReader | StartRead | AbortRead | Warn | Exit


class Identity(NamedTuple):
    """A worker as its peers know it."""

    id: str
    likeness: Likeness
    source: bytes
    ranks: int = 1  # that each copy a part of every page
    # Pools of one worker share its id, so they take turns at the numbers.
    pool: int = 0
    pools: int = 1
