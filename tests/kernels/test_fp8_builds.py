"""Run as a script, this compiles the FP8 kernels for a GPU that need not be present."""

import os
import subprocess
import sys

import pytest


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs Triton")
@pytest.mark.parametrize(("capability", "scheme"), [(90, "blocks"), (90, "rows"), (89, "blocks")])
def test_every_product_fits_in_shared_memory_and_takes_one_kind_of_instruction(capability, scheme):
    command = [sys.executable, "-m", "tests.kernels.test_fp8_builds", str(capability), scheme]
    done = subprocess.run(command, env={**os.environ, "TRITON_INTERPRET": "0"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    expected = {"preloading:wgmma", "many_rows:wgmma"} if capability == 90 else {"streaming:mma", "persistent:mma"}
    assert set(done.stdout.split()) == expected


def print_instructions(capability, scheme):
    import re
    from unittest import mock

    import torch
    import triton
    from triton.backends.compiler import GPUTarget

    from ekiden.worker.kernels.cuda import fp8, matmul
    from ekiden.worker.kernels.ops import FP8, Scales
    from tests.kernels.compile_for import GPUS

    driver = mock.Mock(get_current_device=lambda: 0, get_current_target=lambda: GPUTarget("cuda", capability, 32))
    triton.runtime.driver.set_active(driver)
    weight, gpu = torch.empty(4096, 4096, dtype=FP8), GPUS[capability]
    scales = fp8.WeightScales.of(Scales(torch.ones(4096, 32 if scheme == "blocks" else 1)))
    for rows in (8, 32, 64, 256, 512, 2048):
        x, out = fp8.Rounded.room(rows, weight, scales), torch.empty(rows, 4096, dtype=torch.bfloat16)
        count, matrix = torch.zeros(1, dtype=torch.int32), matmul.Linear(weight, None, None, scales)
        launch = matmul.multiply(gpu, count, rows, x, matrix, out)
        kernel = launch.kernel.warmup(*launch.args, grid=launch.grid, **launch.options)
        assert kernel.metadata.shared <= gpu.shared_bytes, launch.options
        print(*{f"{kernel.name}:{kind}" for kind in re.findall(r"\s(wgmma|mma)\.\S*e4m3", kernel.asm["ptx"])})


if __name__ == "__main__":
    print_instructions(int(sys.argv[1]), sys.argv[2])
