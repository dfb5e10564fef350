"""What quantization costs in perplexity: `python benchmarks/perplexity.py [--model MODEL] [--text FILE]`.

FP8 runs on the reference kernels unless there is a GPU, because they round the inputs as the GPU does. The default text
is English prose that comes with Python: the language reference, as `help()` shows it.
"""

import argparse
import math
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

from ekiden import LLM, SamplingParams

FP8_CACHE = {"kv_cache_config": {"dtype": "fp8"}}
VARIANTS = {
    "bfloat16": {},
    "int8": {"quantization": "int8"},
    "fp8": {"quantization": "fp8"},
    "fp8-cache": FP8_CACHE,
    "fp8-both": {"quantization": "fp8", **FP8_CACHE},
}


def logprobs(model, text, tokens, context, options):
    """Of each token but the first in each stretch of `context`."""
    cache = {"max_tokens": 2 * context, **options.get("kv_cache_config", {})}
    with LLM(model, dtype="bfloat16", max_seq_len=context + 1, **options | {"kv_cache_config": cache}) as llm:
        ids = llm.tokenizer.encode(text, truncation=True, max_length=tokens)
        prompts = [ids[start : start + context] for start in range(0, len(ids) - 1, context)]
        results = llm.generate(prompts, SamplingParams(max_tokens=1, prompt_logprobs=0), use_tqdm=False)
    return np.array(
        [
            score.logprob
            for result in results
            for entry in result.outputs[0].prompt_logprobs
            if entry
            for score in entry.values()
        ]
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("variants", nargs="*", help=f"of {', '.join(VARIANTS)}; all by default")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--text", type=Path)
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--context", type=int, default=1024)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--threads", type=int)
    arguments = parser.parse_args()
    prose = "\n\n".join(topics[name] for name in ("objects", "execmodel", "types"))
    text = arguments.text.read_text() if arguments.text else " ".join(prose.split())

    def run(name):
        device = "cpu" if name == "int8" else arguments.device
        kernels = "reference" if device == "cpu" and "fp8" in name else "auto"
        options = VARIANTS[name] | {"device": device, "kernels": kernels, "cpu_threads": arguments.threads}
        options |= {"max_num_tokens": arguments.context, "watchdog_timeout_sec": 600}
        return logprobs(arguments.model, text, arguments.tokens, arguments.context, options)

    whole = run("bfloat16")
    print(f"{'bfloat16':10} {math.exp(-whole.mean()):7.3f} over {len(whole)} tokens", flush=True)
    for name in arguments.variants or list(VARIANTS)[1:]:
        loss = whole - (ours := run(name))
        error = loss.std() / math.sqrt(len(loss))
        print(f"{name:10} {math.exp(-ours.mean()):7.3f} {math.expm1(loss.mean()):+.2%} ± {error:.2%}", flush=True)


if __name__ == "__main__":
    main()
