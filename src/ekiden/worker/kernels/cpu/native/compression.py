"""Bfloat16 weights in 12 bits each, with nothing lost. A step of a few rows takes as long as reading its weights.

A weight's high byte is its sign and most of its exponent. Nearly all of a column's weights are within 15 powers of two
of its largest, so less the column's *base* that byte leaves four bits spare. A *quad* is four terms of a panel: four
vectors of pairs. It is kept as three, the low bytes of either half and then the high bytes of both, one in the other's
spare bits. A quad that does not fit is kept whole, behind a vector that starts with `_ESCAPE`.

A compressed panel is its vector of bases and then its quads. One that would not shrink stays as it is.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from ekiden.worker.kernels.cpu.native.pointers import Pointer, address_of, element_bytes, on_stack, pair, pointer_like
from ekiden.worker.kernels.cpu.native.target import FMA, I1, I8, I32, I64, X86, Lowering, call, inlined, kernel
from ekiden.worker.kernels.cpu.native.task import Task
from ekiden.worker.kernels.cpu.native.vectors import WORDS, constant
from ekiden.worker.kernels.cpu.program import LANES, PANEL, QUAD, Compress

# With narrower vectors, expanding may take longer than the reading that it saves.
_PAYS = X86 and FMA
_SIZE = 4 * LANES
_BYTES = ir.VectorType(I8, _SIZE)
_SIGN, _SPARE, _OFFSET = 0x80, 0x78, 0x07
_ESCAPE = I32(-1)
# Where each weight of two vectors has its byte, so that one instruction interleaves the low and the high bytes.
_PLACES = [[index // 8 * 16 + side * 8 + index % 8 for index in range(2 * LANES)] for side in (0, 1)]


class Quads(NamedTuple):
    """The next terms of a compressed panel."""

    panel: Pointer
    vectors_read: Pointer  # one int64, which is 0 at the first term and is moved on
    depth: int


@kernel
def compress(op: Compress, _: Task) -> None:
    size, target = op.depth * PANEL // 2, op.strips
    for panel in range(op.panel_count):
        plain = op.strips + panel * size
        length = LANES * _encode(plain, size // LANES, op.scratch) if _PAYS else size
        source, length = (op.scratch, length) if length < size else (plain, size)
        for index in range(length):
            target[index] = source[index]
        target = target + length
        op.panels[panel + 1] = address_of(target)


@intrinsic
def _encode(_: Any, plain: Any, vectors: Any, out: Any) -> Lowering:
    """Returns how many vectors it has left in `out`."""

    def emit(_: Any, builder: Any, __: Any, values: Any) -> Any:
        plain, vectors, out = values
        bases, written = _emit_bases(builder, plain, vectors), cgutils.alloca_once_value(builder, I64(1))
        _store(builder, out, [bases])
        with cgutils.for_range_slice(builder, I64(0), vectors, I64(QUAD)) as (index, _):
            quad, target = _vector(builder, plain, index), _vector(builder, out, builder.load(written))
            (low, high), (next_low, next_high) = (
                _emit_parted(builder, _vector(builder, quad, I64(at))) for at in (0, 2)
            )
            first, second = builder.sub(high, bases), builder.sub(next_high, bases)
            _store(
                builder,
                target,
                [low, next_low, builder.or_(first, _emit_turned(builder, second, _OFFSET << 4, _SIGN >> 4))],
            )
            spilled = builder.icmp_unsigned("!=", builder.and_(builder.or_(first, second), _all(_SPARE)), _all(0))
            unfit = builder.or_(
                call(builder, f"llvm.vector.reduce.or.v{_SIZE}i1", I1, spilled), _escaped(builder, target)
            )
            with builder.if_then(unfit, likely=False):
                _store(builder, target, [_all(-1), *_load(builder, quad, QUAD)])
            builder.store(builder.add(builder.load(written), builder.select(unfit, I64(1 + QUAD), I64(3))), written)
        return builder.load(written)

    return types.int64(plain, types.int64, out), emit


def _emit_bases(builder: Any, plain: Any, vectors: Any) -> Any:
    peaks = cgutils.alloca_once_value(builder, _all(_OFFSET))
    with cgutils.for_range_slice(builder, I64(0), vectors, I64(2)) as (index, _):
        sizes = builder.and_(_emit_parted(builder, _vector(builder, plain, index))[1], _all(_SPARE | _OFFSET))
        builder.store(call(builder, f"llvm.umax.v{_SIZE}i8", _BYTES, builder.load(peaks), sizes), peaks)
    return builder.sub(builder.load(peaks), _all(_OFFSET))


def _emit_parted(builder: Any, start: Any) -> list[Any]:
    """The low and the high bytes of two vectors."""
    vectors, places = _load(builder, start, 2), [*_PLACES[0], *_PLACES[1]]
    return [_shuffle(builder, vectors, [2 * places.index(place) + byte for place in range(_SIZE)]) for byte in (0, 1)]


@contextmanager
def emit_quads(builder: Any, quads: Quads) -> Iterator[tuple[Any, list[Any]]]:
    """A loop that gives each quad's first term and its vectors."""
    [bases], first = _load(builder, quads.panel, 1), _vector(builder, quads.panel, I64(1))
    read = cgutils.alloca_once_value(builder, builder.load(quads.vectors_read))
    quad = [cgutils.alloca_once(builder, _BYTES) for _ in range(QUAD)]

    def take(vectors: list[Any], length: int) -> None:
        for vector, register in zip(vectors, quad, strict=True):
            builder.store(vector, register)
        builder.store(builder.add(builder.load(read), I64(length)), read)

    with cgutils.for_range_slice(builder, I64(0), quads.depth, I64(QUAD)) as (term, _):
        start = _vector(builder, first, builder.load(read))
        with builder.if_else(_escaped(builder, start), likely=False) as (whole, short):
            with whole:
                take(_load(builder, start, 1 + QUAD)[1:], 1 + QUAD)
            with short:
                take(_emit_joined(builder, _load(builder, start, 3), bases), 3)
        yield term, [builder.bitcast(builder.load(register), WORDS) for register in quad]
    builder.store(builder.load(read), quads.vectors_read)


