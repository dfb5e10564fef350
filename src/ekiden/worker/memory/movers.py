"""One thread's way of moving bytes into and out of the arena, on each kind of device."""

import mmap
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import torch

from ekiden.worker.graphs import wait_for_device
from ekiden.worker.memory import cuda_memory
from ekiden.worker.memory.arena import Arena
from ekiden.worker.memory.spans import ALIGNMENT, SIZE, SOURCE, TARGET, Spans, packed
from ekiden.worker.memory.streaming import compile_streaming_copy
from ekiden.worker.memory.wire import FRAME_BYTES, Channel

if TYPE_CHECKING:
    from ekiden.worker.memory.scatter import Scatter

# A socket takes a frame of up to this many spans where they lie in host memory. More are quicker to stage.
DIRECT_SPANS = 32


class Mover(ABC):
    """Takes one batch of spans at a time. When a method returns or raises, nothing that it started is still writing."""

    # The most that `copy` is given at once: some milliseconds' worth, so that an abort is prompt.
    copy_bytes: int

    def __init__(self, arena: Arena) -> None:
        self.arena, self._memory = arena, arena.tensor.view(-1).view(torch.uint8)
        self._base, self._frame_bytes = self._memory.data_ptr(), max(FRAME_BYTES, arena.page_bytes)

    @abstractmethod
    def send(self, spans: Spans, channel: Channel) -> None:
        """Send the spans' sources as one frame."""

    @abstractmethod
    def receive(self, spans: Spans, channel: Channel) -> None:
        """Fill the spans' targets from one frame."""

    @abstractmethod
    def mapped(self, descriptor: int, size: int) -> AbstractContextManager[int]:
        """The address of a read-only mapping of a peer's arena."""

    @abstractmethod
    def copy(self, address: int, spans: Spans) -> None:
        """Copy from the arena that is mapped at `address`."""


class HostMover(Mover):
    copy_bytes = 32 << 20

    def send(self, spans: Spans, channel: Channel) -> None:
        if len(spans) <= DIRECT_SPANS:
            channel.send(self._buffers(spans, SOURCE))
        else:
            spans, size = packed(spans, TARGET)
            compile_streaming_copy()(self._base, self._staging.data_ptr(), spans)
            channel.send([self._staging.numpy().data[:size]])

    def receive(self, spans: Spans, channel: Channel) -> None:
        if len(spans) <= DIRECT_SPANS:
            channel.receive(self._buffers(spans, TARGET))
        else:
            spans, size = packed(spans, SOURCE)
            channel.receive([self._staging.numpy().data[:size]])
            compile_streaming_copy()(self._staging.data_ptr(), self._base, spans)

    @contextmanager
    def mapped(self, descriptor: int, size: int) -> Iterator[int]:
        with mmap.mmap(descriptor, size, prot=mmap.PROT_READ) as memory:
            yield np.frombuffer(memory, np.uint8).ctypes.data

    def copy(self, address: int, spans: Spans) -> None:
        compile_streaming_copy()(address, self._base, spans)

    @cached_property
    def _view(self) -> memoryview:
        return self._memory.numpy().data

    @cached_property
    def _staging(self) -> torch.Tensor:
        return torch.empty(FRAME_BYTES, dtype=torch.uint8)  # torch aligns it to a cache line

    def _buffers(self, spans: Spans, side: int) -> list[memoryview]:
        return [self._view[span[side] : span[side] + span[SIZE]] for span in spans.tolist()]


class GpuMover(Mover):
    """A frame is put together and taken apart on the device, and crosses the bus in one piece."""

    copy_bytes = 8 << 30

    def __init__(self, arena: Arena) -> None:
        super().__init__(arena)
        torch.cuda.set_device(self._memory.device)
        # With priority, a copy slips in between the blocks of a long step.
        self._stream = torch.cuda.Stream(priority=-1)
        torch.cuda.set_stream(self._stream)  # for this thread alone
        self._scatter = _open_scatter(self._memory.device)

    def send(self, spans: Spans, channel: Channel) -> None:
        (spans, size), (on_device, on_host) = packed(spans, TARGET), self._staging
        with self._drained():
            self._scatter.launch(self._base, on_device.data_ptr(), spans)
            on_host[:size].copy_(on_device[:size], non_blocking=True)
        channel.send([on_host.numpy().data[:size]])

    def receive(self, spans: Spans, channel: Channel) -> None:
        (spans, size), (on_device, on_host) = packed(spans, SOURCE), self._staging
        channel.receive([on_host.numpy().data[:size]])
        with self._drained():
            on_device[:size].copy_(on_host[:size], non_blocking=True)
            self._scatter.launch(on_device.data_ptr(), self._base, spans)

    def mapped(self, descriptor: int, size: int) -> AbstractContextManager[int]:
        return cuda_memory.mapped(descriptor, size, self._memory.device)

    def copy(self, address: int, spans: Spans) -> None:
        with self._drained():
            self._scatter.launch(address, self._base, spans)

    @cached_property
    def _staging(self) -> tuple[torch.Tensor, torch.Tensor]:
        on_device = torch.empty(self._frame_bytes, dtype=torch.uint8, device=self._memory.device)
        return on_device, torch.empty(self._frame_bytes, dtype=torch.uint8, pin_memory=True)

    @contextmanager
    def _drained(self) -> Iterator[None]:
        try:
            yield
        finally:
            self._stream.synchronize()


def open_mover(arena: Arena) -> Mover:
    """Call this in the thread that will use it."""
    return GpuMover(arena) if arena.tensor.is_cuda else HostMover(arena)


def compile_copies(arena: Arena) -> None:
    """So that a mover compiles nothing while serving."""
    if arena.tensor.is_cuda:
        spare = torch.empty(ALIGNMENT, dtype=torch.uint8, device=arena.tensor.device)
        scatter = _open_scatter(spare.device)
        scatter.launch(spare.data_ptr(), spare.data_ptr(), np.array([[0, 0, ALIGNMENT]]))
        wait_for_device(spare.device)
    else:
        compile_streaming_copy()


def _open_scatter(device: torch.device) -> "Scatter":
    from ekiden.worker.memory.scatter import Scatter  # a CPU worker need not have Triton

    return Scatter(device)
