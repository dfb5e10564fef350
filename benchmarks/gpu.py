"""Times Ekiden on a GPU with random weights, by the method of `ekiden bench`. Needs no network.

    PYTHONPATH=src python benchmarks/gpu.py [ROW ...]

Rows on one model share one start of the engine. Each figure is that of the median run.
G9 and G10 start `ekiden serve` on a loopback port.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from itertools import count
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple
from unittest import mock

import msgspec
import servers
import uvloop
from tokenizers import Tokenizer, decoders, models

from ekiden.core.errors import EkidenError
from ekiden.tools.bench.report import Report, summarize
from ekiden.tools.bench.roofline import Ceilings, Roofline
from ekiden.tools.bench.run import Run, bench_model
from ekiden.tools.bench.workload import Workload, measure


def llama3(hidden: int, mlp: int, layers: int, rope_factor: float, tied: bool) -> dict[str, Any]:
    rope = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
    return {
        "architectures": ["LlamaForCausalLM"],
        "dtype": "bfloat16",
        "vocab_size": 128256,
        "max_position_embeddings": 131072,
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_hidden_layers": layers,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "rms_norm_eps": 1e-5,
        "rope_theta": 500000.0,
        "rope_scaling": {"rope_type": "llama3", "factor": rope_factor, **rope},
        "tie_word_embeddings": tied,
    }


def qwen3(hidden: int, mlp: int, layers: int, heads: int) -> dict[str, Any]:
    return {
        "architectures": ["Qwen3ForCausalLM"],
        "dtype": "bfloat16",
        "vocab_size": 151936,
        "max_position_embeddings": 40960,
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "rope_theta": 1000000.0,
    }


LLAMA_8B = llama3(hidden=4096, mlp=14336, layers=32, rope_factor=8.0, tied=False)
QWEN3_8B = qwen3(hidden=4096, mlp=12288, layers=36, heads=32)
BLOCK_FP8 = {
    "quantization_config": {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
}
CONFIGS = {
    "Llama-3.1-8B": LLAMA_8B,
    # With fixed scales for the inputs, like NVIDIA's checkpoint.
    "Llama-3.1-8B-FP8": LLAMA_8B | {"quantization_config": {"quant_method": "fp8", "activation_scheme": "static"}},
    "Qwen3-8B-FP8": QWEN3_8B | BLOCK_FP8,
    "Qwen3-32B-FP8": qwen3(hidden=5120, mlp=25600, layers=64, heads=64) | BLOCK_FP8,
    "Llama-3.2-1B": llama3(hidden=2048, mlp=8192, layers=16, rope_factor=32.0, tied=True),
    "tiny": llama3(hidden=512, mlp=256, layers=4, rope_factor=8.0, tied=True) | {"vocab_size": 1024},
}
MODEL_OPTIONS = {"Llama-3.1-8B-FP8": {"kv_cache_config": {"dtype": "fp8"}}}
NO_DRAFTS = {"speculative_config": {"max_draft_len": 0}}  # random weights fall into loops that a drafter would guess


class Row(NamedTuple):
    model: str
    workload: Workload
    sampling: Mapping[str, Any] = {}


ROWS = {
    "G1": Row("Llama-3.1-8B", Workload(input_len=128, output_len=512, requests=1, concurrency=1)),
    "G2": Row("Llama-3.2-1B", Workload(input_len=32, output_len=128, requests=4, concurrency=1)),
    "G3": Row("Qwen3-8B-FP8", Workload(input_len=256, output_len=256, requests=4, concurrency=4)),
    "G4": Row("Llama-3.1-8B-FP8", Workload(input_len=128, output_len=128, requests=2048, concurrency=2048)),
    "G5": Row("Llama-3.1-8B-FP8", Workload(input_len=1000, output_len=1000, requests=448, concurrency=448)),
    "G6": Row("Llama-3.1-8B-FP8", Workload(input_len=2048, output_len=128, requests=384, concurrency=384)),
    "G7": Row("Llama-3.1-8B", Workload(input_len=128, output_len=128, requests=2048, concurrency=2048)),
    "G8": Row("Llama-3.1-8B", Workload(64, 256, requests=256, concurrency=256, prefix_len=8192, prefixes=4)),
    "G9": Row("Llama-3.2-1B", Workload(input_len=128, output_len=512, requests=512, concurrency=512)),
    "G10": Row("Llama-3.1-8B", Workload(input_len=1, output_len=1, requests=1, concurrency=1)),
    "32B": Row("Qwen3-32B-FP8", Workload(input_len=128, output_len=128, requests=1, concurrency=1)),
    "smoke": Row("tiny", Workload(input_len=16, output_len=16, requests=8, concurrency=8)),
}
DEFAULT_ROWS = ["G1", "G2", "G7"]
# So few streams start together, and the time of a token is that of a decoding step.
MOST_STREAMS_IN_STEP = 4


def describe(reports: list[Report]) -> str:
    report = sorted(reports, key=lambda report: report.duration_s)[len(reports) // 2]
    work, limit = report.workload, report.limit
    assert limit
    if work.output_len == 1:
        figure = f"{report.duration_s / work.requests * 1000:,.0f} ms a prompt, {limit.share:.0%} of the limit"
    elif report.tpot_ms and limit.tpot_ms:
        figure = f"{report.tpot_ms.p50:.3f} ms a token, {limit.tpot_share:.0%} of the limit, {limit.tpot_ms:.3f}"
    else:
        figure = (
            f"{report.output_tokens_per_s:,.0f} tok/s, {limit.share:.0%} of the limit, {limit.output_tokens_per_s:,.0f}"
        )
        if report.tpot_ms and report.setup and work.requests == work.streams <= MOST_STREAMS_IN_STEP:
            spec = report.setup.spec
            least_ms = 1e3 * Roofline(spec, spec.dtype, limit.ceilings).decode_step_seconds(work, work.streams)
            figure += f"; {report.tpot_ms.p50:.3f} ms a token, {least_ms / report.tpot_ms.p50:.0%} of {least_ms:.3f}"
    runs = " ".join(f"{run.duration_s:.2f}" for run in reports)
    return f"{work.streams} x {work.prompt_len} / {work.output_len}: {figure} (runs of {runs} s)"


@contextmanager
def model_folder(model: str) -> Iterator[str]:
    """With a tokenizer of the model's size, so that the front pays for turning tokens into text."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(CONFIGS[model]))
        tokenizer = Tokenizer(models.BPE({f"Ġw{token}": token for token in range(CONFIGS[model]["vocab_size"])}, []))
        tokenizer.decoder = decoders.ByteLevel()
        tokenizer.save(f"{folder}/tokenizer.json")
        yield folder


