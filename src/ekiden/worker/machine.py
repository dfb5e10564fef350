"""What this process may use of the machine."""

import math
import os

import psutil
import torch

from ekiden.core.errors import StartupError
from ekiden.core.messages import Launch, Share
from ekiden.worker import cgroups

_CUDA_CONTEXT_BYTES = 2**29


def choose_device(name: str, share: Share = Share()) -> torch.device:  # noqa: B008 (frozen)
    """Unless a GPU is named, workers that are launched together take the GPUs in turn."""
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    gpus = torch.cuda.device_count()
    index = int(name.partition(":")[2] or share.index % max(gpus, 1))
    if index >= gpus:
        raise StartupError(f"device {name!r} is not available: torch sees {gpus} GPUs")
    try:
        torch.cuda.set_device(index)
    except RuntimeError as error:  # such as too little memory for a context
        raise StartupError(f"GPU {index} cannot be used: {str(error).splitlines()[0]}") from None
    return torch.device("cuda", index)


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{os.uname().machine} CPU"


def usable_cores() -> int:
    """Physical cores, within the affinity mask and a container's quota. More threads would only wait on each other."""
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    if quota := cgroups.cpu_quota():
        limits.append(math.ceil(quota))
    return min(limits)


def share_of_cores(share: Share) -> int:
    return max(len(range(share.index, usable_cores(), share.count)), 1)


def share_of_memory(device: torch.device, launch: Launch) -> int:
    """What this worker may still take, leaving the others that were launched with it their part."""
    free, workers = free_bytes(device), launch.share.count
    if device.type == "cpu":
        return free // workers
    if ":" not in launch.options.device:
        workers = len(range(device.index, workers, torch.cuda.device_count()))
    # A part of the whole, since what is free depends on who loaded first.
    part = torch.cuda.mem_get_info(device)[1] // workers - torch.cuda.memory_reserved(device) - _CUDA_CONTEXT_BYTES
    return free if workers == 1 else max(min(free, part), 0)


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)[0]
    return min([int(psutil.virtual_memory().available), *cgroups.memory_headrooms()])
