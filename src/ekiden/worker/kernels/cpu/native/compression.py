"""Bfloat16 weights in 12 bits each, with nothing lost. A step of a few rows takes as long as reading its weights.

Nearly all of a column's weights are within 16 powers of two of its largest. Less the column's *base*, they leave the
top four bits of their exponents spare. A *quad* is four terms of a panel, so four vectors of pairs, and the fourth is
put in the spare bits of the other three. A quad that does not fit is kept whole, behind a vector that starts with
`_ESCAPE`. A compressed panel is its two vectors of bases and then its quads. One that would not shrink stays as it is.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from ekiden.worker.kernels.cpu.native.pointers import Pointer, address_of, element_bytes, on_stack, pair, pointer_like
from ekiden.worker.kernels.cpu.native.target import I32, I64, Lowering, call, inlined, kernel
from ekiden.worker.kernels.cpu.native.task import Task
from ekiden.worker.kernels.cpu.native.vectors import WORDS, constant
from ekiden.worker.kernels.cpu.program import LANES, PANEL, QUAD, Compress

# Of a pair of weights: the spare bits, and how far left the fourth vector turns to meet those of each other one.
_SPARE, _TURNS = 0x78007800, (12, 8, 4)
_WORD = _ESCAPE = 0xFFFFFFFF


@kernel
def compress(op: Compress, _: Task) -> None:
    size, target = op.depth * PANEL // 2, op.strips
    for panel in range(op.count):
        plain = op.strips + panel * size
        length = _encode(plain, size, op.scratch)
        source, length = (op.scratch, length) if length < size else (plain, size)
        for index in range(length):
            target[index] = source[index]
        target = target + length
        op.panels[panel + 1] = address_of(target)


@inlined
def _encode(plain: Pointer, size: int, out: Pointer) -> int:
    """Sizes are in words."""
    for column in range(PANEL):
        out[column] = 15
    for start in range(0, size, PANEL):
        for column in range(PANEL):
            both = plain[start + column]
            out[column] = max(out[column], np.uint32(both >> 7 & 0xFF), np.uint32(both >> 23 & 0xFF))
    for column in range(PANEL):
        out[column] = (out[column] - 15) * 0x00800080
    length = PANEL
    for start in range(0, size, QUAD * LANES):
        length += _encode_quad(plain + start, out, out + length)
    return length


@inlined
def _encode_quad(plain: Pointer, bases: Pointer, out: Pointer) -> int:
    used = 0
    for lane in range(LANES):
        fourth = (plain[3 * LANES + lane] - bases[LANES + lane]) & _WORD
        used |= fourth
        for index in range(3):
            own = plain[index * LANES + lane] - bases[index % 2 * LANES + lane]
            out[index * LANES + lane] = own | (fourth << _TURNS[index] | fourth >> 32 - _TURNS[index]) & _SPARE
            used |= own
    if not used & _SPARE and out[0] != _ESCAPE:
        return 3 * LANES
    out[0] = _ESCAPE
    for index in range(QUAD * LANES):
        out[LANES + index] = plain[index]
    return (1 + QUAD) * LANES


class Quads(NamedTuple):
    """The next terms of a compressed panel."""

    panel: Pointer
    vectors_read: Pointer  # one int64, which is 0 at the first term and is moved on
    depth: int


@contextmanager
def emit_quads(builder: Any, quads: Quads) -> Iterator[tuple[Any, list[Any]]]:
    """A loop that gives each quad's first term and its vectors."""
    first = builder.bitcast(quads.panel, WORDS.as_pointer())
    bases = [builder.load(_vector(builder, first, side), align=4) for side in (0, 1)]
    read = cgutils.alloca_once_value(builder, builder.load(quads.vectors_read))
    quad = [cgutils.alloca_once(builder, WORDS) for _ in range(QUAD)]
    with cgutils.for_range_slice(builder, I64(0), quads.depth, I64(QUAD)) as (term, _):
        start = builder.gep(_vector(builder, first, len(bases)), [builder.load(read)])
        escaped = builder.icmp_unsigned("==", builder.load(builder.bitcast(start, I32.as_pointer())), I32(_ESCAPE))
        with builder.if_else(escaped, likely=False) as (whole, short):
            with whole:
                for index, vector in enumerate(quad):
                    builder.store(builder.load(_vector(builder, start, 1 + index), align=4), vector)
                builder.store(builder.add(builder.load(read), I64(1 + QUAD)), read)
            with short:
                stored = [builder.load(_vector(builder, start, index), align=4) for index in range(3)]
                for index, code in enumerate(_emit_split(builder, stored)):
                    builder.store(builder.add(code, bases[index % 2]), quad[index])
                builder.store(builder.add(builder.load(read), I64(len(stored))), read)
        yield term, [builder.load(vector) for vector in quad]
    builder.store(builder.load(read), quads.vectors_read)


def _vector(builder: Any, start: Any, index: int) -> Any:
    return builder.gep(builder.bitcast(start, WORDS.as_pointer()), [I64(index)])


def _emit_split(builder: Any, stored: list[Any]) -> list[Any]:
    fourth = WORDS(None)
    for words, turn in zip(stored, _TURNS, strict=True):
        turned = call(builder, f"llvm.fshr.v{LANES}i32", WORDS, words, words, constant(turn))
        fourth = builder.or_(fourth, builder.and_(turned, constant((_SPARE >> turn | _SPARE << 32 - turn) & _WORD)))
    return [*(builder.and_(words, constant(_WORD ^ _SPARE)) for words in stored), fourth]


@intrinsic
def _expand(_: Any, quads: Any, out: Any) -> Lowering:
    def emit(_: Any, builder: Any, __: Any, values: Any) -> None:
        with emit_quads(builder, Quads(*cgutils.unpack_tuple(builder, values[0]))) as (term, vectors):
            target = builder.gep(values[1], [builder.mul(term, I64(PANEL))])
            for index, vector in enumerate(vectors):
                builder.store(vector, _vector(builder, target, index), align=4)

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
    _expand(Quads(panel, vectors_read, depth), room)
    return room
