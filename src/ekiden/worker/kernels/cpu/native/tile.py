"""The one place where products are summed: a few rows times `PANEL` columns, held in registers.

Each sum takes its terms in order of depth, by the same instruction whatever the tile's shape. So its bits depend on
its own row and column alone, and a sum that is stored and resumed equals one that ran through. Int8 terms
are summed exactly within a group, and the groups in order.
"""

from itertools import product
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from ekiden.worker.kernels.cpu.native.dtypes import BFLOAT, bfloat16, emit_widen
from ekiden.worker.kernels.cpu.native.pointers import Pointer, address_of, element_bytes, emit_prefetch, pair, pair_of
from ekiden.worker.kernels.cpu.native.target import (
    ACCUMULATORS,
    BF16_DOT,
    I8,
    I16,
    I32,
    I64,
    INT8_DOT,
    TILE_ROWS,
    Lowering,
    call,
    inlined,
    kernel,
)
from ekiden.worker.kernels.cpu.native.vectors import FLOATS, WORDS, constant, emit_fma, emit_splat
from ekiden.worker.kernels.cpu.program import GROUP, GROUP_BYTES, LANES, RUN

# A vector of sums: its row, and which half of the columns.
_Place = tuple[int, int]


class Factors(NamedTuple):
    """The right side of a product: two vectors of columns, in one strip or in two."""

    left: Pointer
    right: Pointer
    strip_columns: int
    depth: int  # if it is odd, the whole of the last pair is read; for int8, whole runs


class Prefetch(NamedTuple):
    """Two addresses to prefetch from while summing. A pace is in bytes for each term."""

    first: int
    first_pace: int
    second: int
    second_pace: int


@inlined
def streaming(start: Pointer, columns: int) -> Prefetch:
    """From one place, that many elements a term: up to the pace of the reading, which is `PANEL`."""
    pace = columns * element_bytes(start)
    return Prefetch(address_of(start), pace, address_of(start + LANES * pair(start)), pace)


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
    emit_tile = _emit_int8_tile if dtype == types.int8 else _emit_float_tile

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
                emit_tile(builder, dtype, unpacked, list(product(range(height), sides)))
            builder.branch(done)
        builder.position_at_end(done)

    return types.void(types.int64, operands), emit


def _emit_float_tile(builder: Any, dtype: Any, operands: _Operands, places: list[_Place]) -> None:
    sums = {place: cgutils.alloca_once_value(builder, FLOATS(None)) for place in places}
    with builder.if_then(operands.resume):
        for place, register in sums.items():
            builder.store(builder.load(_home(builder, operands, place), align=4), register)
    _emit_terms(builder, dtype, operands, sums, I64(0), operands.by.depth)
    for place, register in sums.items():
        builder.store(builder.load(register), _home(builder, operands, place), align=4)


def _emit_int8_tile(builder: Any, dtype: Any, operands: _Operands, places: list[_Place]) -> None:
    """The registers hold one group's integer sums, so the floats stay in memory."""
    with builder.if_then(builder.not_(operands.resume)):
        for place in places:
            builder.store(FLOATS(None), _home(builder, operands, place), align=4)
    sums = {place: cgutils.alloca_once(builder, WORDS) for place in places}
    with cgutils.for_range_slice(builder, I64(0), operands.by.depth, I64(GROUP)) as (start, group):
        # Past the scales, a term is its own index.
        x = _at(builder, operands.x, builder.add(group, I64(1)), I64(GROUP_BYTES - GROUP))
        operands, end = operands._replace(x=x), builder.add(start, I64(GROUP))
        end = builder.select(builder.icmp_signed("<", end, operands.by.depth), end, operands.by.depth)
        for register in sums.values():
            builder.store(WORDS(None), register)
        # The last group may be short, and the end of a loop whose length varies is mispredicted.
        with cgutils.for_range_slice(builder, start, end, I64(RUN)) as (run, _):
            _emit_terms(builder, dtype, operands, sums, run, builder.add(run, I64(RUN), flags=["nsw"]))
            latch = builder.block
        _forbid_unrolling(builder.module, latch.terminator)
        # Or LLVM would keep the floats in registers too, and spill them all about.
        builder.asm(ir.FunctionType(ir.VoidType(), [operands.sums.type]), "", "r,~{memory}", [operands.sums], True)
        scales = {row: _emit_scale(builder, operands, row, start) for row, _ in places}
        for place, register in sums.items():
            home, part = _home(builder, operands, place), builder.sitofp(builder.load(register), FLOATS)
            builder.store(emit_fma(builder, part, scales[place[0]], builder.load(home, align=4)), home, align=4)


