"""Makes the kernels take their AVX-512 branches on any CPU, with portable code in place of those instructions."""

from llvmlite import ir

from ekiden.worker.kernels.cpu.native import target

_real_call = target.call
FLOATS, WORDS, SHORTS = (ir.VectorType(lane, 16) for lane in (ir.FloatType(), target.I32, target.I16))


def emulate():
    """Call it before any other kernel module is imported, with a kernel cache of its own."""
    target.AVX512 = target.BF16_DOT = target.INT8_DOT = True
    target.ACCUMULATORS, target.TILE_ROWS = 16, 8
    target.call = _call


def _call(builder, name, result, *arguments):
    if "avx512" not in name:
        return _real_call(builder, name, result, *arguments)
    return builder.bitcast(_INSTRUCTIONS[name.removeprefix("llvm.x86.")](builder, *arguments), result)


def _math(builder, name, *arguments):
    return _real_call(builder, f"llvm.{name}.v16f32", FLOATS, *arguments)


def _bfloat16_dot(builder, total, *pairs):
    for widen, operand in ((builder.and_, WORDS(-65536)), (builder.shl, WORDS(16))):
        factors = (builder.bitcast(widen(builder.bitcast(pair, WORDS), operand), FLOATS) for pair in pairs)
        total = _math(builder, "fma", *factors, total)
    return total


def _int8_dot(builder, total, unsigned, signed):
    for shift in map(WORDS, (0, 8, 16, 24)):
        left, right = builder.shl(unsigned, shift), builder.shl(signed, shift)
        total = builder.add(total, builder.mul(builder.lshr(left, WORDS(24)), builder.ashr(right, WORDS(24))))
    return total


def _to_bfloat16(builder, x):
    bits = builder.bitcast(x, WORDS)
    odd = builder.and_(builder.lshr(bits, WORDS(16)), WORDS(1))
    rounded = builder.lshr(builder.add(builder.add(bits, WORDS(0x7FFF)), odd), WORDS(16))
    return builder.trunc(builder.select(builder.fcmp_unordered("uno", x, x), WORDS(0x7FC0), rounded), SHORTS)


def _fraction(builder, x, *_):
    infinite = builder.fcmp_ordered("==", _math(builder, "fabs", x), FLOATS(float("inf")))
    return builder.select(infinite, FLOATS(0.0), builder.fsub(x, _math(builder, "roundeven", x)))


def _scale(builder, x, exponent, *_):
    power = builder.fptosi(_math(builder, "maxnum", exponent, FLOATS(-127.0)), WORDS)
    return builder.fmul(x, builder.bitcast(builder.shl(builder.add(power, WORDS(127)), WORDS(23)), FLOATS))


_INSTRUCTIONS = {
    "avx512bf16.dpbf16ps.512": _bfloat16_dot,
    "avx512.vpdpbusd.512": _int8_dot,
    "avx512bf16.cvtneps2bf16.512": _to_bfloat16,
    "avx512.mask.reduce.ps.512": _fraction,
    "avx512.mask.scalef.ps.512": _scale,
}
