"""One server whose worker hangs, crashes or only seems to. The sleeps let a timeout pass; nothing is timed."""

import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import yaml

from tests.flight.helpers import Faults, process
from tests.front.helpers import eventually, start

pytestmark = pytest.mark.slow

TIMEOUT_SEC = 1.0
SECOND_STAGE_SEC = 3.0
OPTIONS = {"device": "cpu", "dtype": "bfloat16", "cpu_threads": 1, "kv_cache_config": {"max_tokens": 4096}}
BODY = {"prompt": list(range(10, 30)), "max_tokens": 12, "temperature": 1.0, "seed": 3, "ignore_eos": True}
MID_REPLY = 25


@pytest.fixture(scope="module")
def faults(tmp_path_factory):
    return Faults(tmp_path_factory.mktemp("faults"))


@pytest.fixture(scope="module")
def server(model, faults):
    config = faults.folder / "options.yaml"
    config.write_text(yaml.safe_dump({**OPTIONS, "watchdog_timeout_sec": TIMEOUT_SEC}))
    script = (
        f"from ekiden import cli; from ekiden.front import fleet, launch; launch.WORKER_COMMAND = {faults.command}; "
        "fleet.MAX_DELAY_SEC = 0; cli.main()"
    )
    arguments = "serve", model, "--port", 0, "--config", config
    with start((sys.executable, "-c", script), faults.folder, *arguments, EKIDEN_FLIGHT_DIR=faults.folder) as server:
        yield server
        for log in faults.folder.glob("server-*.log"):
            log.write_text("")  # `start` takes any traceback for a failure


@pytest.fixture(scope="module")
def plain(server):
    return complete(server)


def complete(server):
    [choice] = server.json("/v1/completions", {**BODY, "logprobs": 1, "return_token_ids": True})["choices"]
    return choice["token_ids"], choice["logprobs"]["token_logprobs"]


def test_it_leaves_alone_a_worker_that_is_slow_or_frozen_or_idle(server, faults, plain):
    pid = server.worker()["pid"]
    faults.order("labour", MID_REPLY)
    assert complete(server) == plain
    assert faults.struck("labour")

    faults.order("freeze", MID_REPLY)
    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(complete, server)
        eventually(lambda: process(faults.folder, pid)["state"] == "stopped")
        time.sleep(1.5 * TIMEOUT_SEC)
        os.kill(pid, signal.SIGCONT)
        assert reply.result() == plain

    time.sleep(SECOND_STAGE_SEC + 0.5)
    worker = process(faults.folder, pid)
    assert (worker["state"], worker["position"]["phase"], worker["stacks"]) == ("alive", "idle", "")


@pytest.mark.parametrize(
    ("fault", "ending"),
    [
        ("hang", "the watchdog ended it: no progress for 1 s in step"),
        ("hang_with_the_gil", "the watchdog ended it: a thread held the GIL"),
        ("segfault", "Segmentation fault"),
        ("fail", "it raised KeyError"),
    ],
)
def test_a_worker_that_hangs_or_crashes_leaves_stacks_and_its_request_moves(server, faults, plain, fault, ending):
    pid, hold = server.worker()["pid"], faults.folder / "hold"
    hold.touch()  # keeps the next worker from starting
    faults.order(fault, MID_REPLY)
    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(complete, server)
        try:
            eventually(lambda: server.fetch("/health")[0] == 503)
        finally:
            hold.unlink()
        assert reply.result() == plain
    assert server.fetch("/health")[0] == 200

    worker = process(faults.folder, pid)
    assert worker["state"] == "ended" and ending in worker["ending"]
    assert (worker["position"]["step"], worker["position"]["phase"]) == (faults.struck(fault), "compute")
    assert f" in {fault}\n" in worker["stacks"]
    assert f" in {fault}\n" in server.log() and f"ekiden inspect {Path(worker['file']).parent}" in server.log()
    assert "987654321" not in worker["ending"] + worker["stacks"]
    if fault != "fail":
        assert " in _follow\n" in worker["stacks"]  # another thread


def test_a_healthy_worker_cancels_the_timers_second_stage_however_long_its_timeout():
    """The timer's signal can be handled just after a look, as when a frozen worker thaws."""
    script = f"""
import os, signal, time
from ekiden.flight.worker_recorder import WorkerRecorder
from ekiden.worker import watchdog

recorder = WorkerRecorder()
watchdog.dump_stacks_on_death(recorder)
watchdog.start_watchdog(recorder, lambda: 0, 60)
while not int(open("/proc/self/status").read().split("SigCgt:")[1].split()[0], 16) & 1 << signal.SIGQUIT - 1:
    time.sleep(0.01)
time.sleep(0.1)
os.kill(os.getpid(), signal.SIGQUIT)
time.sleep({SECOND_STAGE_SEC + 0.3})
"""
    subprocess.run([sys.executable, "-c", script], check=True)
