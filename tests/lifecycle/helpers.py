from contextlib import suppress

import psutil
import yaml

from tests.support.driver import random_tokens

PATH = "/v1/completions"
REAL = {"device": "cpu", "cpu_threads": 1, "dtype": "bfloat16", "kv_cache_config": {"max_tokens": 16384}}
HELD = {"prompt": [9], "cache_salt": "hold"}  # a scripted worker stalls after its first token


def real_flags(folder):
    (path := folder / "options.yaml").write_text(yaml.safe_dump(REAL))
    return "--config", path


def seeded(seed, length=200, max_tokens=16):
    sampling = {"max_tokens": max_tokens, "temperature": 1.0, "seed": seed, "ignore_eos": True}
    return {"prompt": random_tokens(seed, length), "return_token_ids": True, **sampling}


def tokens_of(chunks):
    return [token for chunk in chunks for token in chunk["choices"][0]["token_ids"]]


def is_alive(process):
    """An orphan that has exited may stay a zombie for as long as its new parent likes."""
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
