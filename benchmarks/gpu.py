"""Times Ekiden on a GPU with random weights, by the method of `ekiden bench`. Needs no network.

    PYTHONPATH=src python benchmarks/gpu.py [ROW ...]

Rows on one model share one start of the engine. Each figure is that of the median run.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from ekiden.core.errors import EkidenError
from ekiden.tools.bench.report import Report
from ekiden.tools.bench.roofline import Ceilings
from ekiden.tools.bench.run import bench_model
from ekiden.tools.bench.workload import Workload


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


CONFIGS = {
    "Llama-3.1-8B": llama3(hidden=4096, mlp=14336, layers=32, rope_factor=8.0, tied=False),
    "Llama-3.2-1B": llama3(hidden=2048, mlp=8192, layers=16, rope_factor=32.0, tied=True),
    "tiny": llama3(hidden=512, mlp=256, layers=1, rope_factor=8.0, tied=True) | {"vocab_size": 1024},
}


class Row(NamedTuple):
    model: str
    workload: Workload


ROWS = {
    "G1": Row("Llama-3.1-8B", Workload(input_len=128, output_len=512, requests=1, concurrency=1)),
    "G2": Row("Llama-3.2-1B", Workload(input_len=32, output_len=128, requests=4, concurrency=1)),
    "G7": Row("Llama-3.1-8B", Workload(input_len=128, output_len=128, requests=2048, concurrency=2048)),
    "G8": Row("Llama-3.1-8B", Workload(64, 256, requests=256, concurrency=256, prefix_len=8192, prefixes=4)),
    "smoke": Row("tiny", Workload(input_len=16, output_len=16, requests=8, concurrency=8)),
}
DEFAULT_ROWS = ["G1", "G2", "G7"]


def describe(reports: list[Report]) -> str:
    report = sorted(reports, key=lambda report: report.duration_s)[len(reports) // 2]
    work, limit = report.workload, report.limit
    assert limit
    if report.tpot_ms and limit.tpot_ms:
        figure = f"{report.tpot_ms.p50:.3f} ms a token, {limit.tpot_share:.0%} of the limit, {limit.tpot_ms:.3f}"
    else:
        figure = (
            f"{report.output_tokens_per_s:,.0f} tok/s, {limit.share:.0%} of the limit, {limit.output_tokens_per_s:,.0f}"
        )
    runs = " ".join(f"{run.duration_s:.2f}" for run in reports)
    return f"{work.streams} x {work.prompt_len} / {work.output_len}: {figure} (runs of {runs} s)"


def run_model(model: str, rows: list[str], arguments: argparse.Namespace) -> dict[str, list[Report]]:
    options = {"device": "cuda", "load_format": "dummy", **arguments.options}
    runs = [(ROWS[row].workload, seed) for row in rows for seed in range(arguments.repeats)]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(CONFIGS[model]))
        worker, reports = bench_model(folder, options, runs, arguments.ceilings and Ceilings(*arguments.ceilings))
    print(f"{model}, {worker.dtype}, {worker.device_name} ({reports[0].limit.ceilings})")
    results = {row: [report for report in reports if report.workload == ROWS[row].workload] for row in rows}
    for row in rows:
        print(f"  {row}  {describe(results[row])}", flush=True)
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
