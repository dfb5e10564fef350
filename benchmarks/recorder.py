"""What the flight recorder adds to a step: `python benchmarks/recorder.py [MODEL]`.

A difference of a few microseconds drowns in the noise of real steps. So this runs a real worker's loop body, times
every call that it makes to the recorder in place, with the caches as the step left them, and adds them up. The timing
itself is included, which makes the sum an upper bound. The same calls in a tight loop give the lower bound.
"""

import argparse
import json
import os
import statistics
import tempfile
import time
from pathlib import Path

from ekiden.core.config import parse_options
from ekiden.core.messages import Launch, Sampling, Submit
from ekiden.core.spec import parse_spec
from ekiden.flight.format import Kind
from ekiden.flight.runs import ROOT_VARIABLE
from ekiden.flight.worker_recorder import WorkerRecorder
from ekiden.front.hub import download
from ekiden.worker.worker import Worker

SHORTEST_STEP_US = 900


class Timed:
    """Stands between a worker and its recorder."""

    def __init__(self, recorder):
        self.calls, self.spent_ns = [], 0
        self.enter, self.batch = self._timed(recorder.enter), self._timed(recorder.batch)

    def _timed(self, method):
        def call(*arguments):
            began_ns = time.perf_counter_ns()
            method(*arguments)
            self.spent_ns += time.perf_counter_ns() - began_ns
            self.calls.append((method, arguments))

        return call


def decode(worker, timed, steps):
    """Microseconds of each step, and of its recording."""
    worker.engine.receive(b"", Submit(0, [1] * 16, 16, Sampling(max_tokens=steps + 2)), 0.0)
    for _ in range(steps):
        timed.calls, timed.spent_ns, began_ns = [], 0, time.perf_counter_ns()
        timed.enter(Kind.RECEIVE)  # the server's one call
        worker.step(worker.engine.take_updates)
        yield (time.perf_counter_ns() - began_ns) / 1e3, timed.spent_ns / 1e3


def repeat_us(calls, times=50_000):
    """CPU time, so that page faults count and other processes do not."""
    began_ns = time.thread_time_ns()
    for _ in range(times):
        for method, arguments in calls:
            method(*arguments)
    return (time.thread_time_ns() - began_ns) / times / 1e3


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=300)
    arguments = parser.parse_args()
    config = Path(arguments.model, "config.json")
    if not config.exists():
        config = download(arguments.model, None, ["config.json"]) / "config.json"
    sizes = {"max_num_tokens": 64, "kv_cache_config": {"max_tokens": 4096}}
    # With drafts the request would end early, and leave idle steps to be timed.
    options = parse_options({"load_format": "dummy", "speculative_config": {"max_draft_len": 0}, **sizes})
    launch = Launch(str(config.parent), parse_spec(json.loads(config.read_text())), options, "", 0)
    with tempfile.TemporaryDirectory() as folder:
        os.environ[ROOT_VARIABLE] = folder
        recorder = WorkerRecorder()
        recorder.open()
        worker = Worker(launch, lambda loading: None, timed := Timed(recorder))
        step_us, in_place_us = map(statistics.median, zip(*decode(worker, timed, arguments.steps), strict=True))
        tight_us = repeat_us(timed.calls)
        worker.runner.ops.close()
    print(f"a decode step of one request on {worker.info.device_name}: {step_us:.0f} us, {len(timed.calls)} events")
    for name, us in (("in place", in_place_us), ("in a tight loop", tight_us)):
        print(f"recording {name}: {us:.1f} us, {us / step_us:.2%} of it, {us / SHORTEST_STEP_US:.2%} of 0.9 ms")


if __name__ == "__main__":
    main()
