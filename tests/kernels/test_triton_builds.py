import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.backends import CUDA, needs_gpu
from tests.support.driver import drive, random_tokens, request


def compiled_for(*arguments):
    command = [sys.executable, Path(__file__).with_name("compile_for.py"), *map(str, arguments)]
    done = subprocess.run(command, env={**os.environ, "TRITON_INTERPRET": "0"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return set(done.stdout.split())


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs Triton")
@pytest.mark.parametrize(("capability", "dtype"), [(90, "bfloat16"), (89, "float16"), (80, "float32")])
def test_every_kernel_compiles_and_fits_in_shared_memory(capability, dtype):
    own = {"preloading", "attend_wide"} if capability == 90 else {"streaming"}
    assert own | {"attend", "choose"} <= compiled_for(capability, dtype)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs Triton")
@pytest.mark.parametrize("capability", [90, 89])
def test_experts_windows_and_the_fp8_cache_compile_and_fit_in_shared_memory(capability):
    assert {"attend", "grouped"} <= compiled_for(capability, "bfloat16", "mixture")


@needs_gpu
@pytest.mark.slow
def test_gpu_compiles_and_loads_nothing_while_serving(checkpoint, monkeypatch):
    import triton

    style = {"max_tokens": 5, "temperature": 1.0, "top_k": 9, "logprobs": 2, "prompt_logprobs": 1}
    late = []
    with drive(checkpoint("Qwen3"), max_batch_size=600, kv={"max_tokens": 100_000}, **CUDA) as driver:
        monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **details: late.append(details["repr"]))
        monkeypatch.setattr(triton.knobs.runtime, "kernel_load_start_hook", lambda *details: late.append(details))
        for count, length in [(1, 1), (1, 3000), (3, 700), (7, 2), (20, 9), (50, 3), (130, 20), (600, 2)]:
            driver.run([request(random_tokens(seed, length), **style) for seed in range(count)])
    assert late == []