def _emit_scale(builder: Any, operands: _Operands, row: int, start: Any) -> Any:
    first = builder.gep(_at(builder, operands.x, I64(row), operands.x_stride), [start])
    return emit_splat(
        builder, builder.load(builder.gep(builder.bitcast(first, ir.FloatType().as_pointer()), [I64(-1)]))
    )


def _emit_terms(builder: Any, dtype: Any, operands: _Operands, sums: dict[_Place, Any], start: Any, end: Any) -> None:
    by, ahead, sides = operands.by, operands.ahead, sorted({side for _, side in sums})
    rows = {row: _at(builder, operands.x, I64(row), operands.x_stride) for row, _ in sums}
    with cgutils.for_range_slice(builder, start, end, I64(pair_of(dtype))) as (term, _):
        if sides[0] == 0:
            for address, pace in (ahead[:2], ahead[2:]):
                emit_prefetch(builder, _at(builder, builder.inttoptr(address, I8.as_pointer()), term, pace))
        columns = {
            side: _emit_columns(builder, dtype, _at(builder, by[side], term, by.strip_columns)) for side in sides
        }
        for row, x in rows.items():
            factor = _emit_factor(builder, dtype, builder.gep(x, [term]))
            for side in sides:
                register = sums[row, side]
                builder.store(_emit_dot(builder, dtype, builder.load(register), columns[side], factor), register)
        latch = builder.block
    _forbid_unrolling(builder.module, latch.terminator)


def _at(builder: Any, pointer: Any, index: Any, stride: Any) -> Any:
    return builder.gep(pointer, [builder.mul(index, stride)])


def _home(builder: Any, operands: _Operands, place: _Place) -> Any:
    start = _at(builder, operands.sums, I64(place[0]), operands.sums_stride)
    return builder.bitcast(builder.gep(start, [I64(place[1] * LANES)]), FLOATS.as_pointer())


def _forbid_unrolling(module: Any, back_edge: Any) -> None:
    """LLVM would gather an unrolled loop's prefetches into bursts, of which the CPU drops a part."""
    loop = ir.MDValue(module, [], name=str(len(module.metadata)))
    loop.operands = (loop, module.add_metadata(["llvm.loop.unroll.disable"]))
    back_edge.set_metadata("llvm.loop", loop)


def _emit_columns(builder: Any, dtype: Any, pointer: Any) -> Any:
    layout = WORDS if pair_of(dtype) > 1 else ir.VectorType(pointer.type.pointee, LANES)
    return builder.load(builder.bitcast(pointer, layout.as_pointer()), align=1)


def _emit_factor(builder: Any, dtype: Any, pointer: Any) -> Any:
    source = builder.bitcast(pointer, I32.as_pointer()) if pair_of(dtype) > 1 else pointer
    return emit_splat(builder, builder.load(source, align=1))


def _emit_dot(builder: Any, dtype: Any, total: Any, a: Any, b: Any) -> Any:
    if dtype == types.int8:
        return _emit_int8_dot(builder, total, a, b)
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


def _emit_int8_dot(builder: Any, total: Any, unsigned: Any, signed: Any) -> Any:
    if INT8_DOT:
        return call(builder, "llvm.x86.avx512.vpdpbusd.512", WORDS, total, unsigned, signed)
    # The even bytes and then the odd, as the sums of adjacent 16-bit products that most CPUs have an instruction for.
    halves, wide = ir.VectorType(I16, 2 * LANES), ir.VectorType(I32, 2 * LANES)
    a, b, eight = builder.bitcast(unsigned, halves), builder.bitcast(signed, halves), halves([8] * 2 * LANES)
    for x, y in ((builder.shl(a, eight), builder.shl(b, eight)), (a, b)):
        products = builder.mul(builder.sext(builder.lshr(x, eight), wide), builder.sext(builder.ashr(y, eight), wide))
        even, odd = (builder.shuffle_vector(products, products, WORDS(list(range(at, 2 * LANES, 2)))) for at in (0, 1))
        total = builder.add(total, builder.add(even, odd))
    return total
