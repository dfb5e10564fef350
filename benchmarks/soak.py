"""`ekiden stress` on a 2 + 2 cluster of a random model, while its workers are killed in turn. Needs no network.

    PYTHONPATH=src python benchmarks/soak.py --device cuda
    PYTHONPATH=src python benchmarks/soak.py --device cpu --requests 9000 --concurrency 64 --output-len 64

The time that the load takes grows with --output-len. The exit code is 0 if the stress test passes, a worker was
killed, and memory is flat: no peak in the load's last third is over 5% above the peak before it. With
--kill-every 0 the stress test alone decides.
"""

import argparse
import asyncio
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import cycle
from pathlib import Path

import psutil
import uvloop
from speculation import write_eagle_head
from structured_inputs import make_tokenizer

from ekiden.tools.client import Client
from ekiden.tools.stress.cluster import ClusterInfo
from ekiden.tools.stress.run import SENDING, stress

MAX_GROWTH = 0.05
SAMPLE_SEC, PRINT_SEC = 1.0, 10.0
# Layers, hidden size, vocabulary and the tokens in each worker's pool: 1.0 billion and 1.1 million parameters.
SIZES = {"cuda": (16, 2048, 32000, 2**18), "cpu": (4, 128, 1000, 2**15)}


@contextmanager
def serving(device: str, all_features: bool) -> Iterator[tuple[str, psutil.Process]]:
    layers, hidden, vocabulary, pool_tokens = SIZES[device.partition(":")[0]]
    config = {
        "architectures": ["LlamaForCausalLM"],
        "dtype": "bfloat16",
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": 4 * hidden,
        "num_attention_heads": hidden // 64,
        "num_key_value_heads": max(hidden // 256, 1),
        "vocab_size": vocabulary,
        "tie_word_embeddings": True,
        "max_position_embeddings": 8192,
    }
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        make_tokenizer(vocabulary).save(f"{folder}/tokenizer.json")
        options = {"load_format": "dummy", "prefill": 2, "decode": 2, "device": device, "router": "kv_cache_aware"}
        options["kv_cache_config"] = {"max_tokens": pool_tokens, "dtype": "fp8" if all_features else "auto"}
        if all_features:
            Path(folder, "head").mkdir()
            options |= {"quantization": "fp8", "speculative_config": write_eagle_head(f"{folder}/head", config)}
        Path(folder, "options.yaml").write_text(json.dumps(options))
        command = [sys.executable, "-m", "ekiden", "serve", folder, "--config", f"{folder}/options.yaml"]
        command += ["--port", str(port)]
        with psutil.Popen(command) as front:
            try:
                while front.poll() is None and not front.net_connections("tcp"):
                    time.sleep(0.1)
                yield f"http://127.0.0.1:{port}", front
            finally:
                if front.poll() is None:
                    front.terminate()


def memory_mib(front: psutil.Process, on_gpu: bool) -> dict[str, float]:
    workers = []
    for child in front.children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            workers.append(child.memory_info().rss / 2**20)
    # One worker's growth would hide in the sum behind another's restart.
    used = {
        "front": front.memory_info().rss / 2**20,
        "workers": sum(workers),
        "largest worker": max(workers, default=0),
    }
    if on_gpu:
        query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
        used["GPU"] = sum(map(float, subprocess.check_output(query).split()))
    return used


class Soak:
    def __init__(self, url: str, front: psutil.Process, arguments: argparse.Namespace) -> None:
        self.url, self.front, self.arguments = url, front, arguments
        self.samples: list[dict[str, float]] = []
        self.kills = self.ended = 0
        self.began, self.over = asyncio.Event(), asyncio.Event()

    async def run(self) -> bool:
        given = self.arguments
        async with Client(self.url) as client:
            await client.request("/health")  # answered once the workers have loaded
        async with asyncio.TaskGroup() as group:
            jobs = [self.sample_memory(), *([self.kill_workers()] if given.kill_every else [])]
            tasks = [group.create_task(job) for job in jobs]
            client = Client(self.url)
            report = await stress(client, given.requests, given.concurrency, given.seed, self.follow, given.output_len)
            for task in tasks:
                task.cancel()
        print(f"\n{report}\n\nWorkers killed: {self.kills}")
        async with Client(self.url) as client:
            workers = (await client.fetch("/cluster_info", dict))["workers"]
        print({field: sum(one[field] for one in workers) for field in ("drafted_tokens", "accepted_tokens")})
        return report.passed and (not given.kill_every or (self.judge_memory() and self.kills > 0))

    def follow(self, stage: str, done: int, total: int) -> None:
        self.ended = done
        (self.began if stage == SENDING else self.over).set()

    async def kill_workers(self) -> None:
        await self.began.wait()
        await asyncio.sleep(self.arguments.kill_every / 2)
        async with Client(self.url) as client:
            for role in cycle(["generation", "context"]):
                workers = (await client.fetch("/cluster_info", ClusterInfo)).workers
                if self.over.is_set():
                    return
                ours = {child.pid for child in self.front.children()}
                # Workers are listed as they joined, so this is the oldest.
                if victim := next((one for one in workers if one.role == role and one.pid in ours), None):
                    os.kill(victim.pid, signal.SIGKILL)
                    self.kills += 1
                    print(f"killed {role} worker {victim.id}, with {victim.routed_requests} requests", flush=True)
                await asyncio.sleep(self.arguments.kill_every)

    async def sample_memory(self) -> None:
        await self.began.wait()
        started = print_at = time.monotonic()
        while not self.over.is_set():
            self.samples.append(await asyncio.to_thread(memory_mib, self.front, self.arguments.device != "cpu"))
            if time.monotonic() >= print_at:
                print_at += PRINT_SEC
                sizes = ", ".join(f"{name} {mib:,.0f}" for name, mib in self.samples[-1].items())
                print(f"{time.monotonic() - started:4.0f} s {self.ended:6} requests; MiB: {sizes}", flush=True)
            await asyncio.sleep(SAMPLE_SEC)

    def judge_memory(self) -> bool:
        """By peaks, since every kill makes a dip."""
        if not (third := len(self.samples) // 3):
            print("The load was too short to judge memory.")
            return False
        parts, flat = (self.samples[:third], self.samples[third:-third], self.samples[-third:]), True
        print("Peak MiB in each third of the load:")
        for name in self.samples[0]:
            first, middle, last = (max(sample[name] for sample in part) for part in parts)
            growth = last / max(first, middle) - 1
            verdict = "GREW" if growth > MAX_GROWTH else "flat"
            print(f"  {name:<15}{first:8,.0f}{middle:8,.0f}{last:8,.0f}  {growth:+.1%} {verdict}")
            flat &= growth <= MAX_GROWTH
        return flat


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cuda", help="cpu, cuda or cuda:N")
    parser.add_argument("--requests", type=int, default=10_000)
    parser.add_argument("--concurrency", type=int, default=512)
    parser.add_argument("--output-len", type=int, default=640, help="the longest reply; the mean is half of it")
    parser.add_argument(
        "--kill-every", type=float, default=30, help="seconds; the first kill comes after half; 0 is never"
    )
    parser.add_argument("--all-features", action="store_true", help="FP8 weights and KV, and an EAGLE-3 head")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    with serving(arguments.device, arguments.all_features) as (url, front):
        passed = uvloop.run(Soak(url, front, arguments).run())
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
