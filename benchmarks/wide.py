"""What the host's work costs in wide cases, each at a usual size and at ten times it.

    PYTHONPATH=src python benchmarks/wide.py [CASE ...]

The model is so small that its arithmetic hardly counts. Figures are the processor time of the front and of the worker
for one unit of work, so a cost that grows no faster than the work gives the same figure at both sizes.
"""

import argparse
import asyncio
import json
import random
import string
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import servers
import uvloop
from structured_inputs import make_tokenizer

from ekiden import LLM, SamplingParams
from ekiden.front.http.server import raise_file_limit
from ekiden.tools.bench.remote import Server
from ekiden.tools.bench.workload import Workload

VOCAB_SIZE, POOL_TOKENS = 2048, 2**19
CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "dtype": "bfloat16",
    "vocab_size": VOCAB_SIZE,
    "max_position_embeddings": 32768,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
}
TEMPLATE = "{% for message in messages %}[{{ message.role }}] {{ message.content }}\n{% endfor %}[assistant] "
OPTIONS = {
    "device": "cpu",
    "load_format": "dummy",
    "cpu_threads": 1,  # a second one would spin between steps
    "max_batch_size": 1024,
    "max_num_tokens": 8192,
    "speculative_config": {"max_draft_len": 0},
    "kv_cache_config": {"max_tokens": POOL_TOKENS},
}
SAMPLED = {"temperature": 1.0, "ignore_eos": True}
_random = random.Random(0)


@contextmanager
def model_folder() -> Iterator[str]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(CONFIG))
        Path(folder, "chat_template.jinja").write_text(TEMPLATE)
        make_tokenizer(VOCAB_SIZE).save(f"{folder}/tokenizer.json")
        yield folder


def prompt(length: int) -> list[int]:
    return _random.choices(range(VOCAB_SIZE), k=length)


def words(count: int) -> str:
    return " ".join("".join(_random.choices(string.ascii_lowercase, k=3)) for _ in range(count))


@cache
def opening(turns: int) -> list[str]:
    """The same in every run, or the model's attention over a new history would be most of the cost."""
    return [words(4) for _ in range(turns)]


async def post(server: Server, path: str = "/v1/completions", **body: Any) -> None:
    await server.request(path, SAMPLED | body)


async def worker_of(server: Server) -> dict[str, Any]:
    return (await server.fetch("/cluster_info", dict[str, Any]))["workers"][0]


async def requests_at(server: Server) -> int:
    worker = await worker_of(server)
    return worker["running"] + worker["waiting"]


# Each case does its work, and returns how many units that was.


