"""Makes Triton's interpreter behave like the hardware in two ways that the kernels rely on."""

import os

import numpy as np


def enable():
    os.environ["TRITON_INTERPRET"] = "1"
    import triton.language as tl
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    def dot(_builder, a, b, accumulator, *_precision):
        # A matrix unit adds 16 terms at a time to the accumulator, in order; numpy's order depends on the shapes.
        left, right, sums = a.data.astype(np.float64), b.data.astype(np.float64), accumulator.data
        for k in range(0, len(right), 16):
            sums = (sums + left[:, k : k + 16] @ right[k : k + 16]).astype(np.float32)
        return TensorHandle(sums, tl.float32)

    def binary_op(builder, left, right, op, original=InterpreterBuilder.binary_op):
        # The interpreter labels a comparison with its operands' type, and then broadcasts a scalar one as that.
        with np.errstate(all="ignore"):
            result = original(builder, left, right, op)
        return TensorHandle(result.data, tl.int1) if result.data.dtype == bool else result

    InterpreterBuilder.create_dot, InterpreterBuilder.binary_op = dot, binary_op
