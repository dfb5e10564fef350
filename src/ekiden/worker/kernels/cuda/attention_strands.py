"""Attention's operands and sums, as tuples of strands. A strand is a matrix with some of a head's columns.

A cache in the model's dtype has one strand. An FP8 cache is read as 16-bit words and gives two in float16: the even
columns and the odd. Single bytes would be slow to transpose, and Triton would sum them in an order that depends on the
tile's shape. Hopper's groups of warps take their operands through shared memory anyway: they put the strands of the
keys side by side, which keeps the order of the sum, and leave the values whole.
"""

from typing import TypeAlias

import triton
import triton.language as tl

from ekiden.worker.kernels.cuda import attention_steps as steps
from ekiden.worker.kernels.cuda.launch import INTERPRETED

# Not a `type` statement, which Triton would refuse as a global.
Strands: TypeAlias = tl.tuple  # noqa: UP040


@triton.jit
def side_by_side(even: tl.tensor, odd: tl.tensor) -> Strands:
    return (tl.reshape(tl.permute(tl.join(even, odd), (0, 2, 1)), (even.shape[0], 2 * even.shape[1])),)


@triton.jit
def _low_bytes(words: tl.tensor) -> tl.tensor:
    return words.to(tl.int8).to(tl.float8e4nv, bitcast=True).to(tl.float16)


@triton.jit
def of_words(words: tl.tensor) -> Strands:
    if INTERPRETED:
        strands: Strands = _low_bytes(words), _low_bytes(words >> 8)
    else:
        # Three instructions for four numbers. Triton's own take nine, and decoding would wait for them.
        strands = tl.inline_asm_elementwise(
            """{ .reg .b32 sorted; .reg .b16 even, odd; prmt.b32 sorted, $2, 0, 0x3120; mov.b32 {even, odd}, sorted;
            cvt.rn.f16x2.e4m3x2 $0, even; cvt.rn.f16x2.e4m3x2 $1, odd; }""",
            "=r,=r,r", [words], (tl.float16, tl.float16), True, 2,
        )  # fmt: skip
    return strands


@triton.jit
def of_queries(queries: tl.tensor, FP8: tl.constexpr, WARP_GROUPS: tl.constexpr) -> Strands:
    result: Strands = (queries,)
    if FP8:
        result = tl.split(tl.reshape(queries.to(tl.float16), (queries.shape[0], queries.shape[1] // 2, 2)))
        if WARP_GROUPS:
            result = side_by_side(result[0], result[1])
    return result


@triton.jit
def zeros(LINES: tl.constexpr, COLUMNS: tl.constexpr, TWO: tl.constexpr) -> Strands:
    strand = tl.zeros((LINES, COLUMNS // 2 if TWO else COLUMNS), tl.float32)
    return (strand, strand) if TWO else (strand,)


@triton.jit
def load(
    rows: tl.tensor, readable: tl.tensor, first: tl.tensor, COLUMNS: tl.constexpr, DIM: tl.constexpr, TWO: tl.constexpr
) -> Strands:
    """Keys or values from column `first` on. Past the head's end, and in rows that are not readable, they are 0."""
    if TWO:
        pair = first // 2 + tl.arange(0, COLUMNS // 2)[None, :]
        inside = readable & ((pair < DIM // 2) | (DIM % COLUMNS == 0))
        result: Strands = of_words(tl.load(rows.to(tl.pointer_type(tl.int16)) + pair, inside, 0))
    else:
        column = first + tl.arange(0, COLUMNS)[None, :]
        whole = tl.load(rows + column, readable & ((column < DIM) | (DIM % COLUMNS == 0)), 0.0)
        result = (whole.to(tl.float16) if whole.dtype.is_fp8() else whole,)
    return result


@triton.jit
def score(queries: Strands, keys: Strands) -> tl.tensor:
    if len(keys) > len(queries):
        keys = side_by_side(keys[0], keys[1])
    scores = tl.dot(queries[0], keys[0].T, input_precision="ieee")
    if len(keys) > 1:
        scores = tl.dot(queries[1], keys[1].T, scores)
    return scores


@triton.jit
def mix(weights: tl.tensor, values: Strands, sums: Strands, keep: tl.tensor, WARP_GROUPS: tl.constexpr) -> Strands:
    """`sums * keep + weights @ values`."""
    result: Strands = ()
    for strand in tl.static_range(len(sums)):
        mixed = tl.dot(weights, values[strand], sums[strand] * keep[:, None], input_precision="ieee")
        if WARP_GROUPS:
            # A use that costs nothing. All products are awaited here; else the assembler awaits each instruction.
            mixed = tl.inline_asm_elementwise("", "=f,0", [mixed], tl.float32, True, 1)
        result += (mixed,)
    return result


@triton.jit
def merge(
    peak: tl.tensor, total: tl.tensor, sums: Strands, other_peak: tl.tensor, other_total: tl.tensor, other_sums: Strands
) -> tuple[tl.tensor, tl.tensor, Strands]:
    result: Strands = ()
    for strand in tl.static_range(len(sums)):
        merged = steps.merge(peak, total, sums[strand], other_peak, other_total, other_sums[strand])
        result += (merged[2],)
    return merged[0], merged[1], result


@triton.jit
def weave(sums: Strands) -> tl.tensor:
    return tl.interleave(sums[0], sums[1]) if len(sums) > 1 else sums[0]
