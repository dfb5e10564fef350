"""Throughput at 32 streams with JSON schemas, against that of the same numbers of tokens without them.

    PYTHONPATH=src python benchmarks/structured.py SmolLM2-135M                  # on the CPU
    PYTHONPATH=src python benchmarks/structured.py Llama-3.2-1B Llama-3.1-8B     # on a GPU, with no network
    PYTHONPATH=src python benchmarks/structured.py masks                         # the host's work a step, with no model

The Llama models have random weights, which would never close a string, so both sides are given a bias toward the quote.
"""

import argparse
import json
import math
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import cycle, islice
from pathlib import Path
from statistics import mean, median, quantiles
from typing import Any

import jsonschema
import numpy as np
from gpu import CONFIGS
from llguidance import LLMatcher
from structured_inputs import SCHEMAS, make_tokenizer
from tokenizers import Tokenizer

from ekiden import LLM, SamplingParams
from ekiden.core.config import parse_options
from ekiden.core.messages import Launch, Sampling, Submit
from ekiden.core.spec import parse_spec
from ekiden.front.grammar.trial import WHITESPACE

SMOLLM = "SmolLM2-135M"
STREAMS, MAX_TOKENS = 32, 192
STRING_TOKENS = 8  # in a string, roughly, with the bias


@contextmanager
def model_folder(model: str, tokenizer_file: Path | None) -> Iterator[tuple[str, int]]:
    """And the token of a quote."""
    size = CONFIGS[model]["vocab_size"]
    tokenizer = Tokenizer.from_file(str(tokenizer_file)) if tokenizer_file else make_tokenizer(size)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(CONFIGS[model]))
        tokenizer.save(f"{folder}/tokenizer.json")
        yield folder, tokenizer.token_to_id('"')


def run(llm: LLM, prompts: list[str], params: list[SamplingParams]) -> tuple[list[Any], float]:
    """The outputs, and tokens a second."""
    started = time.perf_counter()
    outputs = [result.outputs[0] for result in llm.generate(prompts, params, use_tqdm=False)]
    return outputs, sum(output.length for output in outputs) / (time.perf_counter() - started)


def compare(name: str, model: str, options: dict[str, Any], arguments: argparse.Namespace, **shared: Any) -> None:
    options |= {"max_batch_size": STREAMS, "max_num_tokens": 512, "speculative_config": {"max_draft_len": 0}}
    options |= {"kv_cache_config": {"max_tokens": 16384, "enable_block_reuse": False}, **arguments.options}
    kinds = list(islice(cycle(SCHEMAS), arguments.requests or (64 if name == SMOLLM else 128)))
    prompts = [f"Example {number} of a {kind}, as JSON:\n" for number, kind in enumerate(kinds)]
    fields = [{"temperature": 1.0, "seed": seed, **shared} for seed in range(len(kinds))]
    guided = [
        SamplingParams(max_tokens=MAX_TOKENS, guided_decoding={"json": SCHEMAS[kind]}, **one)
        for kind, one in zip(kinds, fields, strict=True)
    ]
    with LLM(model, **options) as llm:
        outputs, _ = run(llm, prompts, guided)  # it also warms up
        free = [
            SamplingParams(max_tokens=output.length, ignore_eos=True, **one)
            for output, one in zip(outputs, fields, strict=True)
        ]
        rates = [[run(llm, prompts, params)[1] for params in (guided, free)] for _ in range(arguments.repeats)]
    ended = [(kind, output) for kind, output in zip(kinds, outputs, strict=True) if output.finish_reason == "stop"]
    for kind, output in ended:
        jsonschema.validate(json.loads(output.text), SCHEMAS[kind])
    ratios = [with_schemas / without for with_schemas, without in rates]
    with_schemas, without = map(median, zip(*rates, strict=True))
    print(f"{name}: {with_schemas:,.0f} tok/s with schemas, {without:,.0f} without")
    print(f"  ratio {median(ratios):.3f} (runs of {' '.join(f'{ratio:.3f}' for ratio in ratios)})")
    length = mean(output.length for output in outputs)
    print(f"  {len(kinds)} requests of {length:.0f} tokens on average; {len(ended)} ended and validate", flush=True)


