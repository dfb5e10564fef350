"""What speculation gains and costs.

    python benchmarks/speculation.py cpu    # SmolLM2-360M on real text, with the default drafter
    python benchmarks/speculation.py model  # the same, with SmolLM2-135M drafting
    python benchmarks/speculation.py gpu    # the cost of a step with an EAGLE-3 head, on random Llama-3.1-8B shapes

Both engines stay open and take turns. Times are whole requests, prompts included, and outputs are checked to be equal.
"""

import argparse
import colorsys
import fnmatch
import inspect
import json
import shlex
import tempfile
import textwrap
import time
from pathlib import Path
from statistics import median
from typing import Any

from gpu import CONFIGS, model_folder

from ekiden import LLM, SamplingParams

MODEL, SMALL = "HuggingFaceTB/SmolLM2-360M-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"
OFF = {"max_draft_len": 0}
EDITS = [
    (colorsys.rgb_to_hls, "Rename the variable maxc to largest"),
    (fnmatch.filter, "Rename the variable result to matches"),
    (shlex.quote, "Rename the argument s to text"),
    (textwrap.indent, "Rename the argument prefix to margin"),
]
TOPICS = [
    *("a lighthouse keeper's last night", "why bread rises", "the history of the bicycle", "a walk in late autumn"),
    *("how glaciers shape valleys", "a letter to an old teacher", "whether cities need cars", "the life of a bee"),
]
FORMS = ["a story", "an essay", "a blog post", "a speech"]


def chats(prompts: list[str]) -> list[list[dict[str, str]]]:
    return [[{"role": "user", "content": prompt}] for prompt in prompts]


def edit_prompts() -> list[str]:
    return [
        f"```python\n{inspect.getsource(function)}```\n{change}. Give the whole function again, with its docstring."
        for function, change in EDITS
    ]


def prose_prompts(count: int) -> list[str]:
    return [f"Write {form} about {topic}." for form in FORMS for topic in TOPICS][:count]


def counters(llm: LLM) -> tuple[int, int]:
    [worker] = llm.cluster_info()["workers"]
    return worker["drafted_tokens"], worker["accepted_tokens"]


def compare(name: str, engines: list[LLM], batches: list[list[str]], params: SamplingParams, repeats: int) -> None:
    """The first engine is the plain one."""
    ratios, before = [], counters(engines[1])
    for _ in range(repeats):
        seconds, tokens = [0.0, 0.0], 0
        for batch in batches:
            outputs = []
            for index, llm in enumerate(engines):
                start = time.perf_counter()
                outputs.append([result.outputs[0].token_ids for result in llm.chat(chats(batch), params)])
                seconds[index] += time.perf_counter() - start
            assert outputs[0] == outputs[1]
            tokens += sum(map(len, outputs[0]))
        ratios.append(seconds[0] / seconds[1])
    drafted, accepted = (now - then for now, then in zip(counters(engines[1]), before, strict=True))
    print(
        f"{name}: {median(ratios):.2f}x ({' '.join(f'{ratio:.2f}' for ratio in ratios)}); "
        f"plain {tokens / seconds[0]:.0f} tok/s; "
        f"{accepted} of {drafted} drafts accepted, {accepted / (repeats * tokens):.0%} of the tokens",
        flush=True,
    )


def on_cpu(config: dict[str, Any], temperatures: list[float], repeats: int) -> None:
    options = {"device": "cpu", "kv_cache_config": {"enable_block_reuse": False, "max_tokens": 2**15}}
    with (
        LLM(MODEL, speculative_config=OFF, **options) as plain,
        LLM(MODEL, speculative_config=config, **options) as ours,
    ):
        for temperature in temperatures:
            work = [
                ("copy and edit, one stream", [[prompt] for prompt in edit_prompts()], 400),
                ("prose, one stream", [[prompt] for prompt in prose_prompts(3)], 160),
                ("prose, 32 streams", [prose_prompts(32)], 96),
            ]
            for name, batches, max_tokens in work[: 2 if config else 3]:
                params = SamplingParams(max_tokens=max_tokens, temperature=temperature, seed=0)
                compare(f"{name}, temperature {temperature}", [plain, ours], batches, params, repeats)


def write_eagle_head(folder: str, target: dict[str, Any]) -> dict[str, Any]:
    """The options for a random head with the shapes of the published ones."""
    head = {"num_hidden_layers": 1, "draft_vocab_size": min(32000, target["vocab_size"]), "rope_scaling": None}
    Path(folder, "config.json").write_text(json.dumps(target | head | {"quantization_config": None}))
    return {"decoding_type": "Eagle3", "speculative_model": folder, "max_draft_len": 3, "adaptive": False}


def step_ms(folder: str, config: dict[str, Any], options: dict[str, Any], repeats: int) -> float:
    with LLM(folder, load_format="dummy", speculative_config=config, **options) as llm:
        times = []
        for seed in range(repeats):
            accepted = counters(llm)[1]
            result = llm.generate(list(range(seed, seed + 128)), SamplingParams(max_tokens=256, ignore_eos=True))
            times.append(result.timings.decode_ms / (255 - (counters(llm)[1] - accepted)))
        return median(times)


def on_gpu(model: str, options: dict[str, Any], repeats: int) -> None:
    with model_folder(model) as folder, tempfile.TemporaryDirectory() as head:
        plain_ms = step_ms(folder, OFF, options, repeats)
        eagle_ms = step_ms(folder, write_eagle_head(head, CONFIGS[model]), options, repeats)
    print(f"a plain step {plain_ms:.3f} ms; 3 drafts and their check {eagle_ms:.3f} ms, {eagle_ms / plain_ms:.3f}x")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["cpu", "model", "gpu"])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--model", choices=CONFIGS, default="Llama-3.1-8B", help="for gpu")
    parser.add_argument("--options", type=json.loads, default={}, help="for gpu: keyword arguments of LLM, as JSON")
    arguments = parser.parse_args()
    if arguments.what == "gpu":
        on_gpu(arguments.model, arguments.options, arguments.repeats)
    elif arguments.what == "model":
        on_cpu({"decoding_type": "Draft_Target", "speculative_model": SMALL}, [0.0, 0.8], arguments.repeats)
    else:
        on_cpu({}, [0.0], arguments.repeats)
