"""The one place where products are summed: a few rows times `PANEL` columns, held in registers.

Each sum takes its terms in order of depth, by the same instruction whatever the tile's shape. So its bits depend on
its own row and column alone, and a sum that is stored and resumed equals one that ran through.
"""

from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from ekiden.worker.kernels.cpu.native.dtypes import BFLOAT, bfloat16, emit_widen
from ekiden.worker.kernels.cpu.native.pointers import Pointer, emit_prefetch, pair, pair_of
from ekiden.worker.kernels.cpu.native.target import (
    ACCUMULATORS,
    BF16_DOT,
    I32,
    I64,
    TILE_ROWS,
    Lowering,
    call,
    inlined,
    kernel,
)
from ekiden.worker.kernels.cpu.native.vectors import FLOATS, WORDS, constant, emit_fma, emit_splat
from ekiden.worker.kernels.cpu.program import LANES


class Factors(NamedTuple):
    """The right side of a product: two vectors of columns, in one strip or in two."""

    left: Pointer
    right: Pointer
    strip_columns: int
    depth: int  # if it is odd, the whole of the last pair is read


class Prefetch(NamedTuple):
    """Two places to prefetch from while summing. A pace is in elements for each term."""

    first: Pointer
    first_pace: int
    second: Pointer
    second_pace: int


@inlined
def streaming(start: Pointer, pace: int) -> Prefetch:
    """From one place, at up to the pace of the reading, which is `PANEL`."""
    return Prefetch(start, pace, start + LANES * pair(start), pace)


class _Operands(NamedTuple):
    x: Pointer
    x_stride: Any
    by: Factors
    ahead: Prefetch
    sums: Pointer
    sums_stride: Any
    resume: Any


@inlined
def strip_index(column: int, term: int, depth: int, strip_columns: int, pair: int) -> int:
    """Where an element lies in a matrix of strips."""
    in_strip, in_pair = column & (strip_columns - 1), term & (pair - 1)
    return (column - in_strip) * depth + (term - in_pair) * strip_columns + in_strip * pair + in_pair


@kernel
def multiply(
    rows: int, x: Pointer, x_stride: int, by: Factors, ahead: Prefetch, sums: Pointer, sums_stride: int, resume: bool
) -> None:
    """`sums[:rows, :PANEL] = x[:rows] @ by`, or `+=` to resume."""
    _tile(rows, _Operands(x, x_stride, by, ahead, sums, sums_stride, resume))


@intrinsic
def _tile(_: Any, rows: Any, operands: Any) -> Lowering:
    dtype = operands[0].dtype

    def emit(_: Any, builder: Any, __: Any, values: Any) -> None:
        x, x_stride, by, ahead, *outputs = cgutils.unpack_tuple(builder, values[1])
        by, ahead = Factors(*cgutils.unpack_tuple(builder, by)), Prefetch(*cgutils.unpack_tuple(builder, ahead))
        unpacked = _Operands(x, x_stride, by, ahead, *outputs)
        done = builder.append_basic_block("tile.done")
        switch = builder.switch(values[0], done)
        for height in range(1, TILE_ROWS + 1):
            switch.add_case(I64(height), block := builder.append_basic_block(f"tile.{height}"))
            builder.position_at_end(block)
            for sides in [(0, 1)] if 2 * height <= ACCUMULATORS else [(0,), (1,)]:
                _emit_tile(builder, dtype, unpacked, height, sides)
            builder.branch(done)
        builder.position_at_end(done)

    return types.void(types.int64, operands), emit


def _emit_tile(builder: Any, dtype: Any, operands: _Operands, height: int, sides: tuple[int, ...]) -> None:
    def at(pointer: Any, index: Any, stride: Any) -> Any:
        return builder.gep(pointer, [builder.mul(index, stride)])

    def home(row: int, side: int) -> Any:
        start = at(operands.sums, I64(row), operands.sums_stride)
        return builder.bitcast(builder.gep(start, [I64(side * LANES)]), FLOATS.as_pointer())

    sums = {(row, side): cgutils.alloca_once_value(builder, FLOATS(None)) for row in range(height) for side in sides}
    with builder.if_then(operands.resume):
        for place, register in sums.items():
            builder.store(builder.load(home(*place), align=4), register)
    by, ahead = operands.by, operands.ahead
    rows = [at(operands.x, I64(row), operands.x_stride) for row in range(height)]
    with cgutils.for_range_slice(builder, I64(0), by.depth, I64(pair_of(dtype))) as (term, _):
        if sides[0] == 0:
            emit_prefetch(builder, at(ahead.first, term, ahead.first_pace))
            emit_prefetch(builder, at(ahead.second, term, ahead.second_pace))
        columns = {side: _emit_columns(builder, dtype, at(by[side], term, by.strip_columns)) for side in sides}
        for row, start in enumerate(rows):
            factor = _emit_factor(builder, dtype, builder.gep(start, [term]))
            for side in sides:
                register = sums[row, side]
                builder.store(_emit_dot(builder, dtype, builder.load(register), columns[side], factor), register)
        latch = builder.block
    _forbid_unrolling(builder.module, latch.terminator)
    for place, register in sums.items():
        builder.store(builder.load(register), home(*place), align=4)


def _forbid_unrolling(module: Any, back_edge: Any) -> None:
    """LLVM would gather an unrolled loop's prefetches into bursts, of which the CPU drops a part."""
    loop = ir.MDValue(module, [], name=str(len(module.metadata)))
    loop.operands = (loop, module.add_metadata(["llvm.loop.unroll.disable"]))
    back_edge.set_metadata("llvm.loop", loop)


def _emit_columns(builder: Any, dtype: Any, pointer: Any) -> Any:
    layout = WORDS if dtype == bfloat16 else ir.VectorType(pointer.type.pointee, LANES)
    return builder.load(builder.bitcast(pointer, layout.as_pointer()), align=1)


def _emit_factor(builder: Any, dtype: Any, pointer: Any) -> Any:
    source = builder.bitcast(pointer, I32.as_pointer()) if dtype == bfloat16 else pointer
    return emit_splat(builder, builder.load(source, align=1))


def _emit_dot(builder: Any, dtype: Any, total: Any, a: Any, b: Any) -> Any:
    if dtype != bfloat16:
        return emit_fma(builder, emit_widen(builder, dtype, a), emit_widen(builder, dtype, b), total)
    if BF16_DOT:
        pairs = (builder.bitcast(words, ir.VectorType(BFLOAT, 2 * LANES)) for words in (a, b))
        return call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", FLOATS, total, *pairs)
    # The order of the dot instruction: a pair's second term, then its first.
    for widen, operand in ((builder.and_, 0xFFFF0000), (builder.shl, 16)):
        x, y = (builder.bitcast(widen(words, constant(operand)), FLOATS) for words in (a, b))
        total = emit_fma(builder, x, y, total)
    return total
