"""From the kernels' source to an object file that needs only the C library."""

import llvmlite.binding as llvm
from numba import types

from ekiden.worker.kernels.cpu.native.atomics import WORD
from ekiden.worker.kernels.cpu.native.dtypes import DTYPES
from ekiden.worker.kernels.cpu.native.pointers import PointerType
from ekiden.worker.kernels.cpu.native.target import CPU_NAME, FEATURES, TRIPLE
from ekiden.worker.kernels.cpu.native.teamwork import work


def build(dtype: str, symbol: str) -> bytes:
    """Compile `teamwork.work` and all that it calls, and export it as `symbol`."""
    arguments = (WORD, *[types.int64] * 4, PointerType(DTYPES[dtype]))
    work.compile(arguments)
    module = llvm.parse_assembly(work.inspect_llvm(arguments))
    exported = work.overloads[arguments].fndesc.mangled_name
    for value in (*module.functions, *module.global_variables):
        if value.name == exported:
            value.name = symbol
        elif not value.is_declaration:
            value.linkage = "internal"
    machine = llvm.Target.from_triple(TRIPLE).create_target_machine(CPU_NAME, FEATURES, opt=3, jit=True)
    return bytes(machine.emit_object(module))
