"""What disaggregation costs and buys on a CPU, through `LLM`, on SmolLM2-135M-Instruct. Needs two cores.

    .venv/bin/python benchmarks/disaggregation.py [--repeats 3]

D2  the first token of a 4k prompt on an idle pair, against one worker with the prefill worker's one thread
D3  the gaps of a running stream while 4k prompts arrive: a pair with one thread each, against one worker with two

The engines take turns, each prompt is new, and figures are medians.
"""

import argparse
import random
import time
from collections.abc import Callable
from statistics import median

import numpy as np

from ekiden import LLM, SamplingParams

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
OPTIONS = {"device": "cpu", "speculative_config": {"max_draft_len": 0}}  # random prompts would flatter a drafter
PROMPT_TOKENS = 4096
# In D3 this many prompts arrive, each after the stream has gained `ARRIVAL_TOKENS` more.
ARRIVALS, ARRIVAL_TOKENS = 3, 32

rng = random.Random(0)


def new_prompt(length: int) -> list[int]:
    return rng.choices(range(1000, 40000), k=length)


def first_token_ms(llm: LLM) -> float:
    prompt, started = new_prompt(PROMPT_TOKENS), time.perf_counter()
    llm.generate(prompt, SamplingParams(max_tokens=1), use_tqdm=False)
    return 1000 * (time.perf_counter() - started)


def p99_gap_ms(llm: LLM) -> float:
    """The stream runs until the last prompt has its token, so that every handoff falls within it."""
    stream = llm.generate_async(new_prompt(32), SamplingParams(max_tokens=None, ignore_eos=True), streaming=True)
    times, prompts = [], []
    for _ in stream:
        times.append(time.perf_counter())
        if len(prompts) < min(len(times) // ARRIVAL_TOKENS, ARRIVALS):
            prompts.append(llm.generate_async(new_prompt(PROMPT_TOKENS), SamplingParams(max_tokens=1)))
        if len(prompts) == ARRIVALS and all(prompt.finished for prompt in prompts):
            stream.abort()
            break
    gaps_ms = 1000 * np.diff(times)
    print(f"    {len(gaps_ms)} gaps: median {np.median(gaps_ms):.1f} ms, longest {gaps_ms.max():.0f} ms")
    return float(np.percentile(gaps_ms, 99))


def compare(measure: Callable[[LLM], float], single: LLM, pair: LLM, repeats: int) -> tuple[float, float]:
    runs = [(measure(single), measure(pair)) for _ in range(repeats)]
    alone, split = zip(*runs, strict=True)
    return median(alone), median(split)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--repeats", type=int, default=3)
    repeats = parser.parse_args().repeats
    with LLM(MODEL, prefill=1, decode=1, cpu_threads=1, **OPTIONS) as pair:
        with LLM(MODEL, cpu_threads=1, **OPTIONS) as single:
            alone, split = compare(first_token_ms, single, pair, repeats)
        print(f"D2  first token: one worker {alone:.0f} ms, a pair {split:.0f} ms: {split / alone:.2f}x as long")
        with LLM(MODEL, cpu_threads=2, **OPTIONS) as single:
            alone, split = compare(p99_gap_ms, single, pair, repeats)
        print(f"D3  p99 gap: one worker {alone:.0f} ms, a pair {split:.0f} ms: {alone / split:.1f}x shorter")
        [reader] = [worker for worker in pair.cluster_info()["workers"] if worker["role"] == "generation"]
        print(f"The pair fetched {reader['fetched_tokens']} tokens and missed {reader['missed_fetches']} fetches.")


if __name__ == "__main__":
    main()
