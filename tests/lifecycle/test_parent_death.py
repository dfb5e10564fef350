"""However and whenever the parent ends, its workers go, and the temp folder is left empty."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from ekiden.front import launch
from tests.front import scripted_worker
from tests.front.helpers import eventually
from tests.lifecycle.helpers import REAL, is_alive, real_flags

pytestmark = pytest.mark.slow

SCRIPT = """
import multiprocessing, os, time
import ekiden, ekiden.front.launch
ekiden.front.launch.WORKER_COMMAND = {command}
llm = ekiden.LLM({model!r}, **{options})
{then}
"""
GENERATE = """
while True:
    for _ in llm.generate_async([9], ekiden.SamplingParams(max_tokens=4000, ignore_eos=True), streaming=True):
        print("serving", flush=True)
"""
# The real worker, but stalled at one of its reports until it is ended.
STALLED = """
import os, time
from ekiden.worker import __main__ as worker
stage = worker.WorkerRecorder.stage
def stall(self, name):
    stage(self, name)
    if name == {stage!r}:
        os.write(2, b"stalled")
        time.sleep(600)
worker.WorkerRecorder.stage = stall
worker.main()
"""
# The child itself says that it runs: Python drops a Ctrl-C that reaches it while it is still being forked.
CHILD = "import time; print('started', flush=True); time.sleep(600)"
CHILDREN = {
    "fork": f"os.fork() or exec({CHILD!r})",
    "multiprocessing": f"multiprocessing.get_context('fork').Process(target=exec, args=({CHILD!r},)).start()",
    "spawn": f"multiprocessing.get_context('spawn').Process(target=exec, args=({CHILD!r},)).start()",
}
SIGNALS = pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT], ids=["sigkill", "ctrl-c"])


@contextmanager
def parent(script, tmp_path, temp_folder, **environment):
    """The process, in a group of its own as under a terminal, and a function that reads its output."""
    log, environment = tmp_path / "log", {**os.environ, "TMPDIR": temp_folder, **environment}
    with log.open("w") as file:
        process = subprocess.Popen(
            [sys.executable, "-c", script], stdout=file, stderr=file, env=environment, process_group=0
        )

    def output():
        assert process.poll() is None, log.read_text()
        return log.read_text()

    with process:
        try:
            yield process, output
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def end_and_check(process, number, temp_folder):
    """Ctrl-C goes to the whole group. SIGKILL spares the script's own children."""
    workers = [one for one in psutil.Process(process.pid).children(True) if os.getpgid(one.pid) != process.pid]
    assert workers
    (os.killpg if number == signal.SIGINT else os.kill)(process.pid, number)
    try:
        eventually(lambda: process.poll() is not None and not any(map(is_alive, workers)), timeout_sec=20)
    finally:
        for worker in filter(is_alive, workers):
            worker.kill()
    assert os.listdir(temp_folder) == []


def script_of(kind, command, model, tmp_path):
    if kind == "LLM":
        return SCRIPT.format(command=command, model=str(model), options=REAL, then=GENERATE)
    arguments = ["serve", str(model), "--port", "0", *map(str, real_flags(tmp_path))]
    return f"""
import sys, ekiden.cli, ekiden.front.launch
ekiden.front.launch.WORKER_COMMAND, sys.argv[1:] = {command}, {arguments}
ekiden.cli.main()
"""


@SIGNALS
@pytest.mark.parametrize("kind", ["LLM", "serve"])
@pytest.mark.parametrize("stage", ["imports", "weights", "compiling", "serving"])
def test_at_every_stage(weights, tmp_path, temp_folder, kind, stage, number):
    command, environment, sign = launch.WORKER_COMMAND, {}, "serving"
    if stage == "compiling":  # the warm-up, on a cold cache
        environment = {"XDG_CACHE_HOME": str(tmp_path / "cache")}
    elif stage != "serving":
        command, sign = (sys.executable, "-c", STALLED.format(stage=stage)), "stalled"

    def compiling():
        return any(
            "/numba/" in Path(f"/proc/{one.pid}/maps").read_text() for one in psutil.Process(process.pid).children()
        )

    with parent(script_of(kind, command, weights, tmp_path), tmp_path, temp_folder, **environment) as (process, output):
        eventually(lambda: sign in output() or (stage == "compiling" and compiling()), timeout_sec=300)
        eventually(lambda: os.listdir(temp_folder))
        assert stage == "serving" or "serving" not in output()
        end_and_check(process, number, temp_folder)


@SIGNALS
@pytest.mark.parametrize("child", CHILDREN)
def test_a_script_with_children_of_its_own(model, tmp_path, temp_folder, child, number):
    then = f"{CHILDREN[child]}\ntime.sleep(600)"
    script = SCRIPT.format(command=scripted_worker.COMMAND, model=str(model), options={"workers": 2}, then=then)
    with parent(script, tmp_path, temp_folder) as (process, output):
        eventually(lambda: "started" in output())
        end_and_check(process, number, temp_folder)


def test_a_forked_child_can_neither_use_nor_end_the_engine(model, tmp_path, temp_folder):
    then = """
before = llm.generate([9]).timings.worker
if not os.fork():
    with llm:
        llm.generate([9])
os.wait()
print("same worker:", llm.generate([9]).timings.worker == before, flush=True)
time.sleep(600)
"""
    script = SCRIPT.format(command=scripted_worker.COMMAND, model=str(model), options={}, then=then)
    with parent(script, tmp_path, temp_folder) as (process, output):
        eventually(lambda: "same worker: True" in output(), timeout_sec=30)
        assert "not in a forked child" in output()
        end_and_check(process, signal.SIGINT, temp_folder)