def _emit_joined(builder: Any, stored: list[Any], bases: Any) -> list[Any]:
    low, next_low, both = stored
    high = builder.add(builder.and_(both, _all(_SIGN | _OFFSET)), bases)
    next_high = builder.add(_emit_turned(builder, both, _SIGN, _OFFSET), bases)
    orders = [[place + skip for place in places for skip in (0, _SIZE)] for places in _PLACES]
    return [_shuffle(builder, planes, order) for planes in ((low, high), (next_low, next_high)) for order in orders]


def _emit_turned(builder: Any, vector: Any, upper: int, lower: int) -> Any:
    """Swap each byte's halves, and keep those bits of them."""
    words = builder.bitcast(vector, WORDS)
    up, down = (builder.bitcast(shift(words, constant(4)), _BYTES) for shift in (builder.shl, builder.lshr))
    return builder.or_(builder.and_(up, _all(upper)), builder.and_(down, _all(lower)))


def _escaped(builder: Any, start: Any) -> Any:
    return builder.icmp_unsigned("==", builder.load(builder.bitcast(start, I32.as_pointer())), _ESCAPE)


def _all(byte: int) -> Any:
    return _BYTES([byte] * _SIZE)


def _shuffle(builder: Any, two: Sequence[Any], order: list[int]) -> Any:
    return builder.shuffle_vector(*two, ir.VectorType(I32, _SIZE)(order))


def _vector(builder: Any, start: Any, index: Any) -> Any:
    return builder.gep(builder.bitcast(start, _BYTES.as_pointer()), [index])


def _load(builder: Any, start: Any, count: int) -> list[Any]:
    return [builder.load(_vector(builder, start, I64(index)), align=1) for index in range(count)]


def _store(builder: Any, start: Any, vectors: list[Any]) -> None:
    for index, vector in enumerate(vectors):
        builder.store(builder.bitcast(vector, _BYTES), _vector(builder, start, I64(index)), align=1)


@intrinsic
def expand(_: Any, quads: Any, out: Any) -> Lowering:
    def emit(_: Any, builder: Any, __: Any, values: Any) -> None:
        with emit_quads(builder, Quads(*cgutils.unpack_tuple(builder, values[0]))) as (term, vectors):
            _store(builder, _vector(builder, values[1], term), vectors)

    return types.void(quads, out), emit


@inlined
def is_compressed(bounds: Pointer, depth: int, like: Pointer) -> bool:
    """`bounds` points to the panel's address in the table, and `like` to the type of the weights."""
    return bool(pair(like) == 2 and bounds[1] - bounds[0] < PANEL * depth * element_bytes(like))


@inlined
def plain_panel(bounds: Pointer, depth: int, room: Pointer) -> Pointer:
    """The panel itself, or `room` once it has been expanded there."""
    panel, vectors_read = pointer_like(bounds[0], room), on_stack(bounds, 1)
    if not is_compressed(bounds, depth, room):
        return panel
    vectors_read[0] = 0
    expand(Quads(panel, vectors_read, depth), room)
    return room
