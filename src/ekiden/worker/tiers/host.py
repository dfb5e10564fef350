"""Slots for pages in host memory, and copies between them and the pool."""

from collections import Counter, OrderedDict
from collections.abc import Iterable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from ekiden.core.errors import StartupError
from ekiden.worker.memory.arena import map_host


class HostPages:
    """On a GPU's host they are locked in memory, so that copies run beside the step at the bus's speed."""

    def __init__(self, slots: int, pool: Tensor) -> None:
        """`pool` is bytes, a row for each page."""
        self._pool = pool
        try:
            self._slots = map_host(size := slots * pool.shape[1]).view(slots, -1)
        except OSError as error:
            raise StartupError(f"too little host memory for host_cache_size: {error}") from None
        self._stream = torch.cuda.Stream(pool.device) if pool.is_cuda else None
        # Torch's own allocator would round the size up to a power of two.
        self._runtime: Any = torch.cuda.cudart() if pool.is_cuda else None
        if self._runtime and int(self._runtime.cudaHostRegister(self._slots.data_ptr(), size, 0)):
            raise StartupError(f"{size:,} bytes of host memory cannot be locked; lower host_cache_size")

    def view(self, slot: int) -> memoryview:
        return self._slots[slot].numpy().data

    def copy_out(self, pairs: Iterable[tuple[int, int]]) -> None:
        """Each pair is a slot and a page, here and below."""
        self._copy((self._slots[slot], self._pool[page]) for slot, page in pairs)

    def copy_in(self, pairs: Iterable[tuple[int, int]]) -> None:
        self._copy((self._pool[page], self._slots[slot]) for slot, page in pairs)

    def close(self) -> None:
        if self._runtime:
            self._runtime.cudaHostUnregister(self._slots.data_ptr())

    def _copy(self, pairs: Iterable[tuple[Tensor, Tensor]]) -> None:
        with torch.inference_mode(), torch.cuda.stream(self._stream) if self._stream else nullcontext():
            for target, source in pairs:
                target.copy_(source, non_blocking=True)
        if self._stream:
            self._stream.synchronize()


class Slots:
    """Which key each slot holds. The least recently used goes first, unless a copy has it pinned."""

    def __init__(self, count: int) -> None:
        self.count, self.by_key = count, OrderedDict[bytes, int]()
        self._free = list(reversed(range(count)))
        self._pins: Counter[int] = Counter()

    @property
    def unpinned(self) -> int:
        return self.count - len(self._pins)

    def take(self) -> int:
        """An empty slot, pinned."""
        if not self._free:
            oldest = next(key for key, slot in self.by_key.items() if slot not in self._pins)
            self._free.append(self.by_key.pop(oldest))
        return self.pin(self._free.pop())

    def give_back(self, slot: int) -> None:
        """For one from `take` that was not filled."""
        self.unpin(slot)
        self._free.append(slot)

    def pin(self, slot: int) -> int:
        self._pins[slot] += 1
        return slot

    def unpin(self, slot: int) -> None:
        self._pins[slot] -= 1
        if not self._pins[slot]:
            del self._pins[slot]
