"""Owners and readers with known bytes. Run as a module, this is an owner in a process of its own."""

import os
import select
import signal
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import msgspec
import pytest
import torch

from ekiden.core.config import KvCacheConfig
from ekiden.core.spec import parse_spec
from ekiden.worker.kernels.ops import Setup
from ekiden.worker.memory.arena import allocate_arena
from ekiden.worker.memory.copier import Copier
from ekiden.worker.memory.exporter import Exporter
from ekiden.worker.memory.wire import Source

HOST = "127.0.0.1"
PAGES = 48
BLOCK = 16
# Only so that a broken test ends: nothing is expected to come near it. It is below every timeout of the transports.
PATIENCE_SEC = 8

needs_nixl = pytest.mark.skipif(not find_spec("nixl"), reason="needs the nixl extra")


def make_setup(device="cpu", layers=3):
    """A page takes 12 KiB a layer."""
    sizes = {"vocab_size": 64, "hidden_size": 192, "intermediate_size": 64, "num_attention_heads": 3}
    spec = parse_spec({"architectures": ["LlamaForCausalLM"], "num_hidden_layers": layers, **sizes})
    return Setup(spec, torch.bfloat16, torch.device("cuda:0" if device == "cuda" else device), 1, BLOCK, 64, 4, 256)


def make_arena(seed, device="cpu", pages=PAGES, layers=3):
    with torch.inference_mode():
        arena = allocate_arena(
            make_setup(device, layers), KvCacheConfig(max_tokens=pages * BLOCK), 1 << 34, shared=True
        )
        arena.tensor.view(pages, -1).view(torch.int64).copy_(pattern(seed, arena))
    if arena.tensor.is_cuda:
        torch.cuda.synchronize()
    return arena


def pattern(seed, arena):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(-(2**62), 2**62, (arena.pages, arena.page_bytes // 8), generator=generator)


def words(arena):
    return arena.tensor.view(arena.pages, -1).view(torch.int64).cpu().clone()


def decode(source):
    return msgspec.msgpack.decode(source, type=Source)


def altered(source, **changes):
    return msgspec.msgpack.encode(msgspec.structs.replace(decode(source), **changes))


def wait_until(condition):
    for _ in range(PATIENCE_SEC * 200):
        if condition():
            return
        select.select([], [], [], 0.005)
    raise AssertionError("it never happened")


def mapped_arenas():
    return Path("/proc/self/maps").read_text().count("ekiden-arena")


class Reader:
    SEED = 1000

    def __init__(self, tcp_only=False, backend="DEFAULT", **arena_options):
        self.arena = make_arena(self.SEED, **arena_options)
        self.copier = Copier(self.arena, "TCP" if tcp_only else backend)

    def collect(self, count=1):
        results = []
        while len(results) < count:
            assert select.select([self.copier], [], [], PATIENCE_SEC)[0], "a read was never reported"
            batch = self.copier.finished()
            assert batch
            results += batch
        return results

    def read(self, source, pairs, owner_id="owner", ranges=None):
        self.copier.read("ticket", owner_id, HOST, source, pairs, ranges)
        [(ticket, good)] = self.collect()
        assert ticket == "ticket"
        return good

    def holds(self, seed, pairs):
        """Whether exactly these pages came from the owner with that seed, and no other byte changed."""
        expected, theirs = pattern(self.SEED, self.arena), pattern(seed, self.arena)
        for source, target in pairs:
            expected[target] = theirs[source]
        return torch.equal(words(self.arena), expected)

    def close(self):
        self.copier.close()


class OwnerProcess:
    def __init__(self, seed, folder, device="cpu", layers=3, port=0, backend="DEFAULT"):
        command = [sys.executable, "-m", __name__, *map(str, (seed, folder, device, layers, port, backend))]
        root = Path(__file__).parents[2]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd=root)
        self.source = bytes.fromhex(self.process.stdout.readline().decode())

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)
        os.waitpid(self.process.pid, os.WUNTRACED)

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)

    def close(self):
        with self.process:
            self.process.kill()


if __name__ == "__main__":
    seed, folder, device, layers, port, backend = sys.argv[1:]
    arena = make_arena(int(seed), device, layers=int(layers))
    exporter = Exporter(arena, Path(folder), None, False, int(port), backend=backend)
    print(exporter.source.hex(), flush=True)
    sys.stdin.read()
