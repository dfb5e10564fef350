"""The pool of KV pages, and the index of what they hold.

A page is in exactly one state: free, held (by one or more sequences), or idle (published, held by none, and evicted
oldest first). A published page's tokens never change.
"""

from array import array
from bisect import bisect_left, insort
from collections import Counter, OrderedDict
from collections.abc import Sequence
from hashlib import blake2b, sha256
from typing import NamedTuple

TOKEN_BYTES = 4


class Block(NamedTuple):
    """Up to one page of tokens, after the history that `parent` stands for, in one group of layers."""

    parent: bytes
    tokens: bytes
    group: int = 0

    def digest(self) -> bytes:
        return chain_digest(self.parent, self.tokens)


def chain_digest(parent: bytes, tokens: bytes) -> bytes:
    return sha256(parent + tokens).digest()


def root_digest(cache_salt: str) -> bytes:
    # Another function than the blocks', so that no salt can pose as a history.
    return blake2b(cache_salt.encode(), digest_size=32).digest()


def short_key(digest: bytes) -> int:
    """A block's name for routing, where a collision costs only a poor choice."""
    return int.from_bytes(digest[:8])


def block_keys(tokens: Sequence[int], cache_salt: str, block_size: int) -> list[int]:
    """The short key of each whole block."""
    raw, size, digest, keys = array("i", tokens).tobytes(), block_size * TOKEN_BYTES, root_digest(cache_salt), []
    for end in range(size, len(raw) + 1, size):
        digest = chain_digest(digest, raw[end - size : end])
        keys.append(short_key(digest))
    return keys


class PagePool:
    def __init__(self, size: int) -> None:
        self.size = size
        self.holders = [0] * size
        self.held_by_group: Counter[int] = Counter()
        self._groups = [0] * size
        # A stack, so that memory which was never used stays untouched for as long as possible.
        self._free = list(reversed(range(size)))
        self._idle: OrderedDict[int, None] = OrderedDict()
        # For the tiers: the idle pages that they have yet to look at, oldest first, and the copies that are still good.
        self.unsaved: OrderedDict[int, None] = OrderedDict()
        self.saving: dict[int, bytes] = {}
        self.published: dict[Block, int] = {}
        self.changes: dict[Block, bool] | None = None  # whether each is published now; kept only if someone asks
        self._blocks: dict[int, Block] = {}
        self._children: dict[tuple[bytes, int], list[bytes]] = {}  # sorted: the best partial match is a neighbour

    @property
    def available(self) -> int:
        return len(self._free) + len(self._idle)

    @property
    def spare(self) -> int:
        """The available pages that no tier still wants."""
        return self.available - len(self.unsaved) - len(self.saving)

    def is_published(self, page: int) -> bool:
        return page in self._blocks

    def next_unsaved(self) -> tuple[int, Block]:
        page, _ = self.unsaved.popitem(last=False)
        return page, self._blocks[page]

    def find_partial(self, block: Block) -> tuple[int, int]:
        """The page that starts with the most of the block's tokens, and how many. The page means nothing at 0."""
        children = self._children.get((block.parent, block.group), [])
        at = bisect_left(children, block.tokens)
        matches = [
            (_common_tokens(tokens, block.tokens), self.published[block._replace(tokens=tokens)])
            for tokens in children[max(at - 1, 0) : at + 1]
        ]
        length, page = max(matches, default=(0, 0))
        return page, length

    def allocate(self, group: int) -> int:
        if not self._free:
            self.forget(next(iter(self._idle)))
        page = self._free.pop()
        self.holders[page], self._groups[page] = 1, group
        self.held_by_group[group] += 1
        return page

    def hold(self, page: int) -> None:
        if not self.holders[page]:
            self._wake(page)
            self.held_by_group[self._groups[page]] += 1
        self.holders[page] += 1

    def release(self, page: int) -> None:
        self.holders[page] -= 1
        if self.holders[page]:
            return
        self.held_by_group[self._groups[page]] -= 1
        if page in self._blocks:
            self._idle[page] = self.unsaved[page] = None
        else:
            self._free.append(page)

    def touch(self, block: Block) -> None:
        """Count the block as just used."""
        if (page := self.published.get(block)) is not None and page in self._idle:
            self._wake(page)
            self._idle[page] = self.unsaved[page] = None

    def publish(self, page: int, block: Block) -> None:
        """Offer a held page for reuse, unless another has the same block."""
        if block not in self.published:
            self.published[block] = page
            self._blocks[page] = block
            insort(self._children.setdefault((block.parent, block.group), []), block.tokens)
            self._note(block, True)

    def forget(self, page: int) -> None:
        """Take a page out of the index, if it is there."""
        block = self._blocks.pop(page, None)
        if block is None:
            return
        del self.published[block]
        self._note(block, False)
        self.saving.pop(page, None)
        siblings = self._children[block.parent, block.group]
        del siblings[bisect_left(siblings, block.tokens)]
        if not siblings:
            del self._children[block.parent, block.group]
        if page in self._idle:
            self._wake(page)
            self._free.append(page)

    def _wake(self, page: int) -> None:
        del self._idle[page]
        self.unsaved.pop(page, None)

    def _note(self, block: Block, published: bool) -> None:
        if self.changes is not None:
            self.changes[block] = published


def _common_tokens(a: bytes, b: bytes) -> int:
    size = min(len(a), len(b))
    differing_bits = (int.from_bytes(a[:size]) ^ int.from_bytes(b[:size])).bit_length()
    return (8 * size - differing_bits) // (8 * TOKEN_BYTES)
