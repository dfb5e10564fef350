"""Atomic operations on int64, and the ways for a thread to wait."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from ekiden.worker.kernels.cpu.native.pointers import PointerType
from ekiden.worker.kernels.cpu.native.target import ARM, I32, X86, Lowering, call

WORD = PointerType(types.int64)


@intrinsic
def atomic_load(_: Any, word: Any) -> Lowering:
    return types.int64(WORD), lambda _, builder, __, values: builder.load_atomic(values[0], "seq_cst", 8)


@intrinsic
def atomic_store(_: Any, word: Any, value: Any) -> Lowering:
    """Ordered after what came before it, but not waited for."""

    def emit(_: Any, builder: Any, __: Any, values: Any) -> None:
        builder.store_atomic(values[1], values[0], "release", 8)

    return types.void(WORD, types.int64), emit


@intrinsic
def atomic_add(_: Any, word: Any, value: Any) -> Lowering:
    """Returns the old value."""
    return types.int64(WORD, types.int64), lambda _, builder, __, values: builder.atomic_rmw("add", *values, "seq_cst")


@intrinsic
def compare_and_swap(_: Any, word: Any, old: Any, new: Any) -> Lowering:
    def emit(_: Any, builder: Any, __: Any, values: Any) -> Any:
        return builder.extract_value(builder.cmpxchg(*values, "seq_cst"), 1)

    return types.bool(WORD, types.int64, types.int64), emit


@intrinsic
def pause(_: Any) -> Lowering:
    def emit(_: Any, builder: Any, *__: Any) -> None:
        if X86:
            call(builder, "llvm.x86.sse2.pause", ir.VoidType())
        elif ARM:
            call(builder, "llvm.aarch64.isb", ir.VoidType(), I32(15))

    return types.void(), emit


sched_yield = types.ExternalFunction("sched_yield", types.int32())
lock = types.ExternalFunction("pthread_mutex_lock", types.int32(WORD))
unlock = types.ExternalFunction("pthread_mutex_unlock", types.int32(WORD))
sleep_on = types.ExternalFunction("pthread_cond_wait", types.int32(WORD, WORD))
wake_all = types.ExternalFunction("pthread_cond_broadcast", types.int32(WORD))
