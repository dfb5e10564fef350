"""Vectors of `LANES` numbers as Numba values. LLVM spreads one over as many registers as the CPU needs.

Arithmetic is IEEE, in the order written. A scalar operand stands for a vector of copies.
"""

import operator
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from ekiden.worker.kernels.cpu.native.target import FMA, I1, I16, I32, I64, Lowering, call
from ekiden.worker.kernels.cpu.program import LANES

Vector = Any

FLOATS, WORDS, HALVES, FLAGS = (ir.VectorType(lane, LANES) for lane in (ir.FloatType(), I32, I16, I1))
LANE_NUMBERS = WORDS(list(range(LANES)))


class VectorType(types.Type):  # type: ignore[misc]
    def __init__(self, lane: Any, layout: Any) -> None:
        self.lane, self.layout = lane, layout
        super().__init__(f"Vector({lane})")


floats, words, flags = VectorType(types.float32, FLOATS), VectorType(types.uint32, WORDS), VectorType(types.bool, FLAGS)
register_model(VectorType)(lambda manager, kind: models.PrimitiveModel(manager, kind, kind.layout))


def emit_splat(builder: Any, scalar: Any) -> Any:
    single = builder.insert_element(ir.VectorType(scalar.type, LANES)(ir.Undefined), scalar, I32(0))
    return builder.shuffle_vector(single, single, WORDS(None))


def emit_fma(builder: Any, a: Any, b: Any, c: Any) -> Any:
    return call(builder, f"llvm.fma.v{LANES}f32", FLOATS, a, b, c) if FMA else builder.fadd(builder.fmul(a, b), c)


def constant(value: int | float) -> Any:
    return (FLOATS if isinstance(value, float) else WORDS)([value] * LANES)


def emit_first(builder: Any, count: Any) -> Any:
    return builder.icmp_signed("<", LANE_NUMBERS, emit_splat(builder, builder.trunc(count, I32)))


def _as_vectors(context: Any, builder: Any, kind: VectorType, values: Any, given: Any) -> list[Any]:
    return [
        value if source == kind else emit_splat(builder, context.cast(builder, value, source, kind.lane))
        for value, source in zip(values, given, strict=True)
    ]


def _define(function: Any, instructions: dict[VectorType, str], comparison: str | None = None) -> None:
    """Give vectors a binary operator."""

    def kind_of(*operands: Any) -> Any:
        return next((operand for operand in operands if operand in instructions), None)

    def result_type(left: Any, right: Any) -> Any:
        return flags if comparison and kind_of(left, right) else kind_of(left, right)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        kind = kind_of(*signature.args)
        operands = _as_vectors(context, builder, kind, values, signature.args)
        return getattr(builder, instructions[kind])(*([comparison] if comparison else []), *operands)

    type_callable(function)(lambda _: result_type)
    for operands in ((VectorType, VectorType), (VectorType, types.Number), (types.Number, VectorType)):
        lower_builtin(function, *operands)(emit)


_define(operator.add, {floats: "fadd", words: "add"})
_define(operator.sub, {floats: "fsub"})
_define(operator.mul, {floats: "fmul", words: "mul"})
_define(operator.truediv, {floats: "fdiv"})
_define(operator.and_, {flags: "and_"})
_define(operator.xor, {words: "xor"})
_define(operator.rshift, {words: "lshr"})
for _function, _symbol in ((operator.lt, "<"), (operator.gt, ">"), (operator.eq, "==")):
    _define(_function, {floats: "fcmp_ordered"}, _symbol)


@intrinsic
def splat(_: Any, value: Any) -> Lowering:
    return floats(types.float32), lambda _, builder, __, values: emit_splat(builder, values[0])


@intrinsic
def lane_numbers(_: Any) -> Lowering:
    return words(), lambda *_: LANE_NUMBERS


@intrinsic
def first(_: Any, count: Any) -> Lowering:
    """True in the first `count` lanes."""
    return flags(types.int64), lambda _, builder, __, values: emit_first(builder, values[0])


@intrinsic
def from_bitmask(_: Any, bits: Any) -> Lowering:
    """Lane i is bit i."""
    return flags(types.int64), lambda _, builder, __, values: builder.bitcast(builder.trunc(values[0], I16), FLAGS)


@intrinsic
def absolute(_: Any, vector: Any) -> Lowering:
    return floats(floats), lambda _, builder, __, values: call(builder, f"llvm.fabs.v{LANES}f32", FLOATS, *values)


@intrinsic
def fma(_: Any, a: Any, b: Any, c: Any) -> Lowering:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return emit_fma(builder, *_as_vectors(context, builder, floats, values, signature.args))

    return floats(a, b, c), emit


@intrinsic
def where(_: Any, condition: Any, a: Any, b: Any) -> Lowering:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.select(values[0], *_as_vectors(context, builder, floats, values[1:], signature.args[1:]))

    return floats(flags, a, b), emit


@intrinsic
def to_floats(_: Any, vector: Any) -> Lowering:
    return floats(words), lambda _, builder, __, values: builder.uitofp(values[0], FLOATS)


@intrinsic
def lane(_: Any, vector: Any, index: Any) -> Lowering:
    return vector.lane(vector, types.int64), lambda _, builder, __, values: builder.extract_element(*values)


@intrinsic
def bitmask(_: Any, condition: Any) -> Lowering:
    """Bit i is lane i."""
    return types.int64(flags), lambda _, builder, __, values: builder.zext(builder.bitcast(values[0], I16), I64)


@intrinsic
def count_true(_: Any, condition: Any) -> Lowering:
    def emit(_: Any, builder: Any, __: Any, values: Any) -> Any:
        return builder.zext(builder.ctpop(builder.bitcast(values[0], I16)), I64)

    return types.int64(flags), emit


def emit_max(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", b, a), b, a)


@intrinsic
def maximum(_: Any, a: Any, b: Any) -> Lowering:
    """A NaN in `a` is kept and a NaN in `b` is ignored."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return emit_max(builder, *_as_vectors(context, builder, floats, values, signature.args))

    return floats(a, b), emit


def _reduction(combine: Any) -> Any:
    """Fold the lanes in one fixed tree."""

    def emit(_: Any, builder: Any, __: Any, values: Any) -> Any:
        vector, distance = values[0], LANES
        while distance := distance // 2:
            swapped = builder.shuffle_vector(vector, vector, WORDS([index ^ distance for index in range(LANES)]))
            vector = combine(builder, vector, swapped)
        return builder.extract_element(vector, I32(0))

    return intrinsic(lambda _, vector: (types.float32(floats), emit))


total = _reduction(ir.IRBuilder.fadd)
greatest = _reduction(emit_max)
