"""What Python and the compiled kernels share: the records of a program, and the layout of their operands.

A program is an array of fixed-size entries, each a `Header` and then one op's record, closed by an entry of zeros.
Every field takes eight bytes. A pointer is an address in Python and a typed pointer in a kernel.

Weights, keys and values are all stored as *strips*, so that one tile function multiplies by any of them. A strip is
some output columns by the whole depth of the sum, as [depth / pair, columns, pair]. `pair` is 2 for bfloat16, whose
dot instruction takes two terms at once, 4 for int8, and otherwise 1. An FP8 cache is laid out like the dtype's. No
strip's layout depends on the CPU. A strip of weights is called a *panel*. One of bfloat16 may be compressed, as
`native/compression.py` says, so a matrix comes with a table of its panels' addresses and of the last one's end.

The rows that multiply a strip are of the type that the CPU multiplies, `Factors`. Where it has no dot instruction that
is twice as wide as the strip's, so that a number is widened once and not for every strip.

Int8 weights are stored plus 128, as the dot instruction takes one side unsigned. A row of their inputs is cut into
groups, each a float32 scale and `GROUP` integers, which the sum takes a `RUN` at a time. After them comes a float32
that takes the 128 back out of a sum. Each float32 starts a gap of `GAP` integers.
"""

import struct
from typing import Annotated, Any, NamedTuple, get_args

LANES = 16
# The columns of a tile, and of a strip of weights or keys: one stream from memory is faster than two.
PANEL = 2 * LANES
ENTRY_BYTES = 320
GROUP, RUN, GAP = 128, 64, 4
GROUP_STRIDE = GAP + GROUP
QUAD = 4  # the terms that are compressed together
SEGMENT = 128  # the most tokens that attention takes at once: a multiple of every page size
STRETCH = 4 * SEGMENT  # the tokens of a history that one thread must take alone
SILU, GELU_TANH = 1, 2

Values = Annotated[Any, "values"]  # in the model's dtype
Stored = Annotated[Any, "stored"]  # likewise, unless the op is compiled for int8 or FP8
Factors = Annotated[Any, "factors"]
Floats = Annotated[Any, "float32"]
Ints = Annotated[Any, "int32"]
Longs = Annotated[Any, "int64"]
Words = Annotated[Any, "uint32"]


class Header(NamedTuple):
    """An op is cut into tasks: `parts` of them for each block of rows."""

    kernel: int  # the address of its code
    rows: Longs  # where their number is, once the op opens
    block_rows: int
    parts: int
    # What the program will need next, to be prefetched.
    next_panels: Longs  # the next matmul's, or null
    next_parts: int
    to_attention: int  # the distance in entries to the next attention, or 0


HEADER_BYTES = 8 * len(Header._fields)


class Compress(NamedTuple):
    """In place."""

    strips: Words
    panels: Longs  # is filled, but for the first
    panel_count: int
    depth: int
    scratch: Words  # twice a panel


class Embed(NamedTuple):
    panels: Longs
    expanded: Values  # scratch for a panel, for each thread
    tokens: Ints
    last_tokens: Ints
    out: Values
    width: int
    scale: float


class AddNorm(NamedTuple):
    residual: Values
    delta: Values  # this and the two weights may be null
    delta_weight: Floats
    weight: Floats
    out: Values
    out_stride: int
    width: int
    eps: float


class Gather(NamedTuple):
    source: Values
    rows: Ints
    out: Values
    width: int


class Quantize(NamedTuple):
    x: Values
    out: Factors
    width: int


class Matmul(NamedTuple):
    x: Values  # for int8 weights, what `Quantize` has left
    x_stride: int
    widened: Factors  # scratch for a block of `x`, for each thread
    widened_size: int
    panels: Longs
    expanded: Stored  # scratch for a panel, for each thread
    scales: Floats  # of int8 weights, in the order of the strips
    bias: Floats  # likewise; may be null
    out: Values
    unrounded_out: Floats  # used instead of `out` unless null
    out_stride: int
    depth: int
    width: int
    activation: int  # of a gated matrix, or 0
    blocks: Ints  # null, or `Sort.blocks` for a stack of experts


class Choose(NamedTuple):
    logits: Floats  # are spoiled
    experts: int
    active: int
    normalize: int
    # [rows, active]; each of these is called a choice.
    chosen: Ints
    weights: Floats


class Sort(NamedTuple):
    """Gives each choice a place, in order of expert, and cuts the places into blocks."""

    chosen: Ints
    first_expert: int  # of those that are held here
    experts: int
    active: int
    block_rows: int
    ends: Ints  # scratch, one for each expert
    places: Ints  # by choice; -1 if its expert is not held here
    sources: Ints  # the row for each place
    blocks: Ints  # [blocks, 3]: the expert, the first place and the end
    counts: Longs  # of places and of blocks


