"""Opening and closing returns everything that was taken."""

import gc
import os
import re
import signal
import subprocess
from pathlib import Path

import psutil
import pytest

from ekiden import LLM, SamplingParams
from ekiden.front import launch
from tests.front.helpers import eventually
from tests.lifecycle.helpers import REAL
from tests.support.backends import CUDA, needs_gpu
from tests.support.driver import random_tokens

pytestmark = pytest.mark.slow

PAIR = {"prefill": 1, "decode": 1}
GPU_SLACK_MIB = 16  # far less than one CUDA context


def shared_memory(processes):
    maps = "".join(Path(f"/proc/{process.pid}/maps").read_text() for process in processes)
    return re.findall(r"/(?:memfd:|dev/shm/)\S*", maps)


def resources(temp_folder):
    gc.collect()
    process = psutil.Process()
    shared = shared_memory([process])
    return process.num_threads(), process.num_fds(), process.children(recursive=True), shared, os.listdir(temp_folder)


def use(llm):
    assert llm.generate(random_tokens(0, 200), SamplingParams(max_tokens=4, ignore_eos=True)).outputs[0].length == 4
    workers = llm.cluster_info()["workers"]
    assert len(workers) == 1 or any(worker["fetched_tokens"] for worker in workers)


def gpu_memory_mib():
    query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    return sum(map(int, subprocess.check_output(query, text=True).split()))


def test_ten_cycles(weights, temp_folder):
    after = []
    for layout in [{}] * 9 + [PAIR]:
        with LLM(weights, **REAL, **layout) as llm:
            use(llm)
            shared = shared_memory(psutil.Process().children())
        assert not any(map(os.path.exists, shared))
        after.append(resources(temp_folder))
    _, _, children, _, temp_files = after[0]
    assert shared and not children and not temp_files
    assert after == after[:1] * 10


@needs_gpu
def test_ten_cycles_return_the_gpus_memory(weights):
    """Needs a GPU that nothing else uses. The last cycle ends with its workers killed."""
    options = {**CUDA, "dtype": "bfloat16", "max_batch_size": 4, "max_num_tokens": 256}
    options["kv_cache_config"] = {"max_tokens": 65536}
    before = gpu_memory_mib()
    for cycle in range(10):
        with LLM(weights, **options, **(PAIR if cycle >= 8 else {})) as llm:
            use(llm)
            assert gpu_memory_mib() > before + 10 * GPU_SLACK_MIB
            for worker in llm.cluster_info()["workers"] if cycle == 9 else ():
                os.kill(worker["pid"], signal.SIGKILL)
        eventually(lambda: gpu_memory_mib() <= before + GPU_SLACK_MIB, timeout_sec=20)


@pytest.mark.usefixtures("scripted", "nothing_is_left")
def test_a_cleanup_that_meets_frozen_workers_ends_and_keeps_the_first_error(model, monkeypatch):
    monkeypatch.setattr(launch, "EXIT_GRACE_SEC", 0.2)
    with pytest.raises(ZeroDivisionError), LLM(model, workers=2) as llm:
        for worker in llm.cluster_info()["workers"]:
            os.kill(worker["pid"], signal.SIGSTOP)
        llm.generate_async([9])
        raise ZeroDivisionError
