"""The first token of a 4k prompt that is found in the host or disk tier, against computing it.

    python benchmarks/tiers.py cpu  # SmolLM2-135M
    python benchmarks/tiers.py gpu  # random Llama-3.1-8B shapes

The pool holds one prompt, so each evicts the one before. For the disk, the engine is started again and the files are
dropped from the system's cache.
"""

import argparse
import os
import random
import tempfile
import time
from contextlib import nullcontext
from pathlib import Path
from statistics import median

from gpu import model_folder
from servers import MODEL

from ekiden import LLM, SamplingParams

LENGTH = 4096
PROMPTS = [random.Random(seed).choices(range(1000), k=LENGTH + 1) for seed in range(4)]


def first_token_ms(llm: LLM, cached: bool, pause_sec: float) -> float:
    times = []
    for prompt in PROMPTS:
        time.sleep(pause_sec)  # for the prompt before to be saved
        start = time.perf_counter()
        result = llm.generate(prompt, SamplingParams(max_tokens=1))
        times.append(1000 * (time.perf_counter() - start))
        assert (result.cached_tokens == LENGTH) == cached, result.cached_tokens
    return median(times)


def drop_from_cache(folder: str) -> None:
    for path in filter(Path.is_file, Path(folder).rglob("*")):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def main(on_gpu: bool, tiers: list[str]) -> None:
    size, options = (3 << 30, {"load_format": "dummy"}) if on_gpu else (1 << 30, {"device": "cpu"})

    def start(**kv: object) -> LLM:
        return LLM(model, max_seq_len=LENGTH + 64, kv_cache_config={"max_tokens": LENGTH + 64, **kv}, **options)

    def report(tier: str, computed_ms: float, found_ms: float) -> None:
        print(
            f"{tier}: {found_ms:.1f} ms, against {computed_ms:.1f} computed: {computed_ms / found_ms:.1f}x", flush=True
        )

    with model_folder("Llama-3.1-8B") if on_gpu else nullcontext(MODEL) as model, tempfile.TemporaryDirectory() as path:
        if "host" in tiers:
            with start(host_cache_size=size) as llm:
                report("host", first_token_ms(llm, False, 0.1), first_token_ms(llm, True, 0.1))
        if "disk" in tiers:
            with start(disk_cache_size=size, disk_cache_path=path) as llm:
                computed_ms = first_token_ms(llm, False, 1.0)
            drop_from_cache(path)
            with start(disk_cache_size=size, disk_cache_path=path) as llm:
                report("disk", computed_ms, first_token_ms(llm, True, 1.0))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("device", choices=["cpu", "gpu"])
    parser.add_argument("--tiers", nargs="+", choices=["host", "disk"], default=["host", "disk"])
    arguments = parser.parse_args()
    main(arguments.device == "gpu", arguments.tiers)
