"""Looks for slow corners on a CPU: other models, instruction sets, dtypes, sampling and neighbours, over HTTP.

    .venv/bin/python benchmarks/cpu_wide.py [CASE ...] [--against CHECKOUT]

Each case changes one thing from SmolLM2-135M-Instruct in bfloat16. Figures are tokens a second, as medians.
"""

import argparse
import asyncio
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import AsyncExitStack, contextmanager
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import numpy as np
import uvloop
from huggingface_hub import hf_hub_download
from msgspec.structs import astuple
from servers import HERE, MODEL, ekiden_command, running

from ekiden.core.errors import EkidenError
from ekiden.tools.bench.remote import Server
from ekiden.tools.bench.report import summarize
from ekiden.tools.bench.run import read_spec
from ekiden.tools.bench.workload import Timing, Workload, send_checked
from ekiden.tools.client import Piece

USUAL = {
    "one stream": Workload(128, 64, requests=1, concurrency=1),
    "prompt of 800": Workload(800, 1, requests=1, concurrency=1),
    "32 streams": Workload(16, 32, requests=32, concurrency=32),
}
TENFOLD = {
    "one stream at 8,000": Workload(8000, 64, requests=1, concurrency=1),
    "320 streams": Workload(16, 32, requests=320, concurrency=320),
}
COLUMNS = [*USUAL, "one stream at 8,000", "prompt of 8,000", "320 streams"]
RANDOM_MODEL = "random 1.7B"
SMOLLM2_1_7B = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 24}
SMOLLM2_1_7B |= {"num_attention_heads": 32, "num_key_value_heads": 32}
AVX2 = "env", "NUMBA_CPU_NAME=haswell", "NUMBA_CPU_FEATURES=+avx,+avx2,+fma,+f16c"
INT8 = "--quantization", "int8"


class Case(NamedTuple):
    model: str = MODEL
    launcher: tuple[str, ...] = ()
    flags: tuple[str, ...] = ()
    fields: dict[str, Any] | None = None  # of each request
    busy_neighbours: int = 0


CASES = {
    "135M": Case(),
    "int8": Case(flags=INT8),
    "360M": Case("HuggingFaceTB/SmolLM2-360M-Instruct"),
    "1.7B": Case(RANDOM_MODEL, flags=("--load_format", "dummy")),
    "AVX2": Case(launcher=AVX2),
    "AVX2-int8": Case(launcher=AVX2, flags=INT8),
    "float32": Case(flags=("--dtype", "float32")),
    "top-p": Case(fields={"temperature": 1.0, "top_p": 0.9, "seed": 0}),
    "logprobs": Case(fields={"logprobs": 5}),
    "one-core": Case(launcher=("taskset", "--cpu-list", str(min(os.sched_getaffinity(0))))),
    "busy-neighbour": Case(busy_neighbours=1),
}


class Asking(Server):
    """Adds fields to every request."""

    def __init__(self, url: str, fields: dict[str, Any]) -> None:
        super().__init__(url)
        self._fields = fields

    async def request(self, path: str, body: Any = None, hang_up_early: bool = False) -> list[Piece]:
        return await super().request(path, body | self._fields, hang_up_early)


def write_random_model(folder: str) -> str:
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(hf_hub_download(MODEL, name), folder)
    config = json.loads(Path(hf_hub_download(MODEL, "config.json")).read_text())
    Path(folder, "config.json").write_text(json.dumps(config | SMOLLM2_1_7B))
    return folder


@contextmanager
def busy_processes(count: int) -> Iterator[None]:
    processes = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(count)]
    try:
        yield
    finally:
        for process in processes:
            process.kill()
            process.wait()


def rates(load: str, workload: Workload, timings: list[Timing]) -> dict[str, float]:
    report = summarize(workload, 0, timings, None)
    if workload.streams > 1:
        return {load: report.output_tokens_per_s}
    prompt = {f"prompt of {workload.prompt_len:,}": 1e3 * workload.prompt_len / report.ttft_ms.p50}
    return prompt | ({load: 1e3 / report.tpot_ms.p50} if report.tpot_ms else {})


async def time_case(case: Case, loads: dict[str, Workload], checkouts: list[Path], repeats: int) -> list[str]:
    """The checkouts take turns, so that a slow spell of the machine hits all alike."""
    figures = defaultdict(lambda: [[] for _ in checkouts])
    async with AsyncExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        model = write_random_model(folder) if case.model == RANDOM_MODEL else case.model
        vocab_size, clients = read_spec(model).vocab_size, []

        def command(checkout: Path, port: int) -> list[object]:
            return ["env", f"PYTHONPATH={checkout / 'src'}", *case.launcher, *ekiden_command(model, port), *case.flags]

        for checkout in checkouts:
            server, _ = await stack.enter_async_context(running(str(checkout), partial(command, checkout)))
            clients.append(await stack.enter_async_context(Asking(server.url, case.fields or {})))
        stack.enter_context(busy_processes(case.busy_neighbours))
        for load, workload in loads.items():
            for seed in range(repeats if load in USUAL else 1):
                for index, client in enumerate(clients):
                    prompts = workload.prompts(vocab_size, np.random.default_rng([seed, *astuple(workload)]))
                    send = partial(send_checked, partial(client.complete, MODEL), output_len=workload.output_len)
                    timings = await asyncio.gather(*map(send, prompts))
                    for column, rate in rates(load, workload, timings).items():
                        figures[column][index].append(rate)
    return [" → ".join(f"{median(runs):,.0f}" for runs in figures[column] if runs) for column in COLUMNS]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=f"of {' '.join(CASES)}; default all")
    parser.add_argument("--against", type=Path, metavar="CHECKOUT", help="time this one too, and print it first")
    parser.add_argument("--repeats", type=int, default=3, help="runs of each usual load; default %(default)s")
    parser.add_argument("--quick", action="store_true", help="leave out the loads of ten times the size")
    arguments = parser.parse_args()
    if not set(arguments.cases) <= set(CASES) or arguments.repeats < 1:
        parser.error(f"choose cases from {' '.join(CASES)}, and at least one repeat")
    if arguments.against and not (arguments.against / "src/ekiden").is_dir():
        parser.error(f"{arguments.against} is not a checkout of Ekiden")
    checkouts = [arguments.against.resolve(), HERE.parent] if arguments.against else [HERE.parent]
    print("| Case |", " | ".join(COLUMNS), "|\n" + "|---" * (1 + len(COLUMNS)) + "|")
    loads = USUAL if arguments.quick else USUAL | TENFOLD
    for name in arguments.cases:
        cells = uvloop.run(time_case(CASES[name], loads, checkouts, arguments.repeats))
        print(f"| {name} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    try:
        main()
    except EkidenError as error:
        sys.exit(f"error: {error}")
