"""The one place where products are summed: a few rows times `PANEL` columns, held in registers.

Each sum takes its terms in order of depth, by the same instruction whatever the tile's shape. So its bits depend on
its own row and column alone, and a sum that is stored and resumed equals one that ran through. Int8 terms
are summed exactly within a group, and the groups in order.
"""

from itertools import product
from operator import itemgetter
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from ekiden.worker.kernels.cpu.native.compression import Quads, emit_quads
from ekiden.worker.kernels.cpu.native.dtypes import BFLOAT, bfloat16, emit_widen, factor_type
from ekiden.worker.kernels.cpu.native.pointers import Pointer, address_of, element_bytes, emit_prefetch, pair, pair_of
from ekiden.worker.kernels.cpu.native.target import (
    ACCUMULATORS,
    AVX512,
    I8,
    I16,
    I32,
    I64,
    TILE_ROWS,
    Lowering,
    call,
    inlined,
    kernel,
)
from ekiden.worker.kernels.cpu.native.vectors import FLOATS, WORDS, constant, emit_fma, emit_splat
from ekiden.worker.kernels.cpu.program import GAP, GROUP, LANES, RUN

# A vector of sums: its row, and which half of the columns.
_Place = tuple[int, int]
# The most rows that multiply a compressed panel as it is. More would leave no registers to expand it in.
QUAD_ROWS = 3
_SHORTS = ir.VectorType(I16, 2 * LANES)


class Columns(NamedTuple):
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
    by: Columns | Quads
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
    rows: int,
    x: Pointer,
    x_stride: int,
    by: Columns | Quads,
    ahead: Prefetch,
    sums: Pointer,
    sums_stride: int,
    resume: bool,
) -> None:
    """`sums[:rows, :PANEL] = x[:rows] @ by`, or `+=` to resume."""
    _tile(rows, _Operands(x, x_stride, by, ahead, sums, sums_stride, resume))


@intrinsic
def _tile(_: Any, rows: Any, operands: Any) -> Lowering:
    dtype, kind = operands[2][0].dtype, operands[2].instance_class
    heights = TILE_ROWS if kind is Columns else QUAD_ROWS if dtype == bfloat16 else 0
    emit_tile = _emit_int8_tile if dtype == types.int8 else _emit_float_tile

    def emit(_: Any, builder: Any, __: Any, values: Any) -> None:
        if not AVX512:  # The sums need all of the registers, and lose some to a caller's values.
            builder.function.attributes.discard("alwaysinline")
            builder.function.attributes.add("noinline")
        x, x_stride, by, ahead, *outputs = cgutils.unpack_tuple(builder, values[1])
        by, ahead = kind(*cgutils.unpack_tuple(builder, by)), Prefetch(*cgutils.unpack_tuple(builder, ahead))
        unpacked = _Operands(x, x_stride, by, ahead, *outputs)
        done = builder.append_basic_block("tile.done")
        switch = builder.switch(values[0], done)
        for height in range(1, heights + 1):
            switch.add_case(I64(height), block := builder.append_basic_block(f"tile.{height}"))
            builder.position_at_end(block)
            if 2 * height <= ACCUMULATORS:
                places = list(product(range(height), (0, 1)))
                emit_tile(builder, dtype, unpacked, places if AVX512 else sorted(places, key=itemgetter(1)))
            else:
                for side in (0, 1):
                    halved = unpacked._replace(ahead=_half_of(builder, ahead, side, by.depth))
                    emit_tile(builder, dtype, halved, [(row, side) for row in range(height)])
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
        x = _at(builder, operands.x, builder.add(group, I64(1)), I64(GAP))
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
    gap = builder.gep(_at(builder, operands.x, I64(row), operands.x_stride), [builder.sub(start, I64(GAP))])
    return emit_splat(builder, builder.load(builder.bitcast(gap, ir.FloatType().as_pointer())))


def _emit_terms(builder: Any, dtype: Any, operands: _Operands, sums: dict[_Place, Any], start: Any, end: Any) -> None:
    by, rows = operands.by, {row: _emit_row(builder, operands, row) for row, _ in sums}
    if isinstance(by, Quads):
        with emit_quads(builder, by) as (term, vectors):
            for skipped in (0, 2):
                _emit_step(
                    builder, dtype, operands.ahead, rows, sums, builder.add(term, I64(skipped)), vectors[skipped:]
                )
            latch = builder.block
    else:
        with cgutils.for_range_slice(builder, start, end, I64(pair_of(dtype))) as (term, _):
            places = [_at(builder, side, term, by.strip_columns) for side in (by.left, by.right)]
            _emit_step(builder, dtype, operands.ahead, rows, sums, term, places)
            latch = builder.block
    _forbid_unrolling(builder.module, latch.terminator)


