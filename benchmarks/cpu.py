"""Times Ekiden and its CPU peers in turn over HTTP, on SmolLM2-135M-Instruct in bfloat16 or with 8-bit weights.

    benchmarks/setup_peers                       once
    .venv/bin/python benchmarks/cpu.py [ROW ...]

Every engine gets the same prompts, and the engines take turns within each repeat, so that a slow spell of the machine
hits all alike. Figures are medians. The limit uses the best ceilings seen during the run.
"""

import argparse
import asyncio
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import AsyncExitStack, contextmanager
from functools import partial
from pathlib import Path
from statistics import median
from typing import NamedTuple

import msgspec
import psutil
import uvloop
from cpu_chart import Rate, draw, lead
from huggingface_hub.constants import HF_HUB_CACHE
from rich import box
from rich.console import Console
from rich.table import Table
from servers import COMMANDS, MODEL, ekiden_command, running, serving

from ekiden.core.config import parse_options
from ekiden.core.errors import EkidenError
from ekiden.core.spec import apply_options
from ekiden.tools.bench.report import Report, summarize
from ekiden.tools.bench.roofline import Ceilings, Roofline, measure_ceilings
from ekiden.tools.bench.run import read_spec
from ekiden.tools.bench.workload import Timing, Workload, measure
from ekiden.worker.machine import usable_cores

DTYPE = "bfloat16"
MAX_FOREIGN_CORES = 0.1
ENGINES = list(COMMANDS)


def timed_command(engine: str, quantization: str | None, workload: Workload, port: int) -> list[object]:
    """Ekiden rounds its weights as it loads them, and the peers have a copy of the model."""
    words = COMMANDS[engine](port, workload)
    if engine == "ekiden":
        return [*words, "--quantization", quantization] if quantization else words
    stem = f"model-{quantization}" if quantization else "model"
    return [word.with_stem(stem) if isinstance(word, Path) and word.stem == "model" else word for word in words]


def decode_rate(report: Report) -> Rate:
    return Rate(1e3 / report.tpot_ms.p50, report.limit.tpot_share)


def prefill_rate(report: Report) -> Rate:
    return Rate(report.workload.requests * report.workload.prompt_len / report.duration_s, report.limit.share)


def output_rate(report: Report) -> Rate:
    return Rate(report.output_tokens_per_s, report.limit.share)


class Row(NamedTuple):
    title: str
    workload: Workload
    rate: Callable[[Report], Rate]
    quantization: str | None = None


ONE_STREAM, PREFILL = Workload(128, 128, requests=2, concurrency=1), Workload(1024, 1, requests=3, concurrency=1)
ROWS = {
    "C1": Row("one stream, 128 / 128, decoding", ONE_STREAM, decode_rate),
    "C2": Row("one stream, 8-bit weights", ONE_STREAM, decode_rate, "int8"),
    "C3": Row("prefill of 1,024", PREFILL, prefill_rate),
    "C3-int8": Row("prefill of 1,024, 8-bit weights", PREFILL, prefill_rate, "int8"),
    "C4": Row("32 streams, 64 requests, 128 / 128", Workload(128, 128, requests=64, concurrency=32), output_rate),
    "C5": Row("16 streams, 1024 / 128", Workload(1024, 128, requests=16, concurrency=16), output_rate),
}
START_ROWS = {"C6": "launch to first token, s", "C7": "resident memory when idle, MB"}


@contextmanager
def warning_if_disturbed(name: str) -> Iterator[None]:
    """The peers' threads spin as they wait for each other, so a busy neighbour can slow them fifty times over."""

    def foreign_cpu_seconds() -> float:
        machine, ours = psutil.cpu_times(), os.times()
        return machine.user + machine.nice + machine.system - sum(ours[:4])  # with the children that have ended

    started, before = time.perf_counter(), foreign_cpu_seconds()
    yield
    cores = (foreign_cpu_seconds() - before) / (time.perf_counter() - started)
    if cores > MAX_FOREIGN_CORES:
        print(f"WARNING: other processes used {cores:.2f} cores during {name}; do not trust its figures", flush=True)


async def time_row(name: str, engines: list[str], repeats: int, vocab_size: int) -> dict[str, list[list[Timing]]]:
    _, workload, _, quantization = ROWS[name]
    commands = {engine: partial(timed_command, engine, quantization, workload) for engine in engines}
    runs: dict[str, list[list[Timing]]] = {engine: [] for engine in engines}
    async with AsyncExitStack() as stack:
        servers = {engine: (await stack.enter_async_context(running(engine, commands[engine])))[0] for engine in runs}
        for seed in range(repeats):
            for engine, server in servers.items():
                await asyncio.sleep(0.3)  # the last engine's threads spin for a while before they sleep
                print(f"{name}, repeat {seed + 1} of {repeats}: {engine}", file=sys.stderr)
                runs[engine].append(await measure(partial(server.complete, MODEL), workload, vocab_size, seed))
    return runs


