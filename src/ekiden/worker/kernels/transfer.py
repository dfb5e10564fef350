"""Copies between host and device that never make the host wait for the device."""

from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor


def stage(values: NDArray[Any], device: torch.device) -> Tensor:
    """A host tensor that can be copied to the device without blocking."""
    tensor = torch.from_numpy(values)
    # Torch's pinned allocator keeps a block from reuse until the copies that read it are done.
    return tensor.pin_memory() if device.type == "cuda" else tensor


def upload(values: NDArray[Any], device: torch.device) -> Tensor:
    return stage(values, device).to(device, non_blocking=True)


def download(tensor: Tensor) -> Tensor:
    """A host copy, which is filled once the device has done the work queued so far."""
    return tensor.to("cpu", non_blocking=True, copy=True)
