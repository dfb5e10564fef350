"""Which worker has which prefix cached, as far as their reports have arrived."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from ekiden.core.messages import CacheChanges, WorkerInfo
from ekiden.core.pages import block_keys


@dataclass(slots=True)
class _Cache:
    bit: int
    block_size: int
    version: int | None  # None from a gap until the next snapshot
    keys: set[int] = field(default_factory=set)


class PrefixIndex:
    """A block's holders are the bits of one integer, so a match costs one AND a block for any number of workers."""

    def __init__(self) -> None:
        self._caches: dict[str, _Cache] = {}
        self._ids: dict[int, str] = {}  # by the position of the worker's bit
        self._holders: dict[int, dict[int, int]] = {}  # by block size, then by key

    def load(self, info: WorkerInfo) -> None:
        """Replace all that is known of a worker with its snapshot."""
        self.forget(info.id)
        position = next(free for free in range(len(self._ids) + 1) if free not in self._ids)
        self._ids[position] = info.id
        self._caches[info.id] = cache = _Cache(1 << position, info.tokens_per_block, info.cache_version)
        self._holders.setdefault(cache.block_size, {})
        self._store(cache, info.cached_blocks)

    def forget(self, worker_id: str) -> None:
        if cache := self._caches.pop(worker_id, None):
            self._remove(cache, list(cache.keys))
            del self._ids[cache.bit.bit_length() - 1]

    def apply(self, worker_id: str, changes: CacheChanges) -> bool:
        """Returns False, once, if changes were missed: then only a new snapshot helps."""
        cache = self._caches[worker_id]
        if cache.version is None or changes.version <= cache.version:
            return True
        if changes.version > cache.version + 1:
            cache.version = None
            return False
        cache.version = changes.version
        self._remove(cache, changes.removed)
        self._store(cache, changes.stored)
        return True

    def match(self, tokens: Sequence[int], cache_salt: str) -> dict[str, int]:
        """How many leading tokens each worker has in whole blocks. Those with none are left out."""
        matched: dict[str, int] = {}
        for block_size, holders in self._holders.items():
            if not holders:
                continue
            # The last token is always computed, as it gives the first logits.
            keys = block_keys(tokens, cache_salt, block_size)[: (len(tokens) - 1) // block_size]
            matching = holders.get(keys[0], 0) if keys else 0
            for depth, key in enumerate([*keys, -1]):
                still = matching & holders.get(key, 0)
                if still != matching:
                    matched.update(dict.fromkeys(self._workers(matching ^ still), depth * block_size))
                if not (matching := still):
                    break
        return matched

    def _workers(self, bits: int) -> list[str]:
        ids = self._ids
        return [ids[position] for position, digit in enumerate(bin(bits)[::-1]) if digit == "1"]

    def _store(self, cache: _Cache, keys: Iterable[int]) -> None:
        holders = self._holders[cache.block_size]
        for key in keys:
            cache.keys.add(key)
            holders[key] = holders.get(key, 0) | cache.bit

    def _remove(self, cache: _Cache, keys: Iterable[int]) -> None:
        holders = self._holders[cache.block_size]
        for key in cache.keys.intersection(keys):
            cache.keys.remove(key)
            if others := holders.pop(key) ^ cache.bit:
                holders[key] = others
