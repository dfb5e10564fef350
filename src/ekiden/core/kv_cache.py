"""Which pages a sequence holds: finding its prefix, growing, publishing and letting go.

In a group with an attention window, a sequence holds only the blocks that its next token can see, and a prefix is
cached if those are.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from ekiden.core.config import KvCacheConfig
from ekiden.core.layout import PageLayout, blocks_behind
from ekiden.core.messages import CacheChanges
from ekiden.core.pages import TOKEN_BYTES, Block, PagePool, root_digest, short_key
from ekiden.core.plan import Plan
from ekiden.core.sequence import Run, Sequence

# Room for output that a sequence takes at admission. With none, a full pool would admit work only to preempt it.
OUTPUT_RESERVE_BLOCKS = 4

Cell = tuple[int, int]  # (group, block): what one page holds for a sequence


class Claim(NamedTuple):
    """What admitting a sequence now would take."""

    blocks: int  # that are cached
    hits: list[list[int]]  # by group: the published pages that end there
    fresh: list[int]  # by group: how many pages to allocate
    cost: int  # by how much the pool's available pages would fall


class KvCache:
    def __init__(self, config: KvCacheConfig, pages: int, layout: PageLayout) -> None:
        self.pool, self.layout = PagePool(pages), layout
        self.block_size = config.tokens_per_block
        self._config = config
        self._behind = [blocks_behind(window, self.block_size) for window in layout.windows]  # by group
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

    def shares(self) -> dict[str, float]:
        """Of the held pages, by window. There must be some."""
        held: Counter[str] = Counter()
        for group, window in enumerate(self.layout.windows):
            held[str(window or "full")] += self.pool.held_by_group[group]
        return {name: pages / held.total() for name, pages in held.items()}

    def cached_tokens(self, sequence: Sequence) -> int:
        return self.longest_prefix(sequence, 0, self.pool.published.__contains__) * self.block_size

    def claim(self, sequence: Sequence) -> Claim | None:
        """None if the sequence does better to wait: another is computing its next block."""
        if sequence.awaited_block is not None and self._worth_waiting(sequence, sequence.awaited_block):
            return None
        published, sequence.awaited_block = self.pool.published, None
        blocks = self.longest_prefix(sequence, 0, published.__contains__)
        if blocks < self._reusable(sequence) // self.block_size and self._worth_waiting(sequence, blocks):
            sequence.awaited_block = blocks
            return None
        hits = [
            [published[self.block(sequence, group, index)] for index in range(max(blocks - behind, 0), blocks)]
            for group, behind in enumerate(self._behind)
        ]
        fresh = self._fresh(sequence, blocks)
        idle_hits = sum(not self.pool.holders[page] for pages in hits for page in pages)
        return Claim(blocks, hits, fresh, sum(fresh) + idle_hits)

    def longest_prefix(self, sequence: Sequence, start: int, has: Callable[[Block], bool]) -> int:
        """How many blocks the sequence could skip, if it has `start` of them and takes the rest from a source."""
        most = self._reusable(sequence) // self.block_size

        def lacks(group: int, index: int) -> bool:
            return not has(self.block(sequence, group, index))

        # Going forward, a cold prompt costs one look. Windows must be searched from the far end.
        full = self.layout.windows.count(None)
        for group in range(full):
            most = next((index for index in range(start, most) if lacks(group, index)), most)
        for index in reversed(range(start, most) if full < len(self._behind) else ()):
            if index < most - self._behind[full]:
                break
            seen_by = (group for group in range(full, len(self._behind)) if index >= most - self._behind[group])
            if any(lacks(group, index) for group in seen_by):
                most = index
        return most

    def attach(self, sequence: Sequence, claim: Claim) -> None:
        """Give a sequence its pages, and move its counters past the whole blocks that they already hold."""
        for pages in claim.hits:
            for page in pages:
                self.pool.hold(page)
        sequence.runs = [
            Run(claim.blocks - len(hits), hits + [self.pool.allocate(group) for _ in range(fresh)])
            for group, (hits, fresh) in enumerate(zip(claim.hits, claim.fresh, strict=True))
        ]
        sequence.sealed = claim.blocks
        sequence.computed = sequence.scheduled = claim.blocks * self.block_size
        if self._config.enable_block_reuse:
            for index in range(claim.blocks, len(sequence.tokens) // self.block_size):
                self._computing.setdefault(self.block(sequence, 0, index), sequence)

    def cells(self, blocks: range, end: int) -> list[Cell]:
        """Those of these blocks that a sequence needs in order to go on from block `end`."""
        groups = list(enumerate(self._behind))
        return [(group, index) for index in blocks for group, behind in groups if index >= end - behind]

    def fill_targets(self, sequence: Sequence, end: int) -> dict[Cell, int]:
        """The private pages into which to read a sequence's blocks up to `end`; none if there is no room."""
        start, runs = sequence.sealed, sequence.runs
        # A window's pages may have gone into an earlier fill.
        short = [start + count - run.end for run, count in zip(runs, self._fresh(sequence, start), strict=True)]
        if sum(max(count, 0) for count in short) > self.pool.available:
            return {}
        for group, count in enumerate(short):
            runs[group].pages += [self.pool.allocate(group) for _ in range(count)]
        cells, skipped = self.cells(range(start, end), end), self._skipped(start, end)
        return {(group, index): runs[group][index - skipped[group]] for group, index in cells}

    def filled(self, sequence: Sequence, end: int, in_pool: Iterable[Cell] = ()) -> None:
        """The targets hold their blocks, but for those `in_pool`, so the sequence moves on.

        It has not begun, so its pages may be renumbered and replaced.
        """
        start = sequence.sealed
        for run, skipped in zip(sequence.runs, self._skipped(start, end), strict=True):
            if skipped:
                self._release(run.cut_before(start))
                run.first += skipped
            self._release(run.cut_from(self._reserved_blocks(sequence)))
        for group, index in in_pool:
            run, page = sequence.runs[group], self.pool.published[self.block(sequence, group, index)]
            self.pool.hold(page)
            self.pool.release(run[index])
            run.pages[index - run.first] = page
        sequence.computed = sequence.scheduled = end * self.block_size
        self.seal(sequence)

    def begin(self, sequence: Sequence, plan: Plan) -> None:
        """Tell the runner of the pages, and start the next block from copies if part of it is cached."""
        for group, run in enumerate(sequence.runs):
            plan.table_writes += [(group, sequence.slot, index, page) for index, page in run.numbered()]
        sequence.room = min(run.end for run in sequence.runs) * self.block_size
        index = sequence.sealed
        # A lease too must have a token left to compute, as only a step makes it offer its last block.
        end = min(self._reusable(sequence), sequence.goal - 1, (index + 1) * self.block_size)
        if not self._config.enable_partial_reuse or end <= sequence.computed:
            return
        found = [self.pool.find_partial(block) for block in self._in_groups(self._cut_block(sequence, index, end))]
        if matching := min(length for _, length in found):
            for (source, _), run in zip(found, sequence.runs, strict=True):
                # Held, or a transport could be filling it for someone else by the time the device gets to the copy.
                self.pool.hold(source)
                sequence.copy_sources.append(source)
                plan.page_copies.append((sequence.slot, source, run[index]))
            sequence.computed = sequence.scheduled = sequence.computed + matching

    def end_copy(self, sequence: Sequence) -> None:
        self._release(sequence.copy_sources)
        sequence.copy_sources = []

    def growth(self, sequence: Sequence) -> int:
        """The pages that room for one more block takes."""
        return sum(run.end * self.block_size == sequence.room for run in sequence.runs)

    def grow(self, sequence: Sequence, end: int, plan: Plan) -> None:
        """Make room for the positions before `end`, as far as pages are available."""
        while sequence.room < end and self.growth(sequence) <= self.pool.available:
            for group, run in enumerate(sequence.runs):
                if run.end * self.block_size == sequence.room:
                    run.pages.append(self.pool.allocate(group))
                    plan.table_writes.append((group, sequence.slot, run.end - 1, run.pages[-1]))
            sequence.room += self.block_size

    def seal(self, sequence: Sequence) -> None:
        """Offer the blocks that are now whole and confirmed, and let go of those that a window has passed."""
        start, sequence.sealed = sequence.sealed, sequence.cacheable // self.block_size
        if self._config.enable_block_reuse and not sequence.poisoned:
            for index in range(start, sequence.sealed):
                self._computing.pop(self.block(sequence, 0, index), None)
                for group, run in enumerate(sequence.runs):
                    if index >= run.first:
                        self.pool.publish(run[index], self.block(sequence, group, index))
        for run, behind in zip(sequence.runs, self._behind, strict=True):
            self._release(run.cut_before(sequence.sealed - behind))

    def passing(self, sequences: list[Sequence]) -> int:
        """The pages that windows will pass once the steps in flight are done."""
        if not self.layout.windows[-1]:
            return 0
        return sum(
            max(sequence.scheduled // self.block_size - behind - run.first, 0)
            for sequence in sequences
            if sequence.scheduled > sequence.computed
            for run, behind in zip(sequence.runs, self._behind, strict=True)
        )

    def distrust(self, sequence: Sequence) -> None:
        """Keep a sequence's pages from everyone else: any of them may be where its NaN came from."""
        sequence.poisoned = True
        for page in sequence.pages:
            self.pool.forget(page)

    def exclusive_pages(self, sequence: Sequence) -> int:
        return sum(self.pool.holders[page] == 1 for page in sequence.pages)

    def detach(self, sequence: Sequence) -> None:
        """Let go of a sequence with no step in flight. What it computed stays cached."""
        self.seal(sequence)
        for block in sequence.blocks[0 if sequence.poisoned else sequence.sealed :]:
            if self._computing.get(block) is sequence:
                del self._computing[block]
        reusable = self._config.enable_block_reuse and not sequence.poisoned
        if reusable and self._config.enable_partial_reuse and sequence.cacheable % self.block_size:
            tail = self._cut_block(sequence, sequence.sealed, sequence.cacheable)
            for block, run in zip(self._in_groups(tail), sequence.runs, strict=True):
                self.pool.publish(run[sequence.sealed], block)
        # Last block first, so that eviction eats a history from its end.
        held = [(index, group, page) for group, run in enumerate(sequence.runs) for index, page in run.numbered()]
        for index, group, page in sorted(held, reverse=True):
            self.pool.release(page)
            if reusable and index < sequence.sealed and not self.pool.is_published(page):
                self.pool.touch(self.block(sequence, group, index))  # another page was published for it
        sequence.runs = []
        sequence.computed = sequence.scheduled = sequence.sealed = sequence.unsettled = 0

    def block(self, sequence: Sequence, group: int, index: int) -> Block:
        """The name of a whole block's page."""
        while (count := len(sequence.blocks)) <= index:
            sequence.blocks.append(self._cut_block(sequence, count, (count + 1) * self.block_size))
        block = sequence.blocks[index]
        return Block(block.parent, block.tokens, group) if group else block

    def is_whole(self, block: Block) -> bool:
        return len(block.tokens) == self.block_size * TOKEN_BYTES

    def _cut_block(self, sequence: Sequence, index: int, end: int) -> Block:
        parent = self.block(sequence, 0, index - 1).digest() if index else root_digest(sequence.cache_salt)
        return Block(parent, sequence.tokens[index * self.block_size : end].tobytes())

    def _in_groups(self, block: Block) -> Iterator[Block]:
        return (Block(block.parent, block.tokens, group) for group in range(len(self._behind)))

    def _skipped(self, start: int, end: int) -> list[int]:
        """By group: the blocks from `start` that are out of sight from `end`."""
        return [max(end - behind - start, 0) for behind in self._behind]

    def _fresh(self, sequence: Sequence, start: int) -> list[int]:
        """By group, the pages to have from that block on: at most a window, the block in hand, and one for overlap."""
        return [min(self._reserved_blocks(sequence) - start, behind + 2) for behind in self._behind]

    def _reserved_blocks(self, sequence: Sequence) -> int:
        known = sequence.goal
        room = max(known, min(sequence.max_len - 1, known + OUTPUT_RESERVE_BLOCKS * self.block_size))
        return -(-room // self.block_size)

    def _release(self, pages: list[int]) -> None:
        for page in pages:
            self.pool.release(page)

    def _worth_waiting(self, sequence: Sequence, index: int) -> bool:
        leader = self._computing.get(self.block(sequence, 0, index))
        if leader is None or leader.order[0] > sequence.order[0]:  # a lower priority may get no turn
            return False
        if leader.filled_by is None:
            return True
        # A lease never waits for a fetch, which might be waiting for the lease's reader. Others do if they share most
        # of it, as a fetch publishes nothing before its end.
        middle = (index + len(leader.blocks)) // 2
        shares_most = middle < len(sequence.tokens) // self.block_size
        return not sequence.lent_for and shares_most and self.block(sequence, 0, middle) == leader.blocks[middle]

    def _keys(self, blocks: Iterable[Block]) -> list[int]:
        """Routers hear of the first group alone."""
        return [short_key(block.digest()) for block in blocks if not block.group and self.is_whole(block)]

    def _reusable(self, sequence: Sequence) -> int:
        """Pages hold no logits, so the positions whose logits are needed must be computed."""
        if not self._config.enable_block_reuse:
            return 0
        return sequence.scored if sequence.wants_prompt_scores else len(sequence.tokens) - 1
