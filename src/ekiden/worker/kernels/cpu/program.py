"""What Python and the compiled kernels share: the records of a program, and the layout of their operands.

A program is an array of fixed-size entries, each a `Header` and then one op's record, closed by an entry of zeros.
Every field takes eight bytes. A pointer is an address in Python and a typed pointer in a kernel.

Weights, keys and values are all stored as *strips*, so that one tile function multiplies by any of them. A strip is
some output columns by the whole depth of the sum, as [depth / pair, columns, pair]. `pair` is 2 for bfloat16, whose
dot instruction takes two terms at once, and otherwise 1. No layout depends on the CPU.
"""

import struct
from typing import Annotated, Any, NamedTuple

LANES = 16
# The columns of a tile, and of a strip of weights or keys: one stream from memory is faster than two.
PANEL = 2 * LANES
ENTRY_BYTES = 256
BY_SPAN = 0  # The blocks are the step's spans.

Values = Annotated[Any, "values"]  # in the model's dtype
Floats = Annotated[Any, "float32"]
Ints = Annotated[Any, "int32"]
Longs = Annotated[Any, "int64"]


class Header(NamedTuple):
    """An op is cut into tasks: `parts` of them for each block of rows."""

    kind: int
    block_rows: int  # or `BY_SPAN`
    parts: int
    # What the program will need next, to be prefetched.
    next_strips: Values
    next_depth: int
    next_panels: int
    to_attention: int  # the distance in entries to the next attention, or 0


HEADER_WORDS = len(Header._fields)


class Embed(NamedTuple):
    table: Values
    tokens: Ints
    last_tokens: Ints
    out: Values
    width: int


class AddNorm(NamedTuple):
    residual: Values
    delta: Values  # may be null
    weight: Floats
    out: Values
    width: int
    eps: float


class Gather(NamedTuple):
    source: Values
    rows: Ints
    out: Values
    width: int


class Matmul(NamedTuple):
    x: Values
    strips: Values
    bias: Floats  # in the order of the strips; may be null
    out: Values
    unrounded_out: Floats  # used instead of `out` unless null
    depth: int
    width: int
    gated: int


class Heads(NamedTuple):
    """One layer's queries, keys and values. In a page, keys are strips of tokens and values are one strip of dims."""

    qkv: Values
    positions: Ints
    slots: Ints
    page_table: Ints
    table_width: int
    keys: Values  # this layer's, in page 0
    page_stride: int
    block_bits: int  # log2 of the tokens in a page
    heads: int
    kv_heads: int
    head_dim: int
    key_columns: int  # in a strip: `PANEL`, unless a page holds fewer


class RopeWrite(NamedTuple):
    layer: Heads
    rotations: Floats
    query_norm: Floats  # both may be null
    key_norm: Floats
    eps: float


class Attention(NamedTuple):
    layer: Heads
    spans: Ints  # the first row of each run of one sequence's rows, then the number of rows
    out: Values
    # Scratch for `max_lines` lines for each thread. A line is one query head of one row.
    queries: Values
    states: Floats
    max_lines: int


class Sample(NamedTuple):
    logits: Floats
    stride: int
    vocab: int
    draws: Longs
    slots: Ints
    last_tokens: Ints
    out: Ints
    heaps: Ints  # scratch, `vocab` for each thread


class Score(NamedTuple):
    logits: Floats
    stride: int
    vocab: int
    tokens: Ints
    rows: Ints
    top: int
    logprobs: Floats
    ids: Ints


Op = Embed | AddNorm | Gather | Matmul | RopeWrite | Attention | Sample | Score
OPS = (Embed, AddNorm, Gather, Matmul, RopeWrite, Attention, Sample, Score)
EMBED, ADD_NORM, GATHER, MATMUL, ROPE_WRITE, ATTENTION, SAMPLE, SCORE = range(1, len(OPS) + 1)

# Floats in a line's attention state besides its `head_dim` sums: a spare vector, the denominators and the shift.
STATE_EXTRA = 3 * LANES

# The team's shared words, as indices of int64. Those that different threads write lie 128 bytes apart.
TEAM_STRIDE = 16
JOB, UNFINISHED, MUTEX, CONDITION, QUEUES = range(0, 5 * TEAM_STRIDE, TEAM_STRIDE)
PHASE, ENTRY, ROWS, SPANS, MEMBERS, SLEEPERS, CLOSED = range(JOB, JOB + 7)


def _codes(record: Any) -> str:
    hints = record.__annotations__.values()
    return "".join(_codes(hint) if hint is Heads else "d" if hint is float else "q" for hint in hints)


def _layout(record: Any) -> struct.Struct:
    codes = _codes(Header) + _codes(record)
    return struct.Struct(f"{codes}{ENTRY_BYTES - 8 * len(codes)}x")


_ENCODINGS = {record: (kind, _layout(record)) for kind, record in enumerate(OPS, 1)}


def encode(op: Op, block_rows: int, parts: int = 1, upcoming: tuple[int, ...] = (0, 0, 0, 0)) -> bytes:
    """One entry of a program."""
    kind, layout = _ENCODINGS[type(op)]
    fields = (*op[0], *op[1:]) if isinstance(op[0], Heads) else op
    return layout.pack(kind, block_rows, parts, *upcoming, *fields)


def encode_all(ops: list[tuple[Op, int, int]]) -> list[bytes]:
    """Entries for ops, each given with its `block_rows` and `parts`, that name the matmul and attention after them."""
    entries, next_matrix, next_attention = [], (0, 0, 0), None
    for index, (op, block_rows, parts) in reversed(list(enumerate(ops))):
        to_attention = 0 if next_attention is None else next_attention - index
        entries.append(encode(op, block_rows, parts, (*next_matrix, to_attention)))
        if isinstance(op, Matmul):
            next_matrix = op.strips, op.depth, parts
        elif isinstance(op, Attention):
            next_attention = index
    return entries[::-1]
