"""Rotary position angles."""

import math

import torch
from torch import Tensor

from ekiden.core.spec import Llama3Scaling, Rope


def rotation_table(rope: Rope, head_dim: int, positions: int, device: torch.device) -> Tensor:
    """Float32 [positions, head_dim]: each position's cosines, then its sines."""
    # Angles are float32 because the models were trained so; at long positions exact ones would differ.
    frequencies = 1.0 / rope.theta ** (torch.arange(0, head_dim, 2).float() / head_dim)
    if rope.llama3:
        frequencies = _stretch(frequencies, rope.llama3)
    angles = torch.outer(torch.arange(positions, device=device).float(), frequencies.to(device)).double()
    return torch.cat([angles.cos().float(), angles.sin().float()], dim=1)


def _stretch(frequencies: Tensor, scaling: Llama3Scaling) -> Tensor:
    """Slow the waves that are longer than the original context, keep the short ones, and blend between."""
    turns = scaling.original_max_position_embeddings / (2 * math.pi / frequencies)
    kept = ((turns - scaling.low_freq_factor) / (scaling.high_freq_factor - scaling.low_freq_factor)).clamp(0, 1)
    return (1 - kept) * frequencies / scaling.factor + kept * frequencies