def _emit_row(builder: Any, operands: _Operands, row: int) -> Any:
    start = _at(builder, operands.x, I64(row), operands.x_stride)
    # Where each row can have a register, hide how they are related: LLVM would work them out anew at every step.
    return start if AVX512 else builder.asm(ir.FunctionType(start.type, [start.type]), "", "=r,0", [start], False)


def _emit_step(
    builder: Any, dtype: Any, ahead: Prefetch, rows: dict[int, Any], sums: dict[_Place, Any], term: Any, sides: Any
) -> None:
    """Take the terms that lie together. `sides` are two vectors of columns, or pointers to them."""
    for address, pace in (ahead[:2], ahead[2:]):
        emit_prefetch(builder, _at(builder, builder.inttoptr(address, I8.as_pointer()), term, pace))
    # Without a dot instruction they go in two halves. That of bfloat16 takes the second first.
    for half in (None,) if factor_type(dtype, dtype) == dtype or pair_of(dtype) == 1 else (1, 0):
        columns = {}
        for (row, side), register in sums.items():
            if side not in columns:
                columns[side] = _emit_columns(builder, dtype, sides[side], half)
            x = builder.gep(rows[row], [term])
            total = _emit_dot(builder, builder.load(register), columns[side], _emit_factor(builder, x, half))
            builder.store(total, register)


def _half_of(builder: Any, ahead: Prefetch, half: int, depth: Any) -> Prefetch:
    """For one of two passes, so that memory is busy during both."""
    fields = []
    for address, pace in (ahead[:2], ahead[2:]):
        slower = builder.ashr(builder.add(pace, I64(1)), I64(1))
        fields += [builder.add(address, builder.mul(slower, depth)) if half else address, slower]
    return Prefetch(*fields)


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


def _emit_columns(builder: Any, dtype: Any, source: Any, half: int | None) -> Any:
    """One step's terms of a vector of columns, or that half of them, in the type that is multiplied."""
    if pair_of(dtype) == 1:
        return emit_widen(builder, dtype, _emit_load(builder, source, ir.VectorType(source.type.pointee, LANES)))
    words = source if source.type == WORDS else _emit_load(builder, source, WORDS)
    if half is None:
        return words
    if dtype == bfloat16:
        widened = builder.and_(words, constant(0xFFFF0000)) if half else builder.shl(words, constant(16))
        return builder.bitcast(widened, FLOATS)
    shorts = builder.bitcast(words, _SHORTS)
    return builder.lshr(shorts, _SHORTS([8] * 2 * LANES)) if half else builder.and_(shorts, _SHORTS([255] * 2 * LANES))


def _emit_factor(builder: Any, pointer: Any, half: int | None) -> Any:
    """Copies of a word: one float32, or the terms that one instruction takes."""
    word = pointer.type.pointee if pointer.type.pointee == ir.FloatType() else I32
    source = builder.gep(builder.bitcast(pointer, word.as_pointer()), [I64(half or 0)])
    return emit_splat(builder, _emit_load(builder, source, word))


def _emit_load(builder: Any, pointer: Any, layout: Any) -> Any:
    """With few registers, loading again beats keeping a value. LLVM would keep it, and spill a sum instead."""
    if not AVX512:
        load = _VolatileLoad(builder.block, builder.bitcast(pointer, layout.as_pointer()))
        builder._insert(load)
        return load
    return builder.load(builder.bitcast(pointer, layout.as_pointer()), align=1)


class _VolatileLoad(ir.LoadInstr):  # type: ignore[misc]
    """LLVM has it; llvmlite does not."""

    def descr(self, text: list[str]) -> None:
        text.append(f"load volatile {self.type}, {self.operands[0].type} {self.operands[0].get_reference()}, align 1\n")


def _emit_dot(builder: Any, total: Any, columns: Any, factor: Any) -> Any:
    if columns.type == FLOATS:
        return emit_fma(builder, columns, factor, total)
    if total.type == FLOATS:
        pairs = (builder.bitcast(words, ir.VectorType(BFLOAT, 2 * LANES)) for words in (columns, factor))
        return call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", FLOATS, total, *pairs)
    if columns.type == WORDS:
        return call(builder, "llvm.x86.avx512.vpdpbusd.512", WORDS, total, columns, factor)
    # Most CPUs have an instruction for the sums of adjacent 16-bit products.
    wide = ir.VectorType(I32, 2 * LANES)
    products = builder.mul(builder.sext(columns, wide), builder.sext(builder.bitcast(factor, _SHORTS), wide))
    even, odd = (builder.shuffle_vector(products, products, WORDS(list(range(at, 2 * LANES, 2)))) for at in (0, 1))
    total = builder.bitcast(builder.add(total, builder.add(even, odd)), FLOATS)
    # Or LLVM would first add the two halves of a step, for which there are no registers.
    return builder.bitcast(call(builder, f"llvm.arithmetic.fence.v{LANES}f32", FLOATS, total), WORDS)
