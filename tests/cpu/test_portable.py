"""The code for other CPUs. Numba fixes its target on import, so each case runs this file in a process of its own."""

import os
import platform
import subprocess
import sys
from pathlib import Path

import llvmlite.binding as llvm
import numpy as np
import pytest
import torch

from ekiden.worker.kernels.ops import DRAW
from tests.cpu import test_quantized
from tests.cpu.harness import CONFIG, Model, make_batch, random_prompts

AVX2 = ("haswell", "+avx,+avx2,+fma,+f16c")
BASELINE = ("generic", "")  # On x86 it has neither fused multiply-add nor float16 conversion.
TOLERANCES = {torch.bfloat16: 0.1, torch.float16: 0.015, torch.float32: 2e-5}


@pytest.mark.slow
@pytest.mark.parametrize(("target", "dtype"), [(AVX2, "bfloat16"), (AVX2, "float32"), (BASELINE, "float16")])
def test_portable_code(target, dtype):
    if target == AVX2 and not (platform.machine() == "x86_64" and llvm.get_host_cpu_features().get("avx2")):
        pytest.skip("this CPU lacks AVX2")
    run_apart(dtype, NUMBA_CPU_NAME=target[0], NUMBA_CPU_FEATURES=target[1])


@pytest.mark.slow
def test_the_avx512_branches_with_their_instructions_emulated(tmp_path):
    if platform.machine() != "x86_64" or llvm.get_host_cpu_features().get("avx512bf16"):
        pytest.skip("only for x86 CPUs on which the other tests cannot reach them")
    run_apart("bfloat16", "emulated", XDG_CACHE_HOME=str(tmp_path))


def run_apart(*arguments, **environment):
    command = [sys.executable, "-m", "tests.cpu.test_portable", *arguments]
    subprocess.run(command, env=os.environ | environment, cwd=Path(__file__).parents[2], check=True)


def check_decoder(dtype):
    prompts = random_prompts(301, 1, 77, 130)
    with Model("cpu", dtype) as model, Model("reference", dtype) as reference:
        results = model.run(prompts, 512)
        torch.testing.assert_close(results, reference.run(prompts, 512), atol=TOLERANCES[dtype], rtol=0)
        rows, logits = np.arange(len(prompts), dtype=np.int32), results[1]
        draws = np.array([(1, 0, 1, 0, 0), (2, 1, 1, 0, 0), (3, 0.7, 0.5, 0, 40), (4, 1.5, 1, 0.2, 0)], DRAW)
        tokens = model.ops.sample(logits, draws, rows)
        assert torch.equal(tokens, reference.ops.sample(logits, draws, rows))
        torch.testing.assert_close(
            model.ops.score(logits, tokens, rows, 5), reference.ops.score(logits, tokens, rows, 5)
        )
    for threads, block, chunk in ((1, 16, 1), (3, 64, 7), (2, 128, 100)):
        with Model("cpu", dtype, threads, block) as model:
            assert all(map(torch.equal, model.run(prompts, chunk), results))


def check_rounding(dtype):
    """Adding to the residual widens both operands and rounds the sum: do so for every 16-bit pattern."""
    width = 256
    patterns = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype).view(-1, width)
    with Model("cpu", dtype, config={**CONFIG, "hidden_size": width}) as model:
        residual, delta, out, weight = (*(model.ops.buffer(width) for _ in range(3)), torch.ones(width))
        model.ops.record(
            lambda: model.ops.add_norm(residual, delta, weight, out), model.cache, model.decoder.weights.head
        )
        for other in (patterns.roll(1), patterns.roll(4, 0), patterns.flip(1) * -0.37):
            residual[: len(patterns)], delta[: len(patterns)] = patterns, other
            model.ops.replay(make_batch([(0, 0, [0] * len(patterns))]))
            torch.testing.assert_close(residual[: len(patterns)], patterns + other, atol=0, rtol=0, equal_nan=True)


if __name__ == "__main__":
    from ekiden.worker.kernels.cpu.native import target
    from tests.cpu import avx512

    if emulated := "emulated" in sys.argv:
        avx512.emulate()
    assert emulated == target.AVX512
    torch.set_num_threads(1)
    chosen = getattr(torch, sys.argv[1])
    check_decoder(chosen)
    if chosen.itemsize == 2:
        check_rounding(chosen)
    if chosen == torch.float32 or emulated:
        test_quantized.test_an_int8_product_is_that_of_inputs_rounded_by_group(328, gated=True)
    if chosen == torch.float16:
        test_quantized.test_the_fp8_cache_rounds_and_widens_every_value(chosen)
