"""The thread team."""

import subprocess
import sys
import threading
import time

import numpy as np
import psutil
import pytest
import torch

from ekiden.worker.kernels.ops import DRAW
from tests.cpu.harness import Model, random_prompts

pytestmark = pytest.mark.slow

PROMPTS = random_prompts(301, 1, 77, 130)


def team_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("ekiden-cpu")]


def everything(threads, chunk):
    with Model("cpu", torch.bfloat16, threads) as model:
        hidden, logits = model.run(PROMPTS, chunk)
        rows = np.arange(len(PROMPTS), dtype=np.int32)
        tokens = model.ops.sample(logits, np.array([(row, 1.0, 0.9, 0.0, 50) for row in rows], DRAW), rows)
        return hidden, logits, tokens, *model.ops.score(logits, tokens, rows, 5)


@pytest.mark.parametrize("chunk", [1, 512])
@pytest.mark.parametrize("threads", [2, 3, 16])
def test_bits_do_not_depend_on_the_number_of_threads(threads, chunk):
    for alone, shared in zip(everything(1, 512), everything(threads, chunk), strict=True):
        assert torch.equal(alone, shared)


def test_an_idle_team_sleeps_and_wakes_for_the_next_step():
    others = set(team_threads())
    with Model("cpu", torch.bfloat16, threads=3) as model:
        members = {thread.native_id for thread in set(team_threads()) - others}
        expected = model.run(PROMPTS, 512)[1]
        if sys.platform == "linux":
            # A thread that spins or yields is always runnable.
            deadline = time.monotonic() + 60
            while not all(psutil.Process(member).status() == psutil.STATUS_SLEEPING for member in members):
                assert time.monotonic() < deadline
                time.sleep(0.01)
            switches = [psutil.Process(member).num_ctx_switches() for member in members]
            time.sleep(0.3)
            assert [psutil.Process(member).num_ctx_switches() for member in members] == switches
        assert len(members) == 2
        assert torch.equal(model.run(PROMPTS, 512)[1], expected)


@pytest.mark.parametrize("steps", [0, 1])
def test_close_ends_the_threads_and_may_be_repeated(steps):
    before = team_threads()
    with Model("cpu", torch.bfloat16, threads=4) as model:
        assert len(team_threads()) == len(before) + 3
        for _ in range(steps):
            model.run(PROMPTS, 512)
        model.ops.close()
        assert team_threads() == before


def test_a_step_does_not_wait_for_absent_threads():
    with Model("cpu", torch.bfloat16, threads=4) as model:
        expected = model.run(PROMPTS, 512)[1]
        model.ops.close()
        assert torch.equal(model.run(PROMPTS, 512)[1], expected)


def test_a_second_model_takes_turns_on_the_same_threads():
    before, shape = team_threads(), {"hidden_size": 40, "heads": 2, "layers": 1, "windows": (None,)}
    with Model("cpu", torch.bfloat16, **shape) as alone:
        expected = alone.run(PROMPTS, 100)[1]
    with Model("cpu", torch.bfloat16, threads=3) as model:
        first, second = model.run(PROMPTS, 100)[1], Model(model, torch.bfloat16, **shape)
        assert len(team_threads()) == len(before) + 2
        assert torch.equal(second.run(PROMPTS, 100)[1], expected)
        assert torch.equal(model.run(PROMPTS, 100)[1], first)
    assert team_threads() == before


def test_importing_starts_no_thread():
    script = "import threading, ekiden.worker.kernels.cpu.backend; assert threading.active_count() == 1"
    subprocess.run([sys.executable, "-c", script], check=True)
