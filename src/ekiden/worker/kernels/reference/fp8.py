"""The definition of rounding to FP8."""

from torch import Tensor
from torch.nn import functional

from ekiden.worker.kernels.ops import FP8, FP8_MAX, LEAST_PEAK, SCALE_BLOCK, Scales


def to_fp8(x: Tensor) -> Tensor:
    """To the nearest, saturating. NaN stays NaN."""
    return x.clamp(-FP8_MAX, FP8_MAX).to(FP8)


def round_inputs(x: Tensor, scales: Scales) -> Tensor:
    """Float32 rows as a product with FP8 weights sees them."""
    if scales.input is not None:
        return to_fp8(x / scales.input).float() * scales.input
    inputs, blocks = x.shape[1], scales.weight.shape[-1]
    parts: Tensor = functional.pad(x, (0, -inputs % SCALE_BLOCK)).unflatten(1, (blocks, -1))
    scale = parts.abs().amax(-1, keepdim=True).clamp(min=LEAST_PEAK) / FP8_MAX
    return (to_fp8(parts / scale).float() * scale).flatten(1)[:, :inputs]