def time_masks(folder: str, quote: int, steps: int = 300) -> None:
    from ekiden.worker.grammars.vocabulary import Compiled, Vocabulary
    from ekiden.worker.runner.grammar import Grammar, next_masks

    spec = parse_spec(json.loads(Path(folder, "config.json").read_text()))
    started = time.thread_time()
    vocabulary = Vocabulary(Launch(folder, spec, parse_options({}), "", 0, tokenizer_file=f"{folder}/tokenizer.json"))
    print(f"masks: the tokenizer loads in {time.thread_time() - started:.2f} s")
    layout = {"whitespace_pattern": WHITESPACE}
    grammars = [LLMatcher.grammar_from_json_schema(schema, layout) for schema in SCHEMAS.values()]
    compiled = [Compiled(vocabulary, grammar) for grammar in grammars]
    request = Submit(0, [0], 1, Sampling(max_tokens=MAX_TOKENS, stop_token_ids=(vocabulary.eos,)))
    arrivals = (Grammar(one, request) for one in cycle(compiled))
    streams, random, step_ms = list(islice(arrivals, STREAMS)), np.random.default_rng(0), []
    own_sec = all_sec = 0.0
    for _ in range(steps):
        started, own, every = time.perf_counter(), time.thread_time(), time.process_time()
        masks = next_masks([(grammar, ()) for grammar in streams])
        step_ms.append(1000 * (time.perf_counter() - started))
        own_sec, all_sec = own_sec + time.thread_time() - own, all_sec + time.process_time() - every
        rows = np.unpackbits(masks.view(np.uint8), bitorder="little").view(bool).reshape(STREAMS, -1)
        for index, row in enumerate(rows):
            allowed = np.flatnonzero(row)
            closes = row[quote] and random.random() * (1 + STRING_TOKENS * len(allowed) / len(row)) < 1
            streams[index].observe(token := quote if closes else int(random.choice(allowed)))
            if token == vocabulary.eos:
                streams[index] = next(arrivals)
    percentiles = quantiles(step_ms, n=10)
    print(f"  {STREAMS} streams: {mean(step_ms):.2f} ms a step; p50 {percentiles[4]:.2f}, p90 {percentiles[8]:.2f}")
    print(f"  processor time: {1000 * all_sec / steps:.2f} ms, {1000 * own_sec / steps:.2f} of it on the loop's thread")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="+", choices=[SMOLLM, *CONFIGS, "masks"])
    parser.add_argument("--tokenizer", type=Path, metavar="FILE", help="a tokenizer.json instead of the made-up one")
    parser.add_argument("--requests", type=int, help="in each run; default 64 on the CPU and 128 on a GPU")
    parser.add_argument("--repeats", type=int, default=3, help="pairs of runs; default %(default)s")
    parser.add_argument("--options", type=json.loads, default={}, help="keyword arguments of LLM, as JSON")
    arguments = parser.parse_args()
    for row in arguments.rows:
        if row == SMOLLM:
            compare(row, f"HuggingFaceTB/{SMOLLM}-Instruct", {"device": "cpu"}, arguments)
        elif row == "masks":
            with model_folder("Llama-3.2-1B", arguments.tokenizer) as (folder, quote):
                time_masks(folder, quote)
        else:
            with model_folder(row, arguments.tokenizer) as (folder, quote):
                bias = {quote: math.log(CONFIGS[row]["vocab_size"] / STRING_TOKENS)}
                compare(row, folder, {"device": "cuda", "load_format": "dummy"}, arguments, logit_bias=bias)


if __name__ == "__main__":
    main()
