"""Makes Triton's interpreter behave like the hardware in the ways that the kernels rely on."""

import os

import numpy as np
import torch

FP8 = torch.float8_e4m3fn


def enable():
    os.environ["TRITON_INTERPRET"] = "1"
    import triton.language as tl
    from triton.runtime import interpreter
    from triton.runtime.interpreter import GridExecutor, InterpretedFunction, InterpreterBuilder, TensorHandle

    def widen(x):
        return torch.tensor(x.data).view(FP8).float().numpy() if x.dtype.scalar == tl.float8e4nv else x.data

    def fp_to_fp(builder, x, to, rounding, original=InterpreterBuilder.create_fp_to_fp):
        # The interpreter's own FP8 neither saturates, nor rounds to even, nor knows NaN.
        if to.scalar == tl.float8e4nv:
            return TensorHandle(torch.tensor(x.data).clamp(-448, 448).to(FP8).view(torch.uint8).numpy(), to.scalar)
        if x.dtype.scalar == tl.float8e4nv:
            return builder.cast_impl(TensorHandle(widen(x), tl.float32), to)
        return original(builder, x, to, rounding)

    def dot(_builder, a, b, accumulator, *_precision):
        # A matrix unit adds 16 terms at a time to the accumulator, in order; numpy's order depends on the shapes.
        left, right, sums = widen(a).astype(np.float64), widen(b).astype(np.float64), accumulator.data
        for k in range(0, len(right), 16):
            sums = (sums + left[:, k : k + 16] @ right[k : k + 16]).astype(np.float32)
        return TensorHandle(sums, tl.float32)

    def binary_op(builder, left, right, op, original=InterpreterBuilder.binary_op):
        # The interpreter labels a comparison with its operands' type, and then broadcasts a scalar one as that.
        with np.errstate(all="ignore"):
            result = original(builder, left, right, op)
        return TensorHandle(result.data, tl.int1) if result.data.dtype == bool else result

    patched_for = set()

    def launch(executor, *args, original=GridExecutor.__call__, **kwargs):
        patched_for.clear()
        return original(executor, *args, **kwargs)

    def call(function, *args, original=InterpretedFunction.__call__, **kwargs):
        # The interpreter patches the whole language at every call of a device function, which is most of its time.
        if function.fn.__module__ in patched_for:
            return function.rewrite()(*args, **kwargs)
        patched_for.add(function.fn.__module__)
        return original(function, *args, **kwargs)

    # Outside its debug mode, it would check every integer sum for overflow and then ignore the result.
    interpreter.interpreter_builder.options = interpreter.InterpreterOptions(sanitize_overflow=False)
    GridExecutor.__call__, InterpretedFunction.__call__ = launch, call
    InterpreterBuilder.create_dot, InterpreterBuilder.binary_op = dot, binary_op
    InterpreterBuilder.create_fp_to_fp = fp_to_fp
