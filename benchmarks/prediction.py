"""How well `ekiden simulate` predicts a live cluster of two CPU workers, on SmolLM2-135M-Instruct. Needs two cores.

    .venv/bin/python benchmarks/prediction.py [--scale 1]

One worker is measured on equal random requests, while a second does the same on the other core: in the cluster, too,
they share the memory bus. The fit then predicts a trace of mixed lengths with shared prefixes, which it has not seen,
and `ekiden bench --trace` replays that on two workers, and on a prefill and a decode worker. All through the commands.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ENGINE = f"{MODEL} --device cpu --cpu_threads 1 --log_level warning"
# (input, output, requests, concurrency): between them they vary the batch, the prompt and the history.
WORKLOADS = ((64, 128, 3, 1), (1536, 64, 4, 4), (64, 128, 32, 16), (512, 128, 8, 8))
LAYOUTS = ("--workers 2", "--prefill 1 --decode 1")
REQUESTS, CONCURRENCY, BLOCK = 64, 16, 64
FIGURES = ("output_tokens_per_s", "hit_rate", "ttft_p50_ms", "ttft_p90_ms", "tpot_p50_ms")


def ekiden(words: str, *more: object) -> str:
    command = [sys.executable, "-m", "ekiden", *words.split(), *map(str, more), "--json"]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def make_trace(requests: int) -> str:
    rng, lines = random.Random(0), []
    for index in range(requests):
        length, prefix = rng.randrange(200, 1000), rng.randrange(4)
        ids = [f"shared {prefix} {block}" if block < 3 else f"own {index} {block}" for block in range(length // BLOCK)]
        lines.append({"timestamp": 0, "input_length": length, "output_length": rng.randrange(16, 200), "hash_ids": ids})
    return "\n".join(map(json.dumps, lines))


def measure(scale: float) -> str:
    reports = ""
    for inputs, outputs, requests, concurrency in WORKLOADS:
        work = f"--input-len {inputs} --output-len {outputs} --requests {max(round(scale * requests), 1)}"
        # The ceilings are not used, and giving any skips their measurement.
        command = f"bench {ENGINE} {work} --concurrency {concurrency} --ceilings 1 1"
        with ThreadPoolExecutor() as pool:
            reports += "".join(pool.map(ekiden, [command] * 2))
    return reports


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the numbers of requests")
    scale = parser.parse_args().scale
    with tempfile.TemporaryDirectory() as folder:
        trace, reports = Path(folder, "trace.jsonl"), Path(folder, "reports.jsonl")
        trace.write_text(make_trace(max(round(scale * REQUESTS), 1)))
        reports.write_text(measure(scale))
        for layout in LAYOUTS:
            load = f"{layout} --concurrency {CONCURRENCY} --trace"
            predicted = json.loads(ekiden(f"simulate {load}", trace, "--fit", reports))
            live = json.loads(ekiden(f"bench {ENGINE} {load}", trace))
            print(f"{layout}: {predicted['machine']}\n{'':22}{'live':>10}{'predicted':>11}{'error':>8}")
            for name in FIGURES:
                error = f"{predicted[name] / live[name] - 1:+.1%}" if live[name] else ""
                print(f"  {name:<20}{live[name]:>10,.2f}{predicted[name]:>11,.2f}{error:>8}", flush=True)


if __name__ == "__main__":
    main()
