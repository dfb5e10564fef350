"""Matrix products. Each output adds its terms in order along K, so every tile shape gives the same bits."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ekiden.worker.kernels.cuda.launch import Gpu, Launch, await_inputs
from ekiden.worker.kernels.cuda.tiles import Tile, choose_tile


class Linear(NamedTuple):
    weight: Tensor  # [outputs, inputs]; if gated, the rows of gate and up alternate
    bias: Tensor | None
    gated: bool


def multiply(
    gpu: Gpu, rows: Tensor, most_rows: int, x: Tensor, matrix: Linear, out: Tensor, tile: Tile | None = None
) -> Launch:
    """`rows` holds the number of rows, on the device; the tile and the grid suit `most_rows`."""
    weight, bias, gated = matrix
    outputs, inputs = weight.shape
    tile = tile or choose_tile(gpu, most_rows, outputs, x.element_size(), out.element_size() / (1 + gated))
    grid = (triton.cdiv(outputs, tile.outputs), triton.cdiv(most_rows, tile.rows))
    options = {
        "N": outputs, "K": inputs, "STRIDE": out.stride(0), "GATED": gated,
        "TM": tile.rows, "TN": tile.outputs, "TK": tile.inputs, "num_warps": tile.warps, "num_stages": tile.stages,
    }  # fmt: skip
    if not tile.persistent:
        return Launch(gpu, streaming, grid, rows, x, weight, bias, out, AHEAD=min(tile.ahead, inputs), **options)
    describe = TensorDescriptor.from_tensor
    x_tiles, weight_tiles = describe(x, [tile.rows, tile.inputs]), describe(weight, [tile.outputs, tile.inputs])
    # A tile of float32 logits would not fit in shared memory beside the stages.
    out_tiles = None if out.dtype == torch.float32 else describe(out, [tile.rows, tile.outputs >> gated])
    programs = (min(gpu.processors, grid[0] * grid[1]),)
    return Launch(gpu, persistent, programs, rows, x_tiles, weight_tiles, bias, out, out_tiles, **options)


@triton.jit
def _activate(
    sums: tl.tensor, bias: tl.tensor, first_output: tl.tensor, N: tl.constexpr, GATED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    if bias is not None:
        output = first_output + tl.arange(0, sums.shape[1])
        sums += tl.load(bias + output, output < N).to(tl.float32)[None, :]
    if GATED:
        gate, up = tl.split(tl.reshape(sums, (sums.shape[0], sums.shape[1] // 2, 2)))
        sums = gate * tl.sigmoid(gate) * up
    return sums


@triton.jit
def _store(
    out: tl.tensor, values: tl.tensor, first_row: tl.tensor, rows: tl.tensor, tile_column: tl.tensor,
    WIDTH: tl.constexpr, STRIDE: tl.constexpr,
) -> None:  # fmt: skip
    row = (first_row + tl.arange(0, values.shape[0]))[:, None]
    column = (tile_column * values.shape[1] + tl.arange(0, values.shape[1]))[None, :]
    tl.store(out + row.to(tl.int64) * STRIDE + column, values.to(out.dtype.element_ty), (row < rows) & (column < WIDTH))


@triton.jit
def streaming(
    row_count: tl.tensor, x: tl.tensor, weight: tl.tensor, bias: tl.tensor, out: tl.tensor, N: tl.constexpr,
    K: tl.constexpr, STRIDE: tl.constexpr, GATED: tl.constexpr, TM: tl.constexpr, TN: tl.constexpr, TK: tl.constexpr,
    AHEAD: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """For few rows, where reading the weights is all the work: they are the matrix unit's wide operand."""
    rows, first_row, first_output = tl.load(row_count), tl.program_id(1) * TM, tl.program_id(0) * TN
    row, k = first_row + tl.arange(0, TM), tl.arange(0, TK)
    weight_rows = weight + tl.minimum(first_output + tl.arange(0, TN), N - 1).to(tl.int64)[:, None] * K
    if EARLY and AHEAD > 0:
        # Weights do not depend on the kernel before: draw their start into L2 while it finishes.
        lines = weight_rows + tl.minimum(64 * tl.arange(0, triton.next_power_of_2(triton.cdiv(AHEAD, 64))), K - 1)
        tl.inline_asm_elementwise("prefetch.global.L2 [$1]; mov.b32 $0, 0;", "=r,l", [lines], tl.int32, False, 1)
    await_inputs(EARLY)
    if first_row < rows:
        x_rows, live = x + row.to(tl.int64)[None, :] * K, row[None, :] < rows
        sums = tl.zeros((TN, TM), tl.float32)
        for first in range(0, K, TK):
            inside = (first + k < K) | (K % TK == 0)
            weights = tl.load(weight_rows + (first + k)[None, :], inside[None, :], 0.0, eviction_policy="evict_first")
            inputs = tl.load(x_rows + (first + k)[:, None], inside[:, None] & live, 0.0)
            sums = tl.dot(weights, inputs, sums, input_precision="ieee")
        values = _activate(tl.trans(sums), bias, first_output, N, GATED)
        _store(out, values, first_row, rows, tl.program_id(0), N // 2 if GATED else N, STRIDE)


@triton.jit
def persistent(
    row_count: tl.tensor, x: tl.tensor, weight: tl.tensor, bias: tl.tensor, out: tl.tensor, out_tiles: tl.tensor,
    N: tl.constexpr, K: tl.constexpr, STRIDE: tl.constexpr, GATED: tl.constexpr, TM: tl.constexpr, TN: tl.constexpr,
    TK: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """For many rows: one program a processor, fed by the copy engine."""
    BAND: tl.constexpr = 2048 // TM  # tiles go down a band of rows before they go across, which keeps it in L2
    COLUMNS: tl.constexpr = (N + TN - 1) // TN
    rows = tl.load(row_count)
    tile_rows = tl.cdiv(rows, TM)
    await_inputs(EARLY)
    for tile in tl.range(tl.program_id(0), tile_rows * COLUMNS, tl.num_programs(0), flatten=True):
        band_start, in_band = tile // (BAND * COLUMNS) * BAND, tile % (BAND * COLUMNS)
        height = tl.minimum(tile_rows - band_start, BAND)
        first_row, column = (band_start + in_band % height) * TM, in_band // height
        sums = tl.zeros((TM, TN), tl.float32)
        for first in range(0, K, TK):
            sums = tl.dot(x.load([first_row, first]), weight.load([column * TN, first]).T, sums)
        values = _activate(sums, bias, column * TN, N, GATED)
        if out_tiles is None:
            _store(out, values, first_row, rows, column, N // 2 if GATED else N, STRIDE)
        else:
            out_tiles.store([first_row, column * values.shape[1]], values.to(out.dtype.element_ty))