async def queue(server: Server, requests: int) -> int:
    """They come a hundred to a call, which is far faster than they are served."""
    batches = [[prompt(128) for _ in range(100)] for _ in range(requests // 100)]
    await asyncio.gather(*(post(server, prompt=batch, max_tokens=8) for batch in batches))
    return requests


async def streams(server: Server, count: int) -> int:
    await asyncio.gather(*(server.complete(servers.MODEL, prompt(16), 128) for _ in range(count)))
    return count * 128


async def eviction(server: Server, _: int) -> int:
    for _ in range(32):
        await post(server, prompt=[prompt(256) for _ in range(64)], max_tokens=1)
    return 32 * 64


async def shared_prefix(server: Server, requests: int) -> int:
    prefix = prompt(1024)
    batches = ([prefix + prompt(16) for _ in range(100)] for _ in range(requests // 100))
    await asyncio.gather(*(post(server, prompt=batch, max_tokens=1) for batch in batches))
    return requests


async def history(server: Server, turns: int) -> int:
    """The conversation grows by a turn at a time, so all but that turn is cached."""
    texts = [*opening(turns - 40), *(words(4) for _ in range(40))]
    messages = [{"role": ("user", "assistant")[turn % 2], "content": text} for turn, text in enumerate(texts)]
    lengths = range(turns - 39, turns + 1)
    for length in lengths:
        await post(server, "/v1/chat/completions", messages=messages[:length], max_tokens=1)
    return sum(lengths)


async def stops(server: Server, count: int) -> int:
    """Each begins with a common letter, and none is ever met."""
    strings = [f"{'e taoin'[index % 7]}{words(8)}" for index in range(count)]
    await asyncio.gather(*(post(server, prompt=prompt(16), max_tokens=512, stop=strings) for _ in range(32)))
    return 32 * 512


async def logprobs(server: Server, top: int) -> int:
    body = {"messages": [{"role": "user", "content": words(4)}], "max_tokens": 256, "stream": True}
    chat = partial(post, server, "/v1/chat/completions", logprobs=True, top_logprobs=top, **body)
    await asyncio.gather(*(chat() for _ in range(32)))
    return 32 * 256


async def choices(server: Server, count: int) -> int:
    usage = {"continuous_usage_stats": True}
    await post(server, prompt=[prompt(16) for _ in range(count)], max_tokens=32, stream=True, stream_options=usage)
    return count * 32


async def cancellation(server: Server, requests: int) -> int:
    """One runs and the others wait, until all their clients hang up."""
    clients = [asyncio.create_task(post(server, prompt=prompt(16), max_tokens=16384)) for _ in range(requests)]
    while await requests_at(server) < 0.99 * requests:  # the first few may finish meanwhile
        await asyncio.sleep(0.05)
    for client in clients:
        client.cancel()
    await asyncio.gather(*clients, return_exceptions=True)
    while await requests_at(server):
        await asyncio.sleep(0.05)
    return requests


class Case(NamedTuple):
    work: Callable[[Server, int], Awaitable[int]]
    size: int
    of: str
    unit: str
    options: Callable[[int], dict[str, Any]] = lambda size: {}


CASES = {
    "queue": Case(queue, 1000, "queued requests", "request", lambda size: {"max_batch_size": 32}),
    "streams": Case(streams, 100, "open streams", "token"),
    "eviction": Case(
        eviction, 50_000, "tokens in a full cache", "request", lambda size: {"kv_cache_config": {"max_tokens": size}}
    ),
    "prefix": Case(shared_prefix, 400, "requests on one prefix", "request"),
    "history": Case(history, 100, "messages in a chat", "message"),
    "stops": Case(stops, 3, "stop strings", "token"),
    "logprobs": Case(logprobs, 2, "logprobs a token", "token"),
    "choices": Case(choices, 100, "choices in one stream", "token"),
    "cancellation": Case(cancellation, 1000, "requests that hang up", "request", lambda size: {"max_batch_size": 1}),
}


def serve_command(
    folder: str, options: dict[str, Any], port: int, _: Workload, program: Sequence[object] = ("-m", "ekiden")
) -> list[object]:
    Path(folder, "options.yaml").write_text(json.dumps(OPTIONS | options))
    flags = ["--config", f"{folder}/options.yaml", "--served_model_name", servers.MODEL, "--port", port]
    return [sys.executable, *program, "serve", folder, *flags]


def processor_sec(pid: int) -> float:
    """Of its living threads. The process's own total moves in steps of 10 ms."""
    return sum(int(path.read_text().split()[0]) for path in Path(f"/proc/{pid}/task").glob("*/schedstat")) / 1e9


async def time_case(folder: str, case: Case, size: int, repeats: int) -> str:
    servers.COMMANDS["wide"] = partial(serve_command, folder, case.options(size))
    async with servers.serving("wide", Workload(1, 1, 1, 1)) as (server, front):
        pids, runs = (front, (await worker_of(server))["pid"]), []
        for _ in range(1 + repeats):  # the first fills the caches
            before = list(map(processor_sec, pids))
            units = await case.work(server, size)
            runs.append([1e6 * (processor_sec(pid) - start) / units for pid, start in zip(pids, before, strict=True)])
    front_us, worker_us = map(median, zip(*runs[1:], strict=True))
    return f"{size:,} {case.of}: front {front_us:,.1f}, worker {worker_us:,.1f} µs a {case.unit}"


def time_burst(folder: str, repeats: int) -> Iterator[str]:
    """How long the device is idle while a batch is checked, sent and read."""
    with LLM(folder, **OPTIONS) as llm:
        for requests in (2048, 20480):
            waits_ms = []
            for _ in range(repeats):
                prompts = [prompt(128) for _ in range(requests)]
                waits_ms.append(uvloop.run(_wait_for_first_step(llm, prompts)))
            yield f"{requests:,} prompts in LLM.generate: the first step starts after {median(waits_ms):,.0f} ms"


async def _wait_for_first_step(llm: LLM, prompts: list[list[int]]) -> float:
    steps, started = llm.cluster_info()["workers"][0]["steps"], time.perf_counter()
    call = asyncio.create_task(asyncio.to_thread(llm.generate, prompts, SamplingParams(max_tokens=1), False))
    while llm.cluster_info()["workers"][0]["steps"] == steps:
        await asyncio.sleep(0.002)
    waited_ms = 1000 * (time.perf_counter() - started)
    await call
    return waited_ms


def main() -> None:
    names = [*CASES, "burst"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", default=names, help=f"of {' '.join(names)}; default all")
    parser.add_argument("--repeats", type=int, default=3, help="runs of each size; default %(default)s")
    arguments = parser.parse_args()
    if not set(arguments.cases) <= set(names) or arguments.repeats < 1:
        parser.error(f"choose cases from {' '.join(names)}, and at least one repeat")
    raise_file_limit()
    with model_folder() as folder:
        for name in arguments.cases:
            if name == "burst":
                print(*time_burst(folder, arguments.repeats), sep="\n")
                continue
            for size in (CASES[name].size, 10 * CASES[name].size):
                print(uvloop.run(time_case(folder, CASES[name], size, arguments.repeats)), flush=True)


if __name__ == "__main__":
    main()
