"""Times the handoff of scattered KV pages between two processes, beside a plain copy or socket of the same bytes.

    PYTHONPATH=src python benchmarks/transports.py [--device cuda] [--tokens 4096 ...] [--model 8B ...] [--ranged]

A read is timed from `Copier.read` until its report is in hand, on an open link. The plain figure moves one contiguous
range, into memory in the same state, in turns with the reads. Figures are medians. Host memory has three states:

    cold   the reader has never touched its pages, nor read the owner's
    first  it has touched its own, but not read the owner's (the plain figure is the warm one)
    warm   it has done both

With --ranged a read takes one half of each layer's keys and of its values, as one of two tensor ranks would.
The nixl transport needs that extra, and runs only when it is named.
"""

import argparse
import ctypes
import multiprocessing
import random
import select
import socket
import statistics
import tempfile
import time
from contextlib import closing
from multiprocessing.connection import Connection
from pathlib import Path

import torch

from ekiden.core.config import KvCacheConfig
from ekiden.core.spec import parse_spec
from ekiden.worker.kernels.ops import Setup
from ekiden.worker.memory.arena import Arena, allocate_arena
from ekiden.worker.memory.copier import Copier
from ekiden.worker.memory.exporter import Exporter

HOST = "127.0.0.1"
BLOCK = 64
MODELS = {"135M": (30, 3, 64), "8B": (32, 8, 128)}  # layers, KV heads, head size


def make_arena(model: str, pages: int, device: str, filled: bool) -> Arena:
    layers, heads, head_dim = MODELS[model]
    sizes = {"vocab_size": 64, "hidden_size": heads * head_dim, "intermediate_size": 64, "num_attention_heads": heads}
    spec = parse_spec({"architectures": ["LlamaForCausalLM"], "num_hidden_layers": layers, **sizes})
    setup = Setup(spec, torch.bfloat16, torch.device(device), 1, BLOCK, BLOCK, 1, BLOCK)
    arena = allocate_arena(setup, KvCacheConfig(max_tokens=pages * BLOCK), 1 << 40, shared=True)
    if filled:
        arena.tensor.fill_(1)
        arena.tensor[0].sum().item()  # waits for a GPU
    return arena


def host_bytes(arena: Arena, size: int) -> memoryview:
    """A plain socket cannot reach a GPU, so there it stands between two warm host buffers."""
    memory = torch.ones(size, dtype=torch.uint8) if arena.tensor.is_cuda else arena.tensor.view(-1).view(torch.uint8)
    return memory[:size].numpy().data


def own(model: str, pages: int, device: str, backend: str, port: int, pipe: Connection) -> None:
    torch.set_num_threads(1)
    arena = make_arena(model, 2 * pages, device, filled=True)
    payload = host_bytes(arena, pages * arena.page_bytes)
    with (
        tempfile.TemporaryDirectory() as open_folder,
        tempfile.TemporaryDirectory() as guarded_folder,
        closing(Exporter(arena, Path(open_folder), None, False, backend=backend)) as unguarded,
        closing(Exporter(arena, Path(guarded_folder), None, True)) as guarded,
        socket.create_connection((HOST, port)) as plain,
    ):
        pipe.send_bytes(unguarded.source)
        pipe.send_bytes(guarded.source)
        while size := int.from_bytes(plain.recv(8, socket.MSG_WAITALL)):
            plain.sendall(payload[:size])


