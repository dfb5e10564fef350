"""2 ** x for x below 127: exactly 1 at 0, exactly 0 at -inf, and NaN at NaN."""

from typing import Any

from numba import types
from numba.extending import intrinsic

from ekiden.worker.kernels.cpu.native.target import AVX512, I16, I32, Lowering, call, inlined
from ekiden.worker.kernels.cpu.native.vectors import FLOATS, WORDS, Vector, constant, emit_max, floats, fma

LOG2_E = 1.4426950408889634

# Adding this leaves the nearest integer, with float32's exponent bias, in the low bits.
_ROUNDER = 1.5 * 2**23 + 127
# The last arguments of an AVX-512 intrinsic: no masking, and the current rounding mode.
_PLAIN = FLOATS(None), I16(-1), I32(4)


@intrinsic
def _split(_: Any, x: Any) -> Lowering:
    """The nearest integer, in the form that `_scale` takes, and the rest."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        if AVX512:
            rest = call(builder, "llvm.x86.avx512.mask.reduce.ps.512", FLOATS, values[0], I32(0), *_PLAIN)
            whole = builder.fsub(values[0], rest)
        else:
            bounded = emit_max(builder, values[0], constant(-127.0))
            whole = builder.fadd(bounded, constant(_ROUNDER))
            rest = builder.fsub(bounded, builder.fsub(whole, constant(_ROUNDER)))
        return context.make_tuple(builder, signature.return_type, [whole, rest])

    return types.UniTuple(floats, 2)(floats), emit


@intrinsic
def _scale(_: Any, x: Any, whole: Any) -> Lowering:
    def emit(_: Any, builder: Any, __: Any, values: Any) -> Any:
        if AVX512:
            return call(builder, "llvm.x86.avx512.mask.scalef.ps.512", FLOATS, *values, *_PLAIN)
        power = builder.shl(builder.bitcast(values[1], WORDS), constant(23))
        return builder.fmul(values[0], builder.bitcast(power, FLOATS))

    return floats(floats, floats), emit


@inlined
def exp2(x: Vector) -> Vector:
    """To a relative error of 2e-7."""
    whole, rest = _split(x)
    power = fma(rest, 0.0013264727, 0.009671513)
    power = fma(rest, power, 0.055507336)
    power = fma(rest, power, 0.24022242)
    power = fma(rest, power, 0.693147)
    return _scale(fma(rest, power, 1.0), whole)


@inlined
def rough_exp2(x: Vector) -> Vector:
    """To 1.1e-4, a fortieth of bfloat16's rounding."""
    whole, rest = _split(x)
    return _scale(fma(rest, fma(rest, fma(rest, 0.05500893, 0.24221095), 0.6932829), 1.0), whole)
