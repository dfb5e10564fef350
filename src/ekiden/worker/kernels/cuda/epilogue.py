"""Where a tile of sums lies, and how it becomes results. Callers make the indices, which in Gluon need a layout."""

import triton
import triton.language as tl


@triton.jit
def place_tile(tile: tl.tensor, rows: tl.tensor, TM: tl.constexpr, COLUMNS: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Its first row, and its column of tiles."""
    BAND: tl.constexpr = 2048 // TM  # tiles go down a band of rows before they go across, which keeps it in L2
    band_start, in_band = tile // (BAND * COLUMNS) * BAND, tile % (BAND * COLUMNS)
    height = tl.minimum((rows + TM - 1) // TM - band_start, BAND)
    return (band_start + in_band % height) * TM, in_band // height


@triton.jit
def activate(sums: tl.tensor, bias: tl.tensor, output: tl.tensor, N: tl.constexpr, GATE: tl.constexpr) -> tl.tensor:
    """`GATE` is the activation of a gated matrix, or None."""
    if bias is not None:
        sums += tl.load(bias + output, output < N).to(tl.float32)[None, :]
    if GATE is not None:
        gate, up = tl.split(tl.reshape(sums, (sums.shape[0], sums.shape[1] // 2, 2)))
        # Both activations are the gate times a sigmoid, since (1 + tanh(z)) / 2 = sigmoid(2z).
        steepened = 1.5957691216057308 * (gate + 0.044715 * gate * gate * gate) if GATE == "gelu_tanh" else gate
        root = tl.rsqrt(1 + tl.exp2(-1.4426950408889634 * steepened))  # of the sigmoid: a division costs twice as much
        sums = gate * (root * root) * up
    return sums


@triton.jit
def store(
    out: tl.tensor, values: tl.tensor, row: tl.tensor, column: tl.tensor, rows: tl.tensor, WIDTH: tl.constexpr,
    STRIDE: tl.constexpr, ADD: tl.constexpr = False,
) -> None:  # fmt: skip
    inside = (row < rows)[:, None] & (column < WIDTH)[None, :]
    at, rounded = out + row.to(tl.int64)[:, None] * STRIDE + column[None, :], values.to(out.dtype.element_ty)
    if ADD:
        # Each element gets one term, so there is no order to keep. The cache adds, and no thread waits for a load.
        tl.atomic_add(at, rounded, inside, sem="relaxed")
    else:
        tl.store(at, rounded, inside)
