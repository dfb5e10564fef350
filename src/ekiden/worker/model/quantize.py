"""Rounding whole weights to 8 bits."""

import torch
from torch import Tensor
from torch.nn import functional

from ekiden.core.spec.quantization import BLOCK, Quantization
from ekiden.worker.kernels.ops import FP8, FP8_MAX, LEAST_PEAK

# How many elements are widened to float32 at once: what a CPU's cache holds, or what keeps a GPU busy.
SLAB_ELEMENTS = {"cpu": 2**18, "cuda": 2**26}


def quantize(weight: Tensor, scheme: Quantization) -> tuple[Tensor, Tensor]:
    """Symmetric, to the nearest. From [..., outputs, inputs] to that in 8 bits, and its `Scales.weight`."""
    dtype, largest = (FP8, FP8_MAX) if scheme.dtype == "fp8" else (torch.int8, 127.0)
    *_, outputs, inputs = weight.shape
    blocks, slab = scheme.scales_in(inputs), max(SLAB_ELEMENTS[weight.device.type] // inputs, 1)
    padding = -inputs % BLOCK if blocks > 1 else 0

    def in_blocks(rows: Tensor) -> Tensor:
        return (functional.pad(rows, (0, padding)) if padding else rows).view(len(rows), blocks, -1)

    slabs = weight.flatten(0, -2).split(slab)
    peaks = torch.cat([in_blocks(rows).abs().amax(-1) for rows in slabs]).float().view(-1, outputs, blocks)
    together = scheme.rows_per_scale(outputs)
    peaks = functional.pad(peaks, (0, 0, 0, -outputs % together)).unflatten(1, (-1, together)).amax(2)
    scales = (peaks.clamp(min=LEAST_PEAK) / largest).repeat_interleave(together, 1)[:, :outputs].flatten(0, 1)
    rounded = torch.empty(len(scales), inputs, dtype=dtype, device=weight.device)
    for rows, factors, out in zip(slabs, scales.split(slab), rounded.split(slab), strict=True):
        scaled = (in_blocks(rows) / factors[..., None]).flatten(1)[:, :inputs]
        out.copy_(scaled if dtype == FP8 else scaled.round_())
    return rounded.view(weight.shape), scales.view(*weight.shape[:-1], blocks)
