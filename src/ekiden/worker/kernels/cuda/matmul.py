"""Matrix products. Each output adds its terms in order along K, so every tile shape gives the same bits."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ekiden.worker.kernels.cuda.epilogue import activate, place_tile, store
from ekiden.worker.kernels.cuda.fp8 import Rounded, WeightScales, add_block, load_scales, scale_sums
from ekiden.worker.kernels.cuda.hopper.many_rows import REGISTERS, many_rows
from ekiden.worker.kernels.cuda.hopper.matmul import preloading
from ekiden.worker.kernels.cuda.hopper.operands import scale_tiles, strips
from ekiden.worker.kernels.cuda.launch import Gpu, Launch, await_inputs
from ekiden.worker.kernels.cuda.tiles import Tile, choose_tile

# Up to here, tiles that share weights read them at the same time. With more rows, later ones should find them in L2.
_MOST_ROWS_READING_ONCE = 128


class Linear(NamedTuple):
    weight: Tensor  # [outputs, inputs]; if gated, the rows of gate and up alternate; if FP8, whole blocks wide
    bias: Tensor | None
    gate: str | None  # the activation, if gated
    scales: WeightScales | None


def multiply(gpu: Gpu, rows: Tensor, most_rows: int, x: Tensor | Rounded, matrix: Linear, out: Tensor) -> Launch:
    """`rows` holds the number of rows, on the device; the tile and the grid suit `most_rows`."""
    weight, bias, gate, scales = matrix
    (outputs, inputs), gated = weight.shape, gate is not None
    values = x.values if isinstance(x, Rounded) else x
    tile = choose_tile(gpu, most_rows, weight, scales, out.element_size() / (1 + gated))
    grid = (triton.cdiv(outputs, tile.outputs), triton.cdiv(most_rows, tile.rows))
    programs = (min(gpu.processors, grid[0] * grid[1]),)
    options = {
        "N": outputs, "K": inputs, "STRIDE": out.stride(0), "GATE": gate, "SCALING": scales and scales.scaling,
        "TM": tile.rows, "TN": tile.outputs, "TK": tile.inputs, "num_warps": tile.warps,
    }  # fmt: skip
    if tile.kernel in ("preloading", "many_rows"):
        operands = [strips(values[:most_rows], tile.rows, tile.inputs), strips(weight, tile.outputs, tile.inputs)]
        operands += _staged_scales(x, scales, tile) if scales and isinstance(x, Rounded) else [None, None]
        options["STAGES"] = tile.stages
        if tile.kernel == "many_rows":
            options |= {"READ_ONCE": most_rows <= _MOST_ROWS_READING_ONCE, "maxnreg": REGISTERS[tile.warps]}
            return Launch(gpu, many_rows, programs, rows, *operands, bias, out, None, **options)
        # Uncapped, a program would claim all registers, and keep the small kernels off its processor.
        return Launch(gpu, preloading, grid[:1], rows, *operands, bias, out, None, maxnreg=96, **options)
    options["num_stages"] = tile.stages
    factors = x.factors(scales) if scales and isinstance(x, Rounded) else None
    if tile.kernel == "streaming":
        return Launch(gpu, streaming, grid, rows, values, weight, factors, bias, out, **options)
    describe = TensorDescriptor.from_tensor
    x_tiles, weight_tiles = describe(values, [tile.rows, tile.inputs]), describe(weight, [tile.outputs, tile.inputs])
    # A tile of float32 results would not fit in shared memory beside the stages.
    out_tiles = None if out.dtype == torch.float32 else describe(out, [tile.rows, tile.outputs >> gated])
    return Launch(gpu, persistent, programs, rows, x_tiles, weight_tiles, factors, bias, out, out_tiles, **options)


def _staged_scales(x: Rounded, scales: WeightScales, tile: Tile) -> list[Any]:
    return [
        scale_tiles(x.scales, tile.rows, tile.inputs, uniform=False),
        scale_tiles(scales.values, tile.outputs, tile.inputs, scales.uniform),
    ]


@triton.jit
def streaming(
    row_count: tl.tensor, x: tl.tensor, weight: tl.tensor, factors: tl.tensor, bias: tl.tensor, out: tl.tensor,
    N: tl.constexpr, K: tl.constexpr, STRIDE: tl.constexpr, GATE: tl.constexpr, SCALING: tl.constexpr,
    TM: tl.constexpr, TN: tl.constexpr, TK: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """For few rows, where reading the weights is all the work: they are the matrix unit's wide operand."""
    rows, first_row, first_output = tl.load(row_count), tl.program_id(1) * TM, tl.program_id(0) * TN
    row, output, k = first_row + tl.arange(0, TM), first_output + tl.arange(0, TN), tl.arange(0, TK)
    weight_rows = weight + tl.minimum(output, N - 1).to(tl.int64)[:, None] * K
    await_inputs(EARLY)
    if first_row < rows:
        x_rows, live = x + row.to(tl.int64)[None, :] * K, row[None, :] < rows
        sums = tl.zeros((TN, TM), tl.float32)
        for first in range(0, K, TK):
            inside = (first + k < K) | (K % TK == 0)
            weights = tl.load(weight_rows + (first + k)[None, :], inside[None, :], 0.0, eviction_policy="evict_first")
            inputs = tl.load(x_rows + (first + k)[:, None], inside[:, None] & live, 0.0)
            if SCALING == "blocks":
                of_rows, of_outputs = load_scales(factors, first // TK, row, output, N)
                sums = add_block(sums, tl.dot(weights, inputs), of_outputs, of_rows)
            else:
                sums = tl.dot(weights, inputs, sums, input_precision="ieee")
        sums = tl.trans(sums)
        if SCALING == "rows":
            sums = scale_sums(sums, *load_scales(factors, 0, row, output, N))
        values = activate(sums, bias, output, N, GATE)
        column = tl.program_id(0) * values.shape[1] + tl.arange(0, values.shape[1])
        store(out, values, row, column, rows, N if GATE is None else N // 2, STRIDE)


@triton.jit
def persistent(
    row_count: tl.tensor, x: tl.tensor, weight: tl.tensor, factors: tl.tensor, bias: tl.tensor, out: tl.tensor,
    out_tiles: tl.tensor, N: tl.constexpr, K: tl.constexpr, STRIDE: tl.constexpr, GATE: tl.constexpr,
    SCALING: tl.constexpr, TM: tl.constexpr, TN: tl.constexpr, TK: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """For many rows: one program a processor, fed by the copy engine."""
    COLUMNS: tl.constexpr = (N + TN - 1) // TN
    rows = tl.load(row_count)
    await_inputs(EARLY)
    for tile in tl.range(tl.program_id(0), tl.cdiv(rows, TM) * COLUMNS, tl.num_programs(0), flatten=True):
        first_row, column = place_tile(tile, rows, TM, COLUMNS)
        row, output = first_row + tl.arange(0, TM), column * TN + tl.arange(0, TN)
        sums = tl.zeros((TM, TN), tl.float32)
        for first in range(0, K, TK):
            inputs, weights = x.load([first_row, first]), weight.load([column * TN, first]).T
            if SCALING == "blocks":
                sums = add_block(sums, tl.dot(inputs, weights), *load_scales(factors, first // TK, row, output, N))
            else:
                sums = tl.dot(inputs, weights, sums)
        if SCALING == "rows":
            sums = scale_sums(sums, *load_scales(factors, 0, row, output, N))
        values = activate(sums, bias, output, N, GATE)
        if out_tiles is None:
            columns = column * values.shape[1] + tl.arange(0, values.shape[1])
            store(out, values, row, columns, rows, N if GATE is None else N // 2, STRIDE)
        else:
            out_tiles.store([first_row, column * values.shape[1]], values.to(out.dtype.element_ty))