class Combine(NamedTuple):
    results: Values  # by place
    places: Ints
    weights: Floats
    active: int
    out: Values
    width: int


class Heads(NamedTuple):
    """One layer's queries, keys and values. In a page, keys are strips of tokens and values are one strip of dims."""

    qkv: Values
    positions: Ints
    slots: Ints
    page_table: Ints
    table_width: int
    keys: Stored  # this layer's, in page 0
    element_bytes: int
    page_stride: int
    block_bits: int  # log2 of the tokens in a page
    heads: int
    kv_heads: int
    head_dim: int
    key_columns: int  # in a strip: `PANEL`, unless a page holds fewer
    window: int


class RopeWrite(NamedTuple):
    layer: Heads
    rotations: Floats
    query_norm: Floats  # both may be null
    key_norm: Floats
    eps: float
    key_scale: float
    value_scale: float


class Attention(NamedTuple):
    layer: Heads
    spans: Ints  # the first row of each run of one sequence's rows, then the number of rows
    out: Values
    first_key: int
    score_scale: float
    value_scale: float
    widened: Values  # scratch for each thread: the keys and values of one segment of an FP8 cache
    # Scratch for `max_lines` lines for each thread. A line is one query head of one row.
    queries: Factors
    states: Floats  # two for each line: of one stretch, and of those before it
    max_lines: int
    cuts: Longs  # how many tasks share each history, a stretch each; or 1, for a task to take it all
    shares: Floats  # the states that they leave for `Join`: [rows, heads, cuts]


class Join(NamedTuple):
    cuts: Longs
    shares: Floats
    out: Values
    heads: int
    head_dim: int
    value_scale: float


class Mask(NamedTuple):
    logits: Floats
    stride: int
    vocab: int
    rows: Ints
    allowed: Ints
    words: int  # in a row of `allowed`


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


RowOp = Embed | AddNorm | Gather | Quantize | Choose | Combine | RopeWrite | Join | Mask | Sample | Score
Op = RowOp | Compress | Matmul | Sort | Attention

# Floats in a line's attention state besides its `head_dim` sums: a spare vector, the denominators and the shift.
STATE_EXTRA = 3 * LANES

# The team's shared words, as indices of int64. Those that different threads write lie 128 bytes apart.
TEAM_STRIDE = 16
JOB, UNFINISHED, MUTEX, CONDITION, QUEUES = range(0, 5 * TEAM_STRIDE, TEAM_STRIDE)
PHASE, ENTRY, ROWS, SPANS, MEMBERS, SLEEPERS, CLOSED = range(JOB, JOB + 7)


def rounded_stride(depth: int) -> int:
    """The integers in a row that `Quantize` leaves."""
    return (depth + GROUP - 1) // GROUP * GROUP_STRIDE + GAP


def widened_stride(depth: int) -> int:
    """With one vector more, rows of a power of two do not all fall in one set of the cache."""
    return (depth + 2 * LANES - 1) & -LANES


def _codes(record: Any) -> str:
    hints = record.__annotations__.values()
    return "".join(_codes(hint) if hint is Heads else "d" if hint is float else "q" for hint in hints)


def _layout(record: Any) -> struct.Struct:
    codes = _codes(Header) + _codes(record)
    return struct.Struct(f"{codes}{ENTRY_BYTES - 8 * len(codes)}x")


_LAYOUTS = {record: _layout(record) for record in get_args(Op)}


class Entry(NamedTuple):
    op: Op
    # As in `Header`.
    kernel: int
    rows: int
    block_rows: int
    parts: int

    def encode(self, upcoming: tuple[int, ...] = (0, 0, 0)) -> bytes:
        op = self.op
        fields = (*op[0], *op[1:]) if isinstance(op[0], Heads) else op
        return _LAYOUTS[type(op)].pack(self.kernel, self.rows, self.block_rows, self.parts, *upcoming, *fields)


def encode_all(entries: list[Entry]) -> list[bytes]:
    """Each names the matmul and the attention after it."""
    encoded, next_matrix, next_attention = [], (0, 0), None
    for index, entry in reversed(list(enumerate(entries))):
        to_attention = 0 if next_attention is None else next_attention - index
        encoded.append(entry.encode((*next_matrix, to_attention)))
        if isinstance(entry.op, Matmul) and not entry.op.blocks:  # Which experts will be read is not known.
            next_matrix = entry.op.panels, entry.parts
        elif isinstance(entry.op, Attention):
            next_attention = index
    return encoded[::-1]