def serve_command(folder: str, cache: str | None, port: int, _: Workload) -> list[object]:
    environment = ["/usr/bin/env", f"TRITON_CACHE_DIR={cache}"] if cache else []
    flags = ["--config", f"{folder}/options.yaml", "--served_model_name", servers.MODEL, "--port", port]
    return [*environment, sys.executable, "-m", "ekiden", "serve", folder, *flags]


async def time_starts(folder: str, repeats: int) -> None:
    seconds = []
    with tempfile.TemporaryDirectory() as cache:
        servers.COMMANDS["gpu"] = partial(serve_command, folder, cache)
        for _ in range(1 + repeats):
            launched = time.perf_counter()
            async with servers.serving("gpu", ROWS["G10"].workload):
                seconds.append(time.perf_counter() - launched)
    print(f"  G10  launch to first token: {median(seconds[1:]):.1f} s; {seconds[0]:.1f} s with an empty kernel cache")


async def time_http(folder: str, vocab_size: int, direct: list[Report]) -> None:
    workload, rates = direct[0].workload, []
    servers.COMMANDS["gpu"] = partial(serve_command, folder, None)
    async with servers.serving("gpu", workload) as (server, _):
        for seed in range(len(direct)):
            timings = await measure(partial(server.complete, servers.MODEL), workload, vocab_size, seed)
            rates.append(summarize(workload, seed, timings, None).output_tokens_per_s)
    ratio = median(rates) / median(report.output_tokens_per_s for report in direct)
    share = median(rates) / direct[0].limit.output_tokens_per_s
    print(f"  G9  the same over HTTP: {median(rates):,.0f} tok/s, {share:.0%} of the limit, {ratio:.2f} times that")


