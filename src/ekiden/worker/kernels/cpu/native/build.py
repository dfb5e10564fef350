"""From a kernel's source to an object file that needs only the C library."""

from typing import Any

import llvmlite.binding as llvm
from numba import types

from ekiden.worker.kernels.cpu import program
from ekiden.worker.kernels.cpu.native.atomics import WORD
from ekiden.worker.kernels.cpu.native.attention import attention, join
from ekiden.worker.kernels.cpu.native.compression import compress
from ekiden.worker.kernels.cpu.native.dtypes import DTYPES
from ekiden.worker.kernels.cpu.native.experts import choose, combine, sort
from ekiden.worker.kernels.cpu.native.matmul import matmul
from ekiden.worker.kernels.cpu.native.pointers import Pointer, PointerType, record_type
from ekiden.worker.kernels.cpu.native.rowwise import add_norm, embed, gather, quantize, rope_write
from ekiden.worker.kernels.cpu.native.sampling import mask, sample, score
from ekiden.worker.kernels.cpu.native.target import CPU_NAME, FEATURES, TRIPLE, kernel
from ekiden.worker.kernels.cpu.native.task import TASK, Task
from ekiden.worker.kernels.cpu.native.teamwork import work

_BY_TASK = {"Matmul": matmul, "Attention": attention, "Sort": sort, "Compress": compress}
_BY_ROW = {
    "Embed": embed,
    "AddNorm": add_norm,
    "Gather": gather,
    "Quantize": quantize,
    "Choose": choose,
    "Combine": combine,
    "RopeWrite": rope_write,
    "Join": join,
    "Mask": mask,
    "Sample": sample,
    "Score": score,
}


def build(symbol: str, name: str, *dtypes: str) -> bytes:
    """Compile `teamwork.work`, or the kernel for the record of that name, and export it as `symbol`."""
    if name == "work":
        return _export(work, (WORD, *[types.int64] * 4), symbol)
    record = record_type(getattr(program, name), *(DTYPES[dtype] for dtype in dtypes))
    function = (_BY_TASK | _BY_ROW)[name]

    def by_task(op: Pointer, task: Task) -> None:
        function(op[0], task)

    def by_row(op: Pointer, task: Task) -> None:
        for row in range(task.first_row, task.end_row):
            function(op[0], row, task)

    return _export(kernel(by_task if name in _BY_TASK else by_row), (PointerType(record), TASK), symbol)


def _export(function: Any, arguments: tuple[Any, ...], symbol: str) -> bytes:
    function.compile(arguments)
    module = llvm.parse_assembly(function.inspect_llvm(arguments))
    exported = function.overloads[arguments].fndesc.mangled_name
    for value in (*module.functions, *module.global_variables):
        if value.name == exported:
            value.name = symbol
        elif not value.is_declaration:
            value.linkage = "internal"
    machine = llvm.Target.from_triple(TRIPLE).create_target_machine(CPU_NAME, FEATURES, opt=3, jit=True)
    return bytes(machine.emit_object(module))
