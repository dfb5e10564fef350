"""One thread's way of moving bytes into and out of the arena, on each kind of device."""

import mmap
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import torch

from ekiden.worker.memory import cuda_memory
from ekiden.worker.memory.arena import SharedArena
from ekiden.worker.memory.streaming import compile_streaming_copy
from ekiden.worker.memory.wire import Channel, frame_pages

if TYPE_CHECKING:
    from ekiden.worker.memory.scatter import Scatter

Pairs = Sequence[tuple[int, int]]  # (source page, target page)


class Mover(ABC):
    """When a method returns or raises, nothing that it started is still writing."""

    # The most pages that `copy` takes at once: some milliseconds' worth, so that an abort is prompt.
    copy_pages: int

    def __init__(self, arena: SharedArena) -> None:
        self.page_bytes = arena.page_bytes
        self._memory = arena.tensor.view(-1).view(torch.uint8)

    @abstractmethod
    def send(self, pages: Sequence[int], channel: Channel) -> None:
        """Send the pages as one frame."""

    @abstractmethod
    def receive(self, pages: Sequence[int], channel: Channel) -> None:
        """Fill the pages from one frame."""

    @abstractmethod
    def mapped(self, descriptor: int, size: int) -> AbstractContextManager[int]:
        """The address of a read-only mapping of a peer's arena."""

    @abstractmethod
    def copy(self, address: int, pairs: Pairs) -> None:
        """Copy pages from the arena that is mapped at `address`."""

    def _runs(self, pairs: Pairs) -> list[tuple[int, int, int]]:
        """(source offset, target offset, size) in bytes, with pages merged that are neighbours on both sides."""
        runs: list[list[int]] = []
        for source, target in pairs:
            if runs and source - runs[-1][0] == target - runs[-1][1] == runs[-1][2]:
                runs[-1][2] += 1
            else:
                runs.append([source, target, 1])
        size = self.page_bytes
        return [(source * size, target * size, count * size) for source, target, count in runs]


class HostMover(Mover):
    copy_pages = 8

    def send(self, pages: Sequence[int], channel: Channel) -> None:
        channel.send(self._buffers(pages))

    def receive(self, pages: Sequence[int], channel: Channel) -> None:
        channel.receive(self._buffers(pages))

    @contextmanager
    def mapped(self, descriptor: int, size: int) -> Iterator[int]:
        with mmap.mmap(descriptor, size, prot=mmap.PROT_READ) as memory:
            yield np.frombuffer(memory, np.uint8).ctypes.data

    def copy(self, address: int, pairs: Pairs) -> None:
        base, stream = self._memory.data_ptr(), compile_streaming_copy()
        for source, target, size in self._runs(pairs):
            stream(base + target, address + source, size)

    @cached_property
    def _view(self) -> memoryview:
        return self._memory.numpy().data

    def _buffers(self, pages: Sequence[int]) -> list[memoryview]:
        return [self._view[start : start + size] for _, start, size in self._runs(list(enumerate(pages)))]


class GpuMover(Mover):
    copy_pages = 1024

    def __init__(self, arena: SharedArena) -> None:
        super().__init__(arena)
        torch.cuda.set_device(self._memory.device)
        # With priority, a copy slips in between the blocks of a long step.
        self._stream = torch.cuda.Stream(priority=-1)
        torch.cuda.set_stream(self._stream)  # for this thread alone

    def send(self, pages: Sequence[int], channel: Channel) -> None:
        with self._drained():
            for staged, in_arena in self._pieces(pages):
                staged.copy_(in_arena, non_blocking=True)
        channel.send([self._staging.numpy().data[: len(pages) * self.page_bytes]])

    def receive(self, pages: Sequence[int], channel: Channel) -> None:
        channel.receive([self._staging.numpy().data[: len(pages) * self.page_bytes]])
        with self._drained(), torch.inference_mode():
            for staged, in_arena in self._pieces(pages):
                in_arena.copy_(staged, non_blocking=True)

    def mapped(self, descriptor: int, size: int) -> AbstractContextManager[int]:
        return cuda_memory.mapped(descriptor, size, self._memory.device)

    def copy(self, address: int, pairs: Pairs) -> None:
        with self._drained():
            self._scatter.launch(address, self._memory.data_ptr(), pairs)

    @cached_property
    def _scatter(self) -> "Scatter":
        return _open_scatter(self.page_bytes, self.copy_pages, self._memory.device)

    @cached_property
    def _staging(self) -> torch.Tensor:
        return torch.empty(frame_pages(self.page_bytes) * self.page_bytes, dtype=torch.uint8, pin_memory=True)

    def _pieces(self, pages: Sequence[int]) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        for staged, start, size in self._runs(list(enumerate(pages))):
            yield self._staging[staged : staged + size], self._memory[start : start + size]

    @contextmanager
    def _drained(self) -> Iterator[None]:
        try:
            yield
        finally:
            self._stream.synchronize()


def open_mover(arena: SharedArena) -> Mover:
    """Call this in the thread that will use it."""
    return GpuMover(arena) if arena.tensor.is_cuda else HostMover(arena)


def compile_copies(arena: SharedArena) -> None:
    """So that `copy` compiles nothing while serving."""
    if arena.tensor.is_cuda:
        page = torch.empty_like(arena.tensor[0])
        _open_scatter(arena.page_bytes, 1, page.device).launch(page.data_ptr(), page.data_ptr(), [(0, 0)])
        torch.cuda.synchronize(page.device)
    else:
        compile_streaming_copy()


def _open_scatter(page_bytes: int, max_pages: int, device: torch.device) -> "Scatter":
    from ekiden.worker.memory.scatter import Scatter  # a CPU worker need not have Triton

    return Scatter(page_bytes, max_pages, device)
