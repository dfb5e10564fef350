"""The CPU that Numba compiles for, and the two ways to write code for it."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import njit
from numba.core import cgutils
from numba.core.registry import cpu_target

TRIPLE, CPU_NAME, FEATURES = cpu_target.target_context.codegen().magic_tuple()


def _has(*features: str) -> bool:
    return all(f"+{feature}" in FEATURES.split(",") for feature in features)


X86 = TRIPLE.startswith("x86")
ARM = TRIPLE.startswith(("aarch64", "arm64"))
AVX512 = _has("avx512f", "avx512dq")
BF16_DOT = _has("avx512f", "avx512bf16")
INT8_DOT = _has("avx512f", "avx512vnni")
# Without these, LLVM would call a runtime library for each lane.
FMA = not X86 or _has("fma")
HALF_CONVERSION = ARM or _has("f16c")

# How many vectors of sums fit in the registers beside the operands, and how many rows a tile takes.
ACCUMULATORS, TILE_ROWS = (16, 8) if AVX512 else (6, 6)

# Kernels allocate nothing and raise nothing, so their code needs no part of Numba or Python to run.
_OPTIONS = {"error_model": "numpy", "_nrt": False, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
kernel = njit(**_OPTIONS)
inlined = njit(forceinline=True, **_OPTIONS)

# What an `@intrinsic` returns: its signature, and the function that emits its IR.
Lowering = tuple[Any, Callable[..., Any]]

I1, I8, I16, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))


def call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    """Emit a call to an LLVM intrinsic or a C function."""
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)
