"""The three dtypes, and their conversions to and from float32 vectors."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import models, register_model

from ekiden.worker.kernels.cpu.native.target import BF16_DOT, HALF_CONVERSION, I16, call
from ekiden.worker.kernels.cpu.native.vectors import FLOATS, HALVES, WORDS, constant
from ekiden.worker.kernels.cpu.program import LANES


class HalfType(types.Type):  # type: ignore[misc]
    """Sixteen bits that a kernel can copy, but can compute with only as a vector."""


register_model(HalfType)(lambda manager, kind: models.PrimitiveModel(manager, kind, I16))
bfloat16, float16 = HalfType("bfloat16"), HalfType("float16")
DTYPES = {"bfloat16": bfloat16, "float16": float16, "float32": types.float32}


class _BFloat(ir.Type):  # type: ignore[misc]
    """LLVM has this type; llvmlite does not."""

    def _to_string(self) -> str:
        return "bfloat"


BFLOAT = _BFloat()
_IEEE_HALVES = ir.VectorType(ir.HalfType(), LANES)


def emit_widen(builder: Any, dtype: Any, stored: Any) -> Any:
    if dtype == bfloat16:
        return builder.bitcast(builder.shl(builder.zext(stored, WORDS), constant(16)), FLOATS)
    if dtype == float16 and HALF_CONVERSION:
        return builder.fpext(builder.bitcast(stored, _IEEE_HALVES), FLOATS)
    return _widen_half_by_hand(builder, builder.zext(stored, WORDS)) if dtype == float16 else stored


def emit_round(builder: Any, dtype: Any, vector: Any) -> Any:
    """To nearest, ties to even."""
    if dtype == bfloat16 and BF16_DOT:
        rounded = call(builder, "llvm.x86.avx512bf16.cvtneps2bf16.512", ir.VectorType(BFLOAT, LANES), vector)
        return builder.bitcast(rounded, HALVES)
    if dtype == bfloat16:
        rounded = _drop_bits(builder, builder.bitcast(vector, WORDS), 16)
        is_nan = builder.fcmp_unordered("uno", vector, vector)
        return builder.trunc(builder.select(is_nan, constant(0x7FC0), rounded), HALVES)
    if dtype == float16 and HALF_CONVERSION:
        return builder.bitcast(builder.fptrunc(vector, _IEEE_HALVES), HALVES)
    return builder.trunc(_round_half_by_hand(builder, vector), HALVES) if dtype == float16 else vector


def _drop_bits(builder: Any, bits: Any, count: int) -> Any:
    odd = builder.and_(builder.lshr(bits, constant(count)), constant(1))
    return builder.lshr(builder.add(builder.add(bits, constant(2 ** (count - 1) - 1)), odd), constant(count))


def _widen_half_by_hand(builder: Any, bits: Any) -> Any:
    magnitude = builder.shl(builder.and_(bits, constant(0x7FFF)), constant(13))
    # Multiplying moves the exponent's bias, and normalizes the subnormals too.
    finite = builder.bitcast(builder.fmul(builder.bitcast(magnitude, FLOATS), constant(2.0**112)), WORDS)
    is_finite = builder.icmp_signed("<", magnitude, constant(0x7C00 << 13))
    widened = builder.select(is_finite, finite, builder.or_(magnitude, constant(0x7F800000)))
    return builder.bitcast(
        builder.or_(widened, builder.shl(builder.and_(bits, constant(0x8000)), constant(16))), FLOATS
    )


def _round_half_by_hand(builder: Any, vector: Any) -> Any:
    bits = builder.bitcast(vector, WORDS)
    magnitude = builder.and_(bits, constant(0x7FFFFFFF))
    size = builder.bitcast(magnitude, FLOATS)
    normal = _drop_bits(builder, builder.sub(magnitude, constant(112 << 23)), 13)
    # The last place of 0.5 in float32 is the step between float16's subnormals.
    subnormal = builder.and_(builder.bitcast(builder.fadd(size, constant(0.5)), WORDS), constant(0xFFFF))
    rounded = builder.select(builder.fcmp_ordered("<", size, constant(2.0**-14)), subnormal, normal)
    rounded = builder.select(builder.fcmp_ordered(">=", size, constant(2.0**16)), constant(0x7C00), rounded)
    rounded = builder.select(builder.fcmp_unordered("uno", size, size), constant(0x7E00), rounded)
    return builder.or_(rounded, builder.and_(builder.lshr(bits, constant(16)), constant(0x8000)))
