"""Rotary position angles."""

import math

import torch
from torch import Tensor

from ekiden.core.spec.rope import Llama3Scaling, Rope, YarnScaling


def rotation_table(rope: Rope, head_dim: int, positions: int, device: torch.device) -> Tensor:
    """Float32 [positions, head_dim]: each position's cosines, then its sines."""
    # Angles are float32 because the models were trained so; at long positions exact ones would differ.
    frequencies = 1.0 / rope.theta ** (torch.arange(0, head_dim, 2).float() / head_dim)
    if rope.scaling:
        kept = _kept(rope, frequencies)
        frequencies = (1 - kept) * frequencies / rope.scaling.factor + kept * frequencies
    angles = torch.outer(torch.arange(positions, device=device).float(), frequencies.to(device)).double()
    amplitude = rope.scaling.amplitude if isinstance(rope.scaling, YarnScaling) else 1.0
    return torch.cat([angles.cos().float(), angles.sin().float()], dim=1).mul_(amplitude)


def _kept(rope: Rope, frequencies: Tensor) -> Tensor:
    """How far each wave keeps its speed: 1 if it turns often in the original context, 0 if it is slowed in full."""
    match scaling := rope.scaling:
        case Llama3Scaling():
            turns = scaling.original_max_position_embeddings / (2 * math.pi / frequencies)
            low, high = scaling.low_freq_factor, scaling.high_freq_factor
            return ((turns - low) / (high - low)).clamp(0, 1)
        case YarnScaling():
            # The ramp runs over the waves' numbers, from the one that turns `beta_fast` times to `beta_slow`'s.
            waves, radians = len(frequencies), scaling.original_max_position_embeddings / (2 * math.pi)
            first, last = (
                waves * math.log(radians / beta, rope.theta) for beta in (scaling.beta_fast, scaling.beta_slow)
            )
            if scaling.truncate:
                first, last = math.floor(first), math.ceil(last)
            first, last = max(first, 0), min(last, 2 * waves - 1)
            return 1 - ((torch.arange(waves) - first) / (last - first or 0.001)).clamp(0, 1)
        case _:
            return torch.zeros_like(frequencies)
