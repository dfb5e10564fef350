"""Which pages a sequence holds: finding its prefix, growing, publishing and letting go."""

from collections.abc import Iterable
from typing import NamedTuple

from ekiden.core.config import KvCacheConfig
from ekiden.core.messages import CacheChanges
from ekiden.core.pages import TOKEN_BYTES, Block, PagePool, root_digest, short_key
from ekiden.core.plan import Plan
from ekiden.core.sequence import Sequence

# Room for output that a sequence takes at admission. With none, a full pool would admit work only to preempt it.
OUTPUT_RESERVE_BLOCKS = 4


class Claim(NamedTuple):
    """What admitting a sequence now would take."""

    hits: list[int]  # published pages that start it
    fresh: int  # pages to allocate
    cost: int  # by how much the pool's available pages would fall


class KvCache:
    def __init__(self, config: KvCacheConfig, pages: int) -> None:
        self.pool = PagePool(pages)
        self.block_size = config.tokens_per_block
        self._config = config
        self._computing: dict[Block, Sequence] = {}
        self._version = 0

    def follow(self) -> tuple[int, list[int]]:
        """The version and the keys of the cached blocks. From now on `take_changes` tells what becomes of them."""
        self.pool.changes = self.pool.changes or {}
        return self._version, self._keys(self.pool.published)

    def take_changes(self) -> CacheChanges | None:
        changes = self.pool.changes
        if not changes:
            return None
        self.pool.changes, self._version = {}, self._version + 1
        stored, removed = (self._keys(block for block in changes if changes[block] is kept) for kept in (True, False))
        return CacheChanges(self._version, stored, removed)

    def claim(self, sequence: Sequence) -> Claim | None:
        """None if the sequence does better to wait: another is computing its next block."""
        if sequence.awaited_block is not None and self._worth_waiting(sequence, sequence.awaited_block):
            return None
        hits, sequence.awaited_block = [], None
        for index in range(self._reusable(sequence) // self.block_size):
            if (page := self.pool.find(self._whole_block(sequence, index))) is not None:
                hits.append(page)
            elif self._worth_waiting(sequence, index):
                sequence.awaited_block = index
                return None
            else:
                break
        known = sequence.goal
        room = max(known, min(sequence.max_len - 1, known + OUTPUT_RESERVE_BLOCKS * self.block_size))
        fresh = -(-room // self.block_size) - len(hits)
        return Claim(hits, fresh, fresh + sum(not self.pool.holders[page] for page in hits))

    def attach(self, sequence: Sequence, claim: Claim) -> None:
        """Give a sequence its pages, and move its counters past the whole blocks that they already hold."""
        for page in claim.hits:
            self.pool.hold(page)
        sequence.pages = claim.hits + [self.pool.allocate() for _ in range(claim.fresh)]
        sequence.published = len(claim.hits)
        sequence.computed = sequence.scheduled = sequence.published * self.block_size
        if self._config.enable_block_reuse:
            for index in range(sequence.published, len(sequence.tokens) // self.block_size):
                self._computing.setdefault(self._whole_block(sequence, index), sequence)

    def begin(self, sequence: Sequence, plan: Plan) -> None:
        """Tell the runner of the pages, and start the next one from a copy if part of its block is cached."""
        plan.table_writes += [(0, sequence.slot, index, page) for index, page in enumerate(sequence.pages)]
        index = sequence.computed // self.block_size
        source, matching = self._find_partial(sequence, index)
        if matching:
            # Held, or a transport could be filling it for someone else by the time the device gets to the copy.
            self.pool.hold(source)
            sequence.copy_source = source
            plan.page_copies.append((source, sequence.pages[index]))
            sequence.computed = sequence.scheduled = sequence.computed + matching

    def end_copy(self, sequence: Sequence) -> None:
        if sequence.copy_source is not None:
            self.pool.release(sequence.copy_source)
            sequence.copy_source = None

    def grow(self, sequence: Sequence, plan: Plan) -> None:
        sequence.pages.append(self.pool.allocate())
        plan.table_writes.append((0, sequence.slot, len(sequence.pages) - 1, sequence.pages[-1]))

    def publish(self, sequence: Sequence) -> None:
        """Offer the blocks that are now whole and confirmed."""
        if not self._config.enable_block_reuse or sequence.poisoned:
            return
        for index in range(sequence.published, sequence.cacheable // self.block_size):
            block = self._whole_block(sequence, index)
            self.pool.publish(sequence.pages[index], block)
            self._computing.pop(block, None)
            sequence.published = index + 1

    def distrust(self, sequence: Sequence) -> None:
        """Keep a sequence's pages from everyone else: any of them may be where its NaN came from."""
        sequence.poisoned = True
        for page in sequence.pages:
            self.pool.forget(page)

    def exclusive_pages(self, sequence: Sequence) -> int:
        return sum(self.pool.holders[page] == 1 for page in sequence.pages)

    def detach(self, sequence: Sequence) -> None:
        """Let go of a sequence with no step in flight. What it computed stays cached."""
        for block in sequence.blocks[sequence.published :]:
            if self._computing.get(block) is sequence:
                del self._computing[block]
        keep_tail = self._config.enable_block_reuse and self._config.enable_partial_reuse and not sequence.poisoned
        if keep_tail and sequence.cacheable % self.block_size:
            tail = self._block(sequence, sequence.published, sequence.cacheable)
            self.pool.publish(sequence.pages[sequence.published], tail)
        # Last page first, so that eviction eats a history from its end.
        for index, page in reversed(list(enumerate(sequence.pages))):
            self.pool.release(page)
            if index < sequence.published:
                self.pool.touch(sequence.blocks[index])  # another page may be the one that was published for it
        sequence.pages = []
        sequence.computed = sequence.scheduled = sequence.published = 0

    def _worth_waiting(self, sequence: Sequence, index: int) -> bool:
        leader = self._computing.get(sequence.blocks[index])
        if leader is None or leader.order[0] > sequence.order[0]:  # a lower priority may get no turn
            return False
        if leader.filled_by is None:
            return True
        # A lease never waits for a fetch, which might be waiting for the lease's reader. Others do if they share most
        # of it, as a fetch publishes nothing before its end.
        middle = (index + len(leader.blocks)) // 2
        shares_most = middle < len(sequence.tokens) // self.block_size
        return not sequence.lent_for and shares_most and self._whole_block(sequence, middle) == leader.blocks[middle]

    def _keys(self, blocks: Iterable[Block]) -> list[int]:
        return [short_key(block.digest()) for block in blocks if len(block.tokens) == self.block_size * TOKEN_BYTES]

    def _reusable(self, sequence: Sequence) -> int:
        """Pages hold no logits, so the positions whose logits are needed must be computed."""
        if not self._config.enable_block_reuse:
            return 0
        return sequence.scored if sequence.wants_prompt_scores else len(sequence.tokens) - 1

    def _find_partial(self, sequence: Sequence, index: int) -> tuple[int, int]:
        end = min(self._reusable(sequence), (index + 1) * self.block_size)
        if not self._config.enable_partial_reuse or end <= index * self.block_size:
            return 0, 0
        return self.pool.find_partial(self._block(sequence, index, end))

    def _whole_block(self, sequence: Sequence, index: int) -> Block:
        while (count := len(sequence.blocks)) <= index:
            sequence.blocks.append(self._block(sequence, count, (count + 1) * self.block_size))
        return sequence.blocks[index]

    def _block(self, sequence: Sequence, index: int, end: int) -> Block:
        parent = sequence.blocks[index - 1].digest() if index else root_digest(sequence.cache_salt)
        return Block(parent, sequence.tokens[index * self.block_size : end].tobytes())