async def time_starts(engines: list[str], repeats: int) -> dict[str, dict[str, list[float]]]:
    figures = {name: {engine: [] for engine in engines} for name in START_ROWS}
    for _ in range(repeats):
        for engine in engines:
            launched = time.perf_counter()
            async with serving(engine, ROWS["C4"].workload) as (_, pid):
                figures["C6"][engine].append(time.perf_counter() - launched)
                family = [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]
                figures["C7"][engine].append(sum(process.memory_info().rss for process in family) / 1e6)
    return figures


def import_torch_seconds() -> float:
    started = time.perf_counter()
    subprocess.run([sys.executable, "-c", "import os, torch; os._exit(0)"], check=True)
    return time.perf_counter() - started


async def cold_start_seconds() -> float:
    with tempfile.TemporaryDirectory() as empty:
        # The model stays where it is: the hub's cache follows the same variable.
        caches = ["env", f"XDG_CACHE_HOME={empty}", f"HF_HUB_CACHE={HF_HUB_CACHE}"]
        launched = time.perf_counter()
        async with running("ekiden", lambda port: [*caches, *ekiden_command(MODEL, port)]):
            return time.perf_counter() - launched


def median_rate(rate: Callable[[Report], Rate], runs: list[Report]) -> Rate:
    return Rate(*map(median, zip(*map(rate, runs), strict=True)))


def speed_cells(rates: dict[str, Rate]) -> list[str]:
    first = next(iter(rates.values()))
    return [*map(str, rates.values()), f"{first.tokens_per_s / first.share:,.0f}", lead(rates)]


def time_speeds(names: list[str], engines: list[str], repeats: int) -> dict[str, dict[str, list[Report]]]:
    spec = read_spec(MODEL)
    timings, seen = {}, []
    for name in names:
        seen.append(measure_ceilings("cpu", DTYPE, usable_cores()))
        print(f"Ceilings before {name}: {seen[-1]}", flush=True)
        with warning_if_disturbed(name):
            timings[name] = uvloop.run(time_row(name, engines, repeats, spec.vocab_size))
    best = Ceilings(max(one.read_gb_per_s for one in seen), max(one.matmul_gflop_per_s for one in seen))
    specs = {name: apply_options(spec, parse_options({"quantization": ROWS[name].quantization})) for name in names}
    rooflines = {name: Roofline(specs[name], DTYPE, best) for name in names}
    return {
        name: {
            engine: [summarize(ROWS[name].workload, seed, run, rooflines[name]) for seed, run in enumerate(runs)]
            for engine, runs in timings[name].items()
        }
        for name in names
    }


def main() -> None:
    every_row = [*ROWS, *START_ROWS]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", default=every_row, help=f"of {' '.join(every_row)}; default all")
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=ENGINES, help="default all")
    parser.add_argument("--repeats", type=int, default=3, help="runs of each row; default %(default)s")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every run's figures here")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="also draw the speeds here, as SVG")
    arguments = parser.parse_args()
    if not set(arguments.rows) <= set(every_row) or arguments.repeats < 1:
        parser.error(f"choose rows from {' '.join(every_row)}, and at least one repeat")
    engines, repeats = list(dict.fromkeys(arguments.engines)), arguments.repeats

    table = Table("Row", "Work", *engines, "Limit", "Ekiden / best peer", box=box.MARKDOWN)
    speeds, starts = {}, {}
    if names := [name for name in ROWS if name in arguments.rows]:
        speeds = time_speeds(names, engines, repeats)
        bars = {}
        for name in names:
            title, _, rate, _ = ROWS[name]
            bars[title] = {engine: median_rate(rate, runs) for engine, runs in speeds[name].items()}
            table.add_row(name, f"{title}, tok/s", *speed_cells(bars[title]))
        if arguments.chart:
            arguments.chart.write_text(draw(f"{Path(MODEL).name} over HTTP on {usable_cores()} cores, tok/s", bars))
    if START_ROWS.keys() & arguments.rows:
        with warning_if_disturbed("the starts"):
            starts = uvloop.run(time_starts(engines, repeats))
        print(f"`import torch` alone: {median(import_torch_seconds() for _ in range(repeats)):.2f} s")
        if "ekiden" in engines and "C6" in arguments.rows:
            print(f"Ekiden's launch with an empty kernel cache: {uvloop.run(cold_start_seconds()):.1f} s")
        for name, title in START_ROWS.items():
            table.add_row(name, title, *(f"{median(runs):.4g}" for runs in starts[name].values()))
    Console(width=160).print(table, "In brackets: the share of the limit.", highlight=False)
    if arguments.json:
        arguments.json.write_bytes(msgspec.json.encode(speeds | starts))


if __name__ == "__main__":
    try:
        main()
    except EkidenError as error:
        sys.exit(f"error: {error}")
