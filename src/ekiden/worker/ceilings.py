"""How fast a device can read its memory and multiply matrices: the two ceilings of the benchmark's roofline.

`python -m ekiden.worker.ceilings DEVICE DTYPE CPU_THREADS` prints them as JSON. Each compiler is imported where it is
used, since a CPU build of torch brings no Triton.
"""

import json
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch


def _seconds_per_call(call: Callable[[], object], budget_s: float) -> list[float]:
    call()
    seconds: list[float] = []
    while sum(seconds) < budget_s:
        start = time.perf_counter()
        call()
        seconds.append(time.perf_counter() - start)
    return seconds


def cuda_ceilings(device: torch.device, dtype: torch.dtype) -> tuple[float, float]:
    """Bytes read and floating-point operations, each per second."""
    import triton
    import triton.language as tl

    @triton.jit  # type: ignore[untyped-decorator]
    def sum_blocks(values, sums, size: tl.constexpr):  # type: ignore[no-untyped-def]
        block = tl.program_id(0)
        tl.store(sums + block, tl.sum(tl.load(values + block * size + tl.arange(0, size))))

    def sustained_seconds(launch: Callable[[], object], budget_s: float) -> float:
        """A median, since a GPU's first bursts run at a clock that its power limit does not let it keep."""
        launches = 16

        def burst() -> None:
            for _ in range(launches):
                launch()
            torch.cuda.synchronize()

        return float(np.median(_seconds_per_call(burst, budget_s))) / launches

    torch.cuda.set_device(device.index or 0)
    blocks, size = 2**16, 2**13
    values, sums = torch.rand(blocks * size, device=device), torch.empty(blocks, device=device)
    options = {"num_warps": 8, "enable_fp_fusion": False}  # Triton warns if fusion is left to it
    reading = sustained_seconds(lambda: sum_blocks[(blocks,)](values, sums, size, **options), 0.3)
    a, b = torch.randn(2, 8192, 8192, device=device, dtype=dtype)
    multiplying = sustained_seconds(lambda: a @ b.T, 1.5)
    return values.nbytes / reading, 2 * len(a) ** 3 / multiplying


def cpu_ceilings(dtype: torch.dtype, threads: int) -> tuple[float, float]:
    """The best of many short tries, since other processes can only slow one down."""
    torch.set_num_threads(threads)
    # 512 MiB, to be beyond the caches; from NumPy, which asks for huge pages.
    values = torch.from_numpy(np.ones((2**13, 2**14), np.float32))
    read_rate = values.nbytes / min(_seconds_per_call(lambda: values.sum(1), 0.7))
    a, b = torch.randn(2, 512, 512, dtype=dtype)
    # torch's matmul reaches matrix units such as AMX, but falls short of the peak of plain vector units.
    library_flops = 2 * len(a) ** 3 / min(_seconds_per_call(lambda: a @ b.T, 0.1))
    return read_rate, max(library_flops, _cpu_vector_rate(dtype, threads))


def _cpu_vector_rate(dtype: torch.dtype, threads: int) -> float:
    """Multiply-adds on registers alone, with the widest instruction that the CPU has for `dtype`."""
    import numba
    from llvmlite import binding

    features = binding.get_host_cpu_features()
    lanes = 16 if features.get("avx512f") else 8 if features.get("avx") else 4
    paired = dtype == torch.bfloat16 and bool(features.get("avx512bf16"))
    chains = 12 if lanes == 8 else 24  # independent sums hide the latency; AVX2 has only 16 registers
    rounds = 500_000
    multiply_add = numba.extending.intrinsic(_multiply_add_loop(lanes, paired, chains))

    @numba.njit(parallel=True)  # type: ignore[untyped-decorator]
    def run(results: Any, rounds: int) -> None:
        for thread in numba.prange(len(results)):
            results[thread] = multiply_add(rounds)

    numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))
    results = np.zeros(threads, np.float32)
    flops = threads * rounds * chains * lanes * (4 if paired else 2)
    return flops / min(_seconds_per_call(lambda: run(results, rounds), 0.5))


def _multiply_add_loop(lanes: int, paired: bool, chains: int) -> Callable[..., Any]:
    import numba
    from llvmlite import ir
    from numba.core import cgutils

    class BFloat(ir.Type):  # type: ignore[misc]
        def _to_string(self) -> str:
            return "bfloat"

    floats = ir.VectorType(ir.FloatType(), lanes)
    factors = ir.VectorType(BFloat(), 2 * lanes) if paired else floats
    name = "llvm.x86.avx512bf16.dpbf16ps.512" if paired else f"llvm.fma.v{lanes}f32"

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        factor = builder.bitcast(floats([0.3] * lanes), factors)
        instruction = ir.Function(builder.module, ir.FunctionType(floats, [floats, factors, factors]), name)
        # Distinct starting values, all used in the end, so that the compiler can neither merge nor drop a chain.
        sums = [cgutils.alloca_once_value(builder, floats([float(chain)] * lanes)) for chain in range(chains)]
        with cgutils.for_range(builder, arguments[0]):
            for chain in sums:
                builder.store(builder.call(instruction, [builder.load(chain), factor, factor]), chain)
        total = floats(None)
        for chain in sums:
            total = builder.fadd(total, builder.load(chain))
        return builder.extract_element(total, builder.and_(arguments[0], ir.IntType(64)(lanes - 1)))

    return lambda typing_context, rounds: (numba.float32(numba.int64), emit)


def main() -> None:
    device, dtype, threads = torch.device(sys.argv[1]), getattr(torch, sys.argv[2]), int(sys.argv[3])
    read, flops = cuda_ceilings(device, dtype) if device.type == "cuda" else cpu_ceilings(dtype, threads)
    print(json.dumps({"read_gb_per_s": read / 1e9, "matmul_gflop_per_s": flops / 1e9}))


if __name__ == "__main__":
    main()
