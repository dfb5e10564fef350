"""What the ranks exchange within a step.

A sum is taken here, in rank order and in float32, from terms that the library only moves: its own reductions choose
their order by the size of the batch.
"""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor

from ekiden.core.ranks.split import Split
from ekiden.worker.ranks.processes import STORE_FILE

# A rank that ends takes the worker with it, and the watchdog ends one that hangs, so no wait here needs a limit.
_FOR_EVER = timedelta(days=365)
# Up to this many bytes, one exchange in which every rank gets every term is quicker than two smaller ones.
_SMALL_BYTES = 1 << 20


class Collectives:
    def __init__(self, split: Split, rank: int, folder: Path, device: torch.device, own_gpu: bool) -> None:
        """NCCL needs each rank to have its own GPU. Otherwise gloo carries the bytes, through host memory."""
        for library in ("GLOO", "NCCL"):
            os.environ[f"{library}_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
        self.rank, self._width = rank, split.width
        self.index = rank % split.width
        self._wire = device if own_gpu else torch.device("cpu")
        self._store = dist.FileStore(str(folder / STORE_FILE), split.ranks)  # type: ignore[attr-defined]
        self._store.set_timeout(_FOR_EVER)
        backend = "nccl" if own_gpu else "gloo"
        stages = [list(range(first, first + split.width)) for first in range(0, split.ranks, split.width)]
        with _threads_that_do_not_preempt():
            dist.init_process_group(backend, store=self._store, rank=rank, world_size=split.ranks, timeout=_FOR_EVER)
            stage, _ = dist.new_subgroups_by_enumeration(stages, timeout=_FOR_EVER)
        assert isinstance(stage, dist.ProcessGroup)  # every rank is in one
        self._stage = stage
        self._connect(split)

    def _connect(self, split: Split) -> None:
        """NCCL connects, and takes its memory, on first use. That must come before the pool is sized."""
        x, rank, width = torch.zeros(1, 16, device=self._wire), self.rank, self._width
        if width > 1:
            self.sum(x)
        if width > 1 and rank < width:
            self.broadcast(x)
        # Every rank goes through the pairs in one order, so no two wait for each other.
        to_the_sampler = [(other, 0) for other in range(1, width)]
        for sender, receiver in to_the_sampler + [(other, other - width) for other in range(width, split.ranks)]:
            if rank == sender:
                self.send(x, receiver)
            elif rank == receiver:
                self.receive(x, sender)

    def tell(self, facts: bytes) -> None:
        self._store.set(f"facts {self.rank}", facts)  # type: ignore[arg-type]

    def facts_of(self, rank: int) -> bytes:
        return self._store.get(f"facts {rank}")

    def send(self, x: Tensor, rank: int) -> None:
        dist.send(self._out(x), rank)

    def receive(self, x: Tensor, rank: int) -> None:
        dist.recv(bytes_ := self._room(x, *x.shape), rank)
        x.copy_(bytes_.view(x.dtype))

    def broadcast(self, x: Tensor) -> None:
        """From rank 0 to the rest of its stage."""
        dist.broadcast(bytes_ := self._out(x), 0, self._stage)
        x.copy_(bytes_.view(x.dtype))

    def sum(self, x: Tensor) -> None:
        """Every rank of the stage ends with the sum of their `x`."""
        if self._width == 2 or x.nbytes <= _SMALL_BYTES:
            _add_in_order(self._gathered(x, [len(x)] * self._width), x)
            return
        rows = [len(part) for part in x.tensor_split(self._width)]
        own = torch.empty_like(x[: rows[self.index]])
        self.sum_to_owners(x, rows, own)
        self.gather(own, rows, x)

    def gather(self, own: Tensor, rows: list[int], out: Tensor) -> None:
        """`out` gets every rank's rows, in rank order. `rows` has their numbers."""
        out.copy_(self._gathered(own, rows).view(out.dtype))

    def sum_to_owners(self, x: Tensor, rows: list[int], own: Tensor) -> None:
        """Each rank ends with its own rows of the sum."""
        terms = self._room(x, self._width * len(own), x.shape[1])
        dist.all_to_all_single(terms, self._out(x), [len(own)] * self._width, rows, self._stage)
        if len(own):
            _add_in_order(terms, own)

    def _gathered(self, own: Tensor, rows: list[int]) -> Tensor:
        # In one round. Gloo's `all_gather` takes several, and needs equal sizes.
        sent, gathered = self._out(own).repeat(self._width, 1), self._room(own, sum(rows), own.shape[1])
        dist.all_to_all_single(gathered, sent, rows, [len(own)] * self._width, self._stage)
        return gathered

    def _out(self, x: Tensor) -> Tensor:
        return x.contiguous().to(self._wire).view(torch.uint8)

    def _room(self, like: Tensor, *shape: int) -> Tensor:
        return torch.empty(*shape[:-1], shape[-1] * like.itemsize, dtype=torch.uint8, device=self._wire)


@contextmanager
def _threads_that_do_not_preempt() -> Iterator[None]:
    """On a busy core, gloo's reader would push aside the sender that holds its lock, and spin for a time slice."""
    ordinary = sys.platform == "linux" and os.sched_getscheduler(0) == os.SCHED_OTHER
    if ordinary:
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))  # for this thread, and those that it starts
    yield
    if ordinary:
        os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))


def _add_in_order(terms: Tensor, out: Tensor) -> None:
    first, *middle, last = terms.to(out.device).view(out.dtype).view(-1, *out.shape)
    for term in middle:
        first = first.float() + term
    torch.add(first, last, out=out)
