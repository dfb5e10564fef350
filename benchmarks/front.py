"""Row D5: how many streamed tokens a second one front process carries, with a scripted worker behind it.

    PYTHONPATH=src:. python benchmarks/front.py

The worker gives each stream a token at a fixed pace. A front that falls behind puts several tokens in a chunk, which is
cheaper, so chunks are counted too.
"""

import argparse
import asyncio
import sys
import time
from contextlib import AbstractAsyncContextManager
from functools import partial
from statistics import median

import servers
import uvloop
from wide import model_folder, processor_sec, prompt, serve_command

from ekiden import cli
from ekiden.front import launch
from ekiden.front.http.server import raise_file_limit
from ekiden.tools.bench.remote import Server
from ekiden.tools.bench.workload import Timing, Workload
from tests.front import scripted_worker

STREAMS, SECONDS, LATECOMERS = 500, 4, 200
OFFERED = (25_000, 50_000, 100_000, 200_000)  # tokens a second


def run_worker(step_sec: float) -> None:
    step, due_sec = scripted_worker.Script.step, 0.0

    def paced(script: scripted_worker.Script) -> object:
        nonlocal due_sec
        due_sec = max(due_sec + step_sec, time.monotonic())
        time.sleep(max(due_sec - time.monotonic(), 0))
        return step(script)

    scripted_worker.Script.step = paced
    scripted_worker.run()


def run_front(step_sec: str, arguments: list[str]) -> None:
    launch.WORKER_COMMAND = (sys.executable, __file__, "worker", step_sec)
    sys.argv[1:] = arguments
    cli.main()


def paced_server(folder: str, offered: int) -> AbstractAsyncContextManager[tuple[Server, int]]:
    servers.COMMANDS["front"] = partial(serve_command, folder, {}, program=[__file__, "front", STREAMS / offered])
    return servers.serving("front", Workload(1, 1, 1, 1))


async def stream(server: Server, streams: int, tokens: int, delay_sec: float = 0.0) -> list[Timing]:
    await asyncio.sleep(delay_sec)
    return await asyncio.gather(*(server.complete(servers.MODEL, prompt(64), tokens) for _ in range(streams)))


async def carry(folder: str, offered: int, repeats: int) -> str:
    tokens, runs = offered * SECONDS // STREAMS, []
    async with paced_server(folder, offered) as (server, front):
        for _ in range(repeats):
            before_sec = processor_sec(front)
            timings = await stream(server, STREAMS, tokens)
            seconds = max(one.arrivals[-1] for one in timings) - min(one.arrivals[0] for one in timings)
            totals = STREAMS * tokens, sum(len(one.arrivals) for one in timings), processor_sec(front) - before_sec
            runs.append([total / seconds for total in totals])
    rate, chunks, busy = map(median, zip(*runs, strict=True))
    return f"offered {offered:,}: {rate:,.0f} tokens and {chunks:,.0f} chunks a second; the front is {busy:.0%} busy"


async def join_late(folder: str, offered: int, repeats: int) -> str:
    waits_sec = []
    async with paced_server(folder, offered) as (server, _):
        for _ in range(repeats):
            busy = stream(server, STREAMS, offered * SECONDS // STREAMS)
            late, _ = await asyncio.gather(stream(server, LATECOMERS, 8, delay_sec=1), busy)
            waits_sec.append(max(one.arrivals[0] - one.sent for one in late))
    return f"offered {offered:,}: the last of {LATECOMERS} new clients has a token after {median(waits_sec):.2f} s"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("offered", nargs="*", type=int, default=OFFERED, help="tokens a second; default %(default)s")
    parser.add_argument("--repeats", type=int, default=3, help="runs at each pace; default %(default)s")
    arguments = parser.parse_args()
    raise_file_limit()
    with model_folder() as folder:
        for offered in arguments.offered:
            print(uvloop.run(carry(folder, offered, arguments.repeats)), flush=True)
        print(uvloop.run(join_late(folder, arguments.offered[-1], arguments.repeats)))


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["worker", step_sec]:
            run_worker(float(step_sec))
        case ["front", step_sec, *arguments]:
            run_front(step_sec, arguments)
        case _:
            main()
