"""Typed pointers: `p + n`, `p[n]`, and vector loads and stores that convert from and to the dtype."""

import operator
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from ekiden.worker.kernels.cpu.native.dtypes import bfloat16, emit_round, emit_widen, factor_type
from ekiden.worker.kernels.cpu.native.target import I8, I32, I64, Lowering, call, inlined
from ekiden.worker.kernels.cpu.native.vectors import emit_first, floats
from ekiden.worker.kernels.cpu.program import LANES

Pointer = Any


class PointerType(types.CPointer):  # type: ignore[misc]
    """A class of our own, so that the operator below is not given to everyone's pointers."""


@register_model(PointerType)
class _PointerModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, manager.lookup(kind.dtype).get_data_type().as_pointer())


type_callable(operator.add)(lambda _: lambda base, offset: base if isinstance(base, PointerType) else None)


@lower_builtin(operator.add, PointerType, types.Integer)
def _advance(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return builder.gep(values[0], [context.cast(builder, values[1], signature.args[1], types.int64)])


@intrinsic
def address_of(_: Any, pointer: Any) -> Lowering:
    return types.int64(pointer), lambda _, builder, __, values: builder.ptrtoint(values[0], I64)


@intrinsic
def pointer_to(_: Any, address: Any, scalar: Any) -> Lowering:
    """`scalar` is a numpy type."""
    result = PointerType(scalar.instance_type)

    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        return builder.inttoptr(values[0], context.get_value_type(result))

    return result(types.int64, scalar), emit


@intrinsic
def retyped(_: Any, pointer: Any, like: Any) -> Lowering:
    return like(pointer, like), lambda _, builder, __, values: builder.bitcast(values[0], values[1].type)


@inlined
def pointer_like(address: int, like: Pointer) -> Pointer:
    return retyped(pointer_to(address, np.uint8), like)


@inlined
def as_floats(pointer: Pointer) -> Pointer:
    return pointer_to(address_of(pointer), np.float32)


@intrinsic
def element_bytes(_: Any, pointer: Any) -> Lowering:
    return types.int64(pointer), lambda context, *_: I64(context.get_abi_sizeof(context.get_data_type(pointer.dtype)))


@inlined
def is_quantized(pointer: Pointer) -> bool:
    return bool(element_bytes(pointer) == 1)


def pair_of(dtype: Any) -> int:
    return {bfloat16: 2, types.int8: 4}.get(dtype, 1)


@intrinsic
def pair(_: Any, pointer: Any) -> Lowering:
    """How many terms of a sum lie together in a strip of this type."""
    return types.int64(pointer), lambda *_: I64(pair_of(pointer.dtype))


@intrinsic(prefer_literal=True)
def on_stack(_: Any, like: Any, size: Any) -> Lowering:
    """Room for a constant number of what `like` points to, until the calling kernel returns."""

    def emit(context: Any, builder: Any, *_: Any) -> Any:
        room = cgutils.alloca_once(builder, context.get_data_type(like.dtype), size.literal_value)
        room.align = 64
        return room

    return like(like, size), emit


def _vector_pointer(context: Any, builder: Any, kind: Any, pointer: Any) -> tuple[Any, Any, str]:
    """The vector's type in memory, a pointer to that, and its name in LLVM's intrinsics."""
    element = context.get_data_type(kind.dtype)
    layout = ir.VectorType(element, LANES)
    return layout, builder.bitcast(pointer, layout.as_pointer()), f"v{LANES}{element.intrinsic_name}.p0"


@intrinsic
def load(_: Any, pointer: Any) -> Lowering:
    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        source = _vector_pointer(context, builder, pointer, values[0])[1]
        return emit_widen(builder, pointer.dtype, builder.load(source, align=1))

    return floats(pointer), emit


@intrinsic
def store(_: Any, pointer: Any, vector: Any) -> Lowering:
    def emit(context: Any, builder: Any, _: Any, values: Any) -> None:
        target = _vector_pointer(context, builder, pointer, values[0])[1]
        builder.store(emit_round(builder, pointer.dtype, values[1]), target, align=1)

    return types.void(pointer, floats), emit


@intrinsic
def store_rounded(_: Any, pointer: Any, vector: Any, like: Any) -> Lowering:
    """No more exactly than `like` would hold it."""

    def emit(context: Any, builder: Any, _: Any, values: Any) -> None:
        rounded = emit_round(builder, like.dtype, values[1])
        stored = rounded if pointer == like else emit_widen(builder, like.dtype, rounded)
        builder.store(stored, _vector_pointer(context, builder, pointer, values[0])[1], align=1)

    return types.void(pointer, floats, like), emit


@intrinsic
def load_first(_: Any, pointer: Any, size: Any) -> Lowering:
    """Lanes from `size` on are zero, and their memory is not touched."""

    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        layout, source, name = _vector_pointer(context, builder, pointer, values[0])
        stored = cgutils.alloca_once(builder, layout)
        with builder.if_else(builder.icmp_signed(">=", values[1], I64(LANES)), likely=True) as (whole, part):
            with whole:
                builder.store(builder.load(source, align=1), stored)
            with part:
                mask = emit_first(builder, values[1])
                builder.store(
                    call(builder, f"llvm.masked.load.{name}", layout, source, I32(1), mask, layout(None)), stored
                )
        return emit_widen(builder, pointer.dtype, builder.load(stored))

    return floats(pointer, types.int64), emit


@intrinsic
def store_first(_: Any, pointer: Any, vector: Any, size: Any) -> Lowering:
    def emit(context: Any, builder: Any, _: Any, values: Any) -> None:
        _, target, name = _vector_pointer(context, builder, pointer, values[0])
        rounded = emit_round(builder, pointer.dtype, values[1])
        with builder.if_else(builder.icmp_signed(">=", values[2], I64(LANES)), likely=True) as (whole, part):
            with whole:
                builder.store(rounded, target, align=1)
            with part:
                mask = emit_first(builder, values[2])
                call(builder, f"llvm.masked.store.{name}", ir.VoidType(), rounded, target, I32(1), mask)

    return types.void(pointer, floats, types.int64), emit


def emit_prefetch(builder: Any, pointer: Any, write: bool = False) -> None:
    locality, data = I32(3), I32(1)
    line = builder.bitcast(pointer, I8.as_pointer())
    call(builder, "llvm.prefetch.p0", ir.VoidType(), line, I32(int(write)), locality, data)


@intrinsic
def prefetch(_: Any, pointer: Any) -> Lowering:
    return types.void(pointer), lambda _, builder, __, values: emit_prefetch(builder, values[0])


@intrinsic
def prefetch_to_write(_: Any, pointer: Any) -> Lowering:
    return types.void(pointer), lambda _, builder, __, values: emit_prefetch(builder, values[0], write=True)


def record_type(hint: Any, values: Any = types.uint8, stored: Any = types.uint8) -> Any:
    """Numba's type for a record or a field, given what `Values` and `Stored` point to."""
    if hint in (int, float, bool):
        return {int: types.int64, float: types.float64, bool: types.bool}[hint]
    if hasattr(hint, "__metadata__"):
        name = hint.__metadata__[0]
        chosen = {"values": values, "stored": stored, "factors": factor_type(values, stored)}
        return PointerType(chosen.get(name) or getattr(types, name))
    fields = [record_type(field, values, stored) for field in hint.__annotations__.values()]
    return types.BaseTuple.from_types(fields, hint)


@intrinsic
def read(_: Any, address: Any, record: Any) -> Lowering:
    """One of the program's records, whose `Values` and `Stored` point to bytes."""
    result = record_type(record.instance_class)

    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        return builder.load(builder.inttoptr(values[0], context.get_value_type(result).as_pointer()))

    return result(types.int64, record), emit
