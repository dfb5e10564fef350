from ekiden.core.messages import Sampling, Stats, Submit, WorkerInfo
from ekiden.core.pages import block_keys

PROMPT = list(range(1000))


def worker(id, role="both", cached=(), block=16, longest=4096, **fields):
    """`cached` is a prompt whose whole blocks it holds."""
    defaults = {
        "pid": 0,
        "device": "cpu",
        "device_name": "",
        "kernels": "cpu",
        "dtype": "float32",
        "cpu_threads": 1,
        "pages": longest // block,
        "context_length": 8192,
        "max_prompt_len": longest,
        "cached_blocks": block_keys(cached, "", block),
    }
    return WorkerInfo(id=id, role=role, tokens_per_block=block, max_seq_len=longest, stats=Stats(), **defaults | fields)


def submit(tokens=PROMPT, max_tokens=8, **sampling):
    return Submit(0, tokens, len(tokens), Sampling(max_tokens=max_tokens, **sampling))
