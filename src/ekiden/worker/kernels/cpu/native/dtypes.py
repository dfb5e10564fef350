"""The types that numbers are stored in, and their conversions to and from float32 vectors."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import models, register_model

from ekiden.worker.kernels.cpu.native.target import BF16_DOT, HALF_CONVERSION, I8, I16, INT8_DOT, call
from ekiden.worker.kernels.cpu.native.vectors import FLOATS, HALVES, WORDS, constant
from ekiden.worker.kernels.cpu.program import LANES
from ekiden.worker.kernels.ops import FP8_MAX

# Adding this leaves the nearest integer in a float32's low bits.
ROUNDER = 1.5 * 2**23


class NarrowType(types.Type):  # type: ignore[misc]
    """Bits that a kernel can copy, but can compute with only as a vector."""

    def __init__(self, name: str, layout: Any) -> None:
        self.layout = layout
        super().__init__(name)


register_model(NarrowType)(lambda manager, kind: models.PrimitiveModel(manager, kind, kind.layout))
bfloat16, float16, float8 = NarrowType("bfloat16", I16), NarrowType("float16", I16), NarrowType("float8_e4m3fn", I8)
DTYPES = {dtype.name: dtype for dtype in (bfloat16, float16, float8, types.float32, types.int8)}
# Int8 in 16 bits. Of every four, the even ones come first, as a mask and a shift part the bytes of a word.
wide_int8 = NarrowType("wide_int8", I16)


def factor_type(values: Any, stored: Any) -> Any:
    """What `program.Factors` points to."""
    if stored == types.int8:
        return stored if INT8_DOT else wide_int8
    return values if values == bfloat16 and BF16_DOT else types.float32


class _BFloat(ir.Type):  # type: ignore[misc]
    """LLVM has this type; llvmlite does not."""

    def _to_string(self) -> str:
        return "bfloat"


BFLOAT = _BFloat()
_IEEE_HALVES = ir.VectorType(ir.HalfType(), LANES)
_BYTES = ir.VectorType(I8, LANES)


def emit_widen(builder: Any, dtype: Any, stored: Any) -> Any:
    if dtype == float8:
        return _widen_float8(builder, stored)
    if dtype == bfloat16:
        return builder.bitcast(builder.shl(builder.zext(stored, WORDS), constant(16)), FLOATS)
    if dtype == float16 and HALF_CONVERSION:
        return builder.fpext(builder.bitcast(stored, _IEEE_HALVES), FLOATS)
    return _widen_half_by_hand(builder, builder.zext(stored, WORDS)) if dtype == float16 else stored


def emit_round(builder: Any, dtype: Any, vector: Any) -> Any:
    """To nearest, ties to even."""
    if dtype == float8:
        return builder.trunc(_round_float8(builder, vector), _BYTES)
    if dtype in (types.int8, wide_int8):
        whole = builder.bitcast(builder.fadd(vector, constant(ROUNDER)), WORDS)
        if dtype == types.int8:
            return builder.trunc(whole, _BYTES)
        order = WORDS([start + index for start in range(0, LANES, 4) for index in (0, 2, 1, 3)])
        return builder.trunc(builder.shuffle_vector(whole, whole, order), HALVES)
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


def _widen_float8(builder: Any, stored: Any) -> Any:
    """Put in a float16's places, the bits mean a 256th of their value, subnormals included."""
    moved = builder.shl(builder.sext(stored, HALVES), HALVES([7] * LANES))
    # The exponent's top bit now copies the sign. Only a NaN's seven ones carry into it, and then it must be set.
    top, rest = HALVES([0x4000] * LANES), builder.and_(moved, HALVES([~0x4000] * LANES))
    half = builder.or_(rest, builder.and_(builder.add(rest, HALVES([0x80] * LANES)), top))
    return builder.fmul(emit_widen(builder, float16, half), constant(256.0))


def _round_float8(builder: Any, vector: Any) -> Any:
    """Saturating."""
    bits = builder.bitcast(vector, WORDS)
    size = builder.bitcast(builder.and_(bits, constant(0x7FFFFFFF)), FLOATS)
    size = builder.select(builder.fcmp_ordered(">", size, constant(FP8_MAX)), constant(FP8_MAX), size)
    normal = _drop_bits(builder, builder.sub(builder.bitcast(size, WORDS), constant(120 << 23)), 20)
    # The last place of 2 ** 14 in float32 is the step between the subnormals.
    subnormal = builder.bitcast(builder.fadd(size, constant(2.0**14)), WORDS)
    rounded = builder.select(builder.fcmp_ordered("<", size, constant(2.0**-6)), subnormal, normal)
    rounded = builder.select(builder.fcmp_unordered("uno", size, size), constant(0x7F), rounded)
    return builder.or_(rounded, builder.and_(builder.lshr(bits, constant(24)), constant(0x80)))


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
