"""A host copy whose stores bypass the caches.

The C library does this only for ranges far larger than a page of KV. Below that it reads every target line before
writing it, and evicts what the running step needs.
"""

import ctypes
from functools import cache

import llvmlite.binding as llvm

from ekiden.worker.memory.spans import Spans

# The first loop takes a new mapping's faults, each of which maps 64 KiB, all together: amid the copy they cost more.
# Each turn of the second takes a cache line from both halves of the range, which keeps more reads in flight.
_SOURCE = """
define internal void @stream(ptr %target, ptr %source, i64 %size) {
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
  ret void
}

define void @stream_spans(ptr %source_base, ptr %target_base, ptr %spans, i64 %count) {
entry:
  br label %loop
loop:
  %row = phi i64 [0, %entry], [%next, %loop]
  %place = getelementptr [3 x i64], ptr %spans, i64 %row
  %span = load [3 x i64], ptr %place
  %source_offset = extractvalue [3 x i64] %span, 0
  %target_offset = extractvalue [3 x i64] %span, 1
  %size = extractvalue [3 x i64] %span, 2
  %source = getelementptr i8, ptr %source_base, i64 %source_offset
  %target = getelementptr i8, ptr %target_base, i64 %target_offset
  call void @stream(ptr %target, ptr %source, i64 %size)
  %next = add i64 %row, 1
  %more = icmp ult i64 %next, %count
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
        signature = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)
        self._stream = signature(self._engine.get_function_address("stream_spans"))

    def __call__(self, source_base: int, target_base: int, spans: Spans) -> None:
        """Without the GIL. There is at least one span, none is empty, and the bases begin a cache line."""
        assert spans.flags.c_contiguous
        self._stream(source_base, target_base, spans.ctypes.data, len(spans))


@cache
def compile_streaming_copy() -> StreamingCopy:
    return StreamingCopy()