class Bench:
    def __init__(
        self, model: str, pages: int, device: str, ranged: bool, plain: socket.socket, sources: list[bytes]
    ) -> None:
        self.model, self.pages, self.device, self.plain = model, pages, device, plain
        self.sources = {"shared": sources[0], "tcp": sources[0], "tcp guarded": sources[1], "nixl": sources[0]}
        rng = random.Random(0)
        self.pairs = list(zip(rng.sample(range(2 * pages), pages), rng.sample(range(2 * pages), pages), strict=True))
        self.origin, self.target = (make_arena(model, 2 * pages, device, filled=True) for _ in range(2))
        page_bytes = self.target.page_bytes
        part = page_bytes // (2 * MODELS[model][0])
        self.ranges = (
            [(start + part // 2, start, part // 2) for start in range(0, page_bytes, part)] if ranged else None
        )
        self.size = pages * page_bytes // (2 if ranged else 1)
        self.warm_bytes = host_bytes(self.target, self.size)

    def arena(self, state: str) -> Arena:
        return make_arena(self.model, 2 * self.pages, self.device, filled=False) if state == "cold" else self.target

    def repeats(self, transport: str, state: str) -> int:
        """The last is timed. A GPU's copies are so short that it takes several to leave the idle state."""
        if state != "warm":
            return 1
        return 20 if transport == "shared" and self.target.tensor.is_cuda else 2

    def time_read(self, transport: str, state: str) -> float:
        backend = {"nixl": "NIXL", "shared": "DEFAULT"}.get(transport, "TCP")
        with closing(Copier(self.arena(state), backend)) as copier:
            for pairs in [self.pairs[:1], *[self.pairs] * self.repeats(transport, state)]:
                start = time.perf_counter()
                copier.read(0, "owner", HOST, self.sources[transport], pairs, self.ranges)
                select.select([copier], [], [])
                results = copier.finished()
                seconds = time.perf_counter() - start
                assert results == [(0, True)] and set(copier.bytes_by_transport) == {transport.split()[0]}
        return seconds

    def time_plain(self, transport: str, state: str) -> float:
        arena = self.arena(state)
        target, origin = (each.tensor.view(-1)[: self.size] for each in (arena, self.origin))
        buffer = host_bytes(arena, self.size) if state == "cold" else self.warm_bytes
        for _ in range(self.repeats(transport, "cold" if state == "cold" else "warm")):
            start = time.perf_counter()
            if transport.startswith("tcp"):
                self.plain.sendall(self.size.to_bytes(8))
                received = self.plain.recv_into(buffer, self.size, socket.MSG_WAITALL)
                assert received == self.size
            elif arena.tensor.is_cuda:
                target.copy_(origin)
                torch.cuda.synchronize()
            else:
                ctypes.memmove(arena.tensor.data_ptr(), self.origin.tensor.data_ptr(), self.size)
            seconds = time.perf_counter() - start
        return seconds

    def report(self, transport: str, state: str, runs: int) -> None:
        times = [(self.time_read(transport, state), self.time_plain(transport, state)) for _ in range(1 + runs)]
        # The first cold run may also pay for memory that a hypervisor has yet to back.
        ours, plain = map(statistics.median, zip(*times[1:], strict=True))
        print(
            f"{self.model:5} {self.pages:4} pages, {self.size / 1e6:5.0f} MB  {transport:12} {state:6}"
            f"{ours * 1e3:9.2f} ms {self.size / ours / 1e9:7.2f} GB/s, plain {self.size / plain / 1e9:7.2f}: "
            f"{plain / ours:4.0%}",
            flush=True,
        )


def measure(model: str, pages: int, device: str, ranged: bool, transports: list[str], runs: int) -> None:
    ours, theirs = multiprocessing.Pipe()
    with socket.create_server((HOST, 0)) as listener:
        arguments = (
            model,
            pages,
            device,
            "NIXL" if "nixl" in transports else "DEFAULT",
            listener.getsockname()[1],
            theirs,
        )
        owner = multiprocessing.get_context("spawn").Process(target=own, args=arguments, daemon=True)
        owner.start()
        theirs.close()
        sources = [ours.recv_bytes(), ours.recv_bytes()]
        with listener.accept()[0] as plain:
            bench = Bench(model, pages, device, ranged, plain, sources)
            states = {"shared": ["cold", "first", "warm"], "tcp": ["cold", "warm"]} if device == "cpu" else {}
            for transport in transports:
                for state in states.get(transport, ["warm"]):
                    bench.report(transport, state, runs)
    owner.join()


def main() -> None:
    transports = ["shared", "tcp", "tcp guarded"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--model", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--tokens", nargs="+", type=int, default=[4096])
    parser.add_argument("--transport", nargs="+", choices=[*transports, "nixl"], default=transports)
    parser.add_argument("--ranged", action="store_true")
    parser.add_argument("--runs", type=int, default=5)
    options = parser.parse_args()
    torch.set_num_threads(1)
    device = "cuda:0" if options.device == "cuda" else "cpu"
    for model in options.model:
        for tokens in options.tokens:
            measure(model, tokens // BLOCK, device, options.ranged, options.transport, options.runs)


if __name__ == "__main__":
    main()
