"""A host copy whose stores bypass the caches.

The C library does this only for ranges far larger than a page of KV. Below that it reads every target line before
writing it, and evicts what the running step needs.
"""

import ctypes
from functools import cache

import llvmlite.binding as llvm

# The first loop takes a new mapping's faults, each of which maps 64 KiB, all together: amid the copy they cost more.
# Each turn of the second takes a cache line from both halves of the range, which keeps more reads in flight.
_SOURCE = """
define void @stream(ptr %target, ptr %source, i64 %size) {
entry:
  %half = lshr i64 %size, 1
  br label %touch
touch:
  %at = phi i64 [0, %entry], [%ahead, %touch]
  %touched = getelementptr i8, ptr %source, i64 %at
  load volatile i8, ptr %touched
  %ahead = add i64 %at, 65536
  %inside = icmp ult i64 %ahead, %size
  br i1 %inside, label %touch, label %loop
loop:
  %low = phi i64 [0, %touch], [%next, %loop]
  %high = add i64 %low, %half
  %low_source = getelementptr i8, ptr %source, i64 %low
  %high_source = getelementptr i8, ptr %source, i64 %high
  %low_target = getelementptr i8, ptr %target, i64 %low
  %high_target = getelementptr i8, ptr %target, i64 %high
  %low_line = load <8 x i64>, ptr %low_source
  %high_line = load <8 x i64>, ptr %high_source
  store <8 x i64> %low_line, ptr %low_target, align 64, !nontemporal !{i32 1}
  store <8 x i64> %high_line, ptr %high_target, align 64, !nontemporal !{i32 1}
  %next = add i64 %low, 64
  %more = icmp ult i64 %next, %half
  br i1 %more, label %loop, label %done
done:
  fence seq_cst
  ret void
}
"""


class StreamingCopy:
    def __init__(self) -> None:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        try:
            features = llvm.get_host_cpu_features().flatten()
        except RuntimeError:  # LLVM cannot list them on every system.
            features = ""
        machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(features=features, jit=True)
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(_SOURCE), machine)
        self._engine.finalize_object()
        signature = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)
        self._stream = signature(self._engine.get_function_address("stream"))

    def __call__(self, target: int, source: int, size: int) -> None:
        """Without the GIL. All three are multiples of 128, as pages are, and `size` is not 0."""
        self._stream(target, source, size)


@cache
def compile_streaming_copy() -> StreamingCopy:
    return StreamingCopy()
