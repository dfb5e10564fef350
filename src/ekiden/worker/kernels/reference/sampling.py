"""The definition of sampling and scoring."""

import numpy as np
import torch
from torch import Tensor

from ekiden.worker.kernels.ops import NOT_FINITE


def _mix(x: Tensor) -> Tensor:
    """MurmurHash3's 32-bit finalizer."""
    x = (x ^ (x >> 16)) * 0x85EBCA6B & 0xFFFFFFFF
    x = (x ^ (x >> 13)) * 0xC2B2AE35 & 0xFFFFFFFF
    return x ^ (x >> 16)


def gumbel_noise(key: int, tokens: Tensor) -> Tensor:
    """Standard Gumbel noise that depends on the key and the token alone. It lies between -2.9 and 22.9."""
    bits = _mix((_mix(tokens ^ (key & 0xFFFFFFFF)) + (key >> 32)) & 0xFFFFFFFF)
    # The winners come from uniforms near 0, where float32 is finest.
    uniform = ((bits.float() + 0.5) * 2.0**-32).clamp(max=1 - 2.0**-24)
    return -torch.log(-torch.log1p(-uniform))


def sample_row(logits: Tensor, draw: np.void) -> int:
    best = logits.max()
    if not best.isfinite():
        return NOT_FINITE
    if draw["temperature"] == 0:
        return int(logits.argmax())
    scaled = (logits - best) / float(draw["temperature"])
    ordered, order = logits.sort(descending=True)
    greater = torch.searchsorted(-ordered, -logits)
    kept = greater < (int(draw["top_k"]) or len(logits))
    if draw["top_p"] < 1:
        weights = (scaled.exp() * kept).double()[order]
        kept &= (weights.cumsum(0) - weights)[greater] < float(draw["top_p"]) * weights.sum()
    kept &= scaled.exp() >= float(draw["min_p"])
    noise = gumbel_noise(int(draw["key"]), torch.arange(len(logits), device=logits.device))
    return int(torch.where(kept, scaled + noise, -torch.inf).argmax())


def score_rows(logits: Tensor, tokens: Tensor, top: int) -> tuple[Tensor, Tensor]:
    given = tokens.long().clamp(min=0)[:, None]
    likeliest = logits.argsort(dim=1, descending=True, stable=True)[:, :top]
    rank = 1 + (logits > logits.gather(1, given)).sum(1, keepdim=True)
    return logits.log_softmax(1).gather(1, torch.cat([given, likeliest], 1)), torch.cat([rank, likeliest], 1).int()
