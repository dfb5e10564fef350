"""A small random model with a tokenizer, and ways to watch and disturb real workers."""

from ekiden import LLM, SamplingParams
from tests.front.helpers import eventually, write_model
from tests.support.checkpoints import save_random_model
from tests.support.driver import random_tokens

BLOCK = 16
OPTIONS = {"dtype": "bfloat16", "max_batch_size": 64, "max_num_tokens": 200}


def write_checkpoint(folder):
    """The tokenizer's files first: transformers then writes the true config over the stand-in."""
    return save_random_model(write_model(folder), "Qwen3", num_hidden_layers=4)


def start(model, backend, kv=None, **options):
    kv_cache_config = {"max_tokens": 32768, "tokens_per_block": BLOCK, **(kv or {})}
    return LLM(model, **{**OPTIONS, **backend, "kv_cache_config": kv_cache_config, **options})


def start_plain(model, backend):
    alone = {"max_batch_size": 1, "max_num_tokens": 4096, "disable_overlap_scheduler": True}
    alone["speculative_config"] = {"max_draft_len": 0}
    return start(model, backend, kv={"enable_block_reuse": False}, **alone)


def seeded(seed, length, max_tokens=8):
    """A prompt and its parameters."""
    params = SamplingParams(max_tokens=max_tokens, temperature=1.0, seed=seed, logprobs=1, ignore_eos=True)
    return random_tokens(seed, length), params


def outputs(llm, requests):
    """Texts, tokens, reasons and logprob bits."""
    return [result.outputs for result in llm.generate(*map(list, zip(*requests, strict=True)))]


def workers(llm, role=None):
    return [worker for worker in llm.cluster_info()["workers"] if role in (None, worker["role"])]


def total(llm, field, role=None):
    return sum(worker[field] for worker in workers(llm, role))


def wait_clean(llm, count):
    """With no further traffic."""
    fields = ("running", "waiting", "pages_held", "routed_requests")
    eventually(lambda: len(workers(llm)) == count and not any(total(llm, field) for field in fields), timeout_sec=45)
