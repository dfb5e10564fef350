"""An arena that is registered with NIXL, on its UCX plugin."""

import importlib
import ipaddress
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any
from uuid import uuid4

import msgspec
import numpy as np
import torch
from msgspec import Struct

from ekiden.core.errors import StartupError
from ekiden.worker.graphs import wait_for_device
from ekiden.worker.memory.arena import Arena
from ekiden.worker.memory.spans import ALIGNMENT, SIZE, SOURCE, TARGET, Spans

BACKENDS = ("NIXL", "UCX")
# How long an owner's progress thread sleeps when no reader wakes it.
IDLE_WAKE_USEC = 100_000
# UCX would write to standard output, and take the signals that the flight recorder and a hang-up rely on.
UCX_DEFAULTS = {"UCX_LOG_FILE": "stderr", "UCX_ERROR_SIGNALS": "", "UCX_DEBUG_SIGNO": "0"}


class Region(Struct, frozen=True):
    """An arena, as NIXL names it."""

    address: int
    on_gpu: bool
    device_index: int


class Introduction(Struct, frozen=True):
    """Whoever has this can read and write the arena."""

    region: Region
    metadata: bytes


def load_nixl() -> None:
    """Call this once before any thread needs it."""
    for name, value in UCX_DEFAULTS.items():
        os.environ.setdefault(name, value)
    os.environ["NIXL_TELEMETRY_ENABLE"] = "n"
    try:
        importlib.import_module("nixl")
    except ImportError as error:
        raise StartupError(
            f"cache_transceiver_config.backend NIXL needs the `nixl` extra: pip install '.[nixl]' ({error})"
        ) from None


class Agent:
    """For one thread, and at most one owner. Any failure is an OSError.

    This uses NIXL's bindings: its Python class gives the progress thread no time to sleep, which takes a whole core.
    """

    def __init__(self, arena: Arena, local_ip: str, serving: bool) -> None:
        """A `serving` agent has a thread that answers readers. Any other makes progress only in `is_reading`."""
        self._nixl = importlib.import_module("nixl")
        self._device = arena.tensor.device
        self._registered: list[torch.Tensor] = []  # kept alive
        self._owner: tuple[Region, bytes] | None = None  # with its agent's name
        self._transfer: int | None = None
        config = self._nixl.nixlAgentConfig()
        config.useProgThread, config.pthrDelay = serving, IDLE_WAKE_USEC
        config.useListenThread = config.captureTelemetry = False
        # Where it has only TCP, UCX would emulate reads, and then it aborts an owner whose reader leaves in mid-read.
        settings = ["PROTO_EMULATION_ENABLE=n"]
        if ipaddress.ip_address(local_ip).is_loopback:
            settings.append("NET_DEVICES=lo")  # it listens on each device that it may use
        with _as_os_error():
            self._agent: Any = self._nixl.nixlAgent(uuid4().hex, config)
            self._agent.createBackend("UCX", {"engine_config": ",".join(settings)})
        self._region = self._register(arena.tensor)

    def introduce(self) -> bytes:
        with _as_os_error():
            return msgspec.msgpack.encode(Introduction(self._region, self._agent.getLocalMD()))

    def meet(self, introduction: bytes) -> None:
        with _as_os_error():
            owner = msgspec.msgpack.decode(introduction, type=Introduction)
            self._owner = owner.region, self._agent.loadRemoteMD(owner.metadata)

    def start_read(self, spans: Spans) -> None:
        self._start(self._region, spans)

    def start_probe(self) -> None:
        """A read that leaves the arena alone. Only a read shows whether UCX has a path to the owner's memory."""
        spare = torch.empty(ALIGNMENT, dtype=torch.uint8, device=self._device)
        self._start(self._register(spare), np.array([[0, 0, ALIGNMENT]]))

    def is_reading(self) -> bool:
        """After an error, only `close` makes sure that the read has stopped."""
        with _as_os_error():
            if self._transfer is not None and self._agent.getXferStatus(self._transfer) == self._nixl.NIXL_SUCCESS:
                self._release()
        return self._transfer is not None

    def close(self) -> None:
        """Returns when no byte can land any more. Releasing a read does not stop it, but the agent's end does."""
        with suppress(OSError), _as_os_error():
            self._release()
        self._agent = None  # the only reference
        if self._owner and self._region.on_gpu:
            wait_for_device(self._device)  # UCX copies on streams of its own

    def _register(self, tensor: torch.Tensor) -> Region:
        region = Region(tensor.data_ptr(), tensor.is_cuda, tensor.device.index or 0)
        self._registered.append(tensor)
        with _as_os_error():
            whole = [(region.address, tensor.nbytes, region.device_index, "")]
            self._agent.registerMem(self._nixl.nixlRegDList(self._kind(region), whole), [])
        return region

    def _start(self, ours: Region, spans: Spans) -> None:
        assert self._owner and self._transfer is None
        theirs, name = self._owner
        with _as_os_error():
            sides = self._describe(ours, spans, TARGET), self._describe(theirs, spans, SOURCE)
            self._transfer = self._agent.createXferReq(self._nixl.NIXL_READ, *sides, name, b"", [])
            self._agent.postXferReq(self._transfer, b"")

    def _release(self) -> None:
        transfer, self._transfer = self._transfer, None
        if transfer is not None:
            self._agent.releaseXferReq(transfer)

    def _describe(self, region: Region, spans: Spans, side: int) -> Any:
        rows = np.empty_like(spans)
        rows[:, 0], rows[:, 1], rows[:, 2] = spans[:, side] + region.address, spans[:, SIZE], region.device_index
        return self._nixl.nixlXferDList(self._kind(region), rows)

    def _kind(self, region: Region) -> Any:
        return self._nixl.VRAM_SEG if region.on_gpu else self._nixl.DRAM_SEG


@contextmanager
def _as_os_error() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # NIXL's have no base of their own
        raise OSError(f"NIXL: {error}") from None