def time_apart(folder: str, options: dict[str, Any], ceilings: Ceilings | None, shared: list[Report]) -> None:
    """No option turns the shared reads off, so the worker is kept from learning which sequences share pages."""
    Path(folder, "sitecustomize.py").write_text(
        "import sys\n"
        "if 'ekiden.worker' in sys.orig_argv:\n"
        "    from ekiden.worker.kernels.cuda.pieces import Cutter\n"
        "    Cutter.note_pages = lambda *_: None\n"
    )
    with mock.patch.dict(os.environ, PYTHONPATH=os.pathsep.join([folder, *sys.path])):
        _, apart = bench_model(folder, options, runs_of(["G8"], len(shared)), ceilings)
    rate, shared_rate = (median(report.output_tokens_per_s for report in reports) for reports in (apart, shared))
    print(
        f"  G8  reading each request's prefix apart: {rate:,.0f} tok/s; sharing is {shared_rate / rate:.2f} times that"
    )


def runs_of(rows: list[str], repeats: int) -> list[Run]:
    """Each has a seed of its own, so that none finds another's prompts in the cache."""
    seeds = count()
    return [Run(ROWS[row].workload, next(seeds), ROWS[row].sampling) for row in rows for _ in range(repeats)]


def run_model(model: str, rows: list[str], arguments: argparse.Namespace) -> dict[str, list[Report]]:
    options = {
        "device": "cuda",
        "load_format": "dummy",
        **NO_DRAFTS,
        **MODEL_OPTIONS.get(model, {}),
        **arguments.options,
    }
    results: dict[str, list[Report]] = {row: [] for row in rows if row != "G10"}
    with model_folder(model) as folder:
        Path(folder, "options.yaml").write_text(json.dumps(options))
        if runs := runs_of(list(results), arguments.repeats):
            worker, reports = bench_model(folder, options, runs, arguments.ceilings and Ceilings(*arguments.ceilings))
            print(f"{model}, {worker.dtype}, {worker.device_name} ({reports[0].limit.ceilings})")
            for index, row in enumerate(results):
                results[row] = reports[index * arguments.repeats :][: arguments.repeats]
                print(f"  {row}  {describe(results[row])}", flush=True)
        if "G8" in rows:
            time_apart(folder, options, results["G8"][0].limit.ceilings, results["G8"])
        if "G9" in rows:
            uvloop.run(time_http(folder, CONFIGS[model]["vocab_size"], results["G9"]))
        if "G10" in rows:
            uvloop.run(time_starts(folder, arguments.repeats))
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", default=DEFAULT_ROWS, help=f"of {' '.join(ROWS)}; default %(default)s")
    parser.add_argument("--repeats", type=int, default=3, help="runs of each row; default %(default)s")
    parser.add_argument("--ceilings", type=float, nargs=2, metavar=("GB/S", "GFLOP/S"), help="instead of measuring")
    parser.add_argument("--options", type=json.loads, default={}, help="keyword arguments of LLM, as JSON")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every run's report here")
    arguments = parser.parse_args()
    if not set(arguments.rows) <= ROWS.keys() or arguments.repeats < 1:
        parser.error(f"choose rows from {' '.join(ROWS)}, and at least one repeat")
    results: dict[str, list[Report]] = {}
    for model in CONFIGS:
        if rows := [row for row in ROWS if row in arguments.rows and ROWS[row].model == model]:
            results |= run_model(model, rows, arguments)
            if arguments.json:
                arguments.json.write_bytes(msgspec.json.encode(results))


if __name__ == "__main__":
    try:
        main()
    except EkidenError as error:
        sys.exit(f"error: {error}")
