"""The one allocation that holds every KV page."""

import ctypes
import logging
import math
import mmap
import os
import weakref
from contextlib import suppress

import torch

from ekiden.core.config import KvCacheConfig
from ekiden.core.errors import StartupError
from ekiden.worker.kernels.ops import Setup
from ekiden.worker.memory import cuda_memory

logger = logging.getLogger(__name__)

# The prefix cache fills whatever it is given, and host memory is shared with everything else on the machine.
HOST_MEMORY_SHARE = 0.5
_MFD_CLOEXEC = 1


class Arena:
    """Bytes, a row for each page; if it is shared, with a descriptor by which another process can map them."""

    def __init__(self, tensor: torch.Tensor, descriptor: int | None = None) -> None:
        self.tensor, self.descriptor = tensor, descriptor
        self.pages, self.page_bytes = len(tensor), tensor[0].nbytes
        if descriptor is not None:
            weakref.finalize(self, os.close, descriptor)


def allocate_arena(setup: Setup, config: KvCacheConfig, free_bytes: int, shared: bool, extra_bytes: int = 0) -> Arena:
    """A page has `extra_bytes` at its end. Only a worker with peers should share: it seldom gets huge pages then."""
    shape = _fit_shape(setup, config, free_bytes, extra_bytes)
    if shared and (arena := _share(shape, setup.device)):
        return arena
    if setup.device.type == "cuda":
        return Arena(torch.empty(shape, dtype=torch.uint8, device=setup.device))
    return Arena(map_host(math.prod(shape)).view(shape))


def map_host(size: int, descriptor: int | None = None) -> torch.Tensor:
    """Untouched bytes: private ones, or those of the descriptor."""
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE) if descriptor is None else mmap.mmap(descriptor, size)
    with suppress(AttributeError, OSError):  # huge pages are Linux's, and optional there
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=torch.uint8)


def _share(shape: tuple[int, int], device: torch.device) -> Arena | None:
    size = math.prod(shape)
    try:
        memory, descriptor = cuda_memory.create(size, device) if device.type == "cuda" else _create(size)
    except MemoryError:
        raise StartupError(
            f"too little memory on {device} for a KV cache of {size:,} bytes; lower free_gpu_memory_fraction"
        ) from None
    except (OSError, ImportError) as error:
        logger.warning("the KV cache cannot be shared, so peers on this host will read it over TCP: %s", str(error))
        return None
    return Arena(memory.view(shape), descriptor)


def _fit_shape(setup: Setup, config: KvCacheConfig, free_bytes: int, extra_bytes: int) -> tuple[int, int]:
    block_size, page_bytes = setup.tokens_per_block, setup.page_bytes + extra_bytes
    on_gpu = setup.device.type == "cuda"
    budget = int(free_bytes * config.free_gpu_memory_fraction * (1 if on_gpu else HOST_MEMORY_SHARE))
    if budget < page_bytes:
        raise StartupError(
            f"too little memory for the KV cache: free_gpu_memory_fraction {config.free_gpu_memory_fraction} allows "
            f"{budget:,} of the {free_bytes:,} bytes free on {setup.device}, and one page takes {page_bytes:,}"
        )
    if config.max_tokens is not None and config.max_tokens < block_size:
        raise StartupError(f"kv_cache_config.max_tokens is {config.max_tokens}, less than one block of {block_size}")
    return min(budget // page_bytes, setup.layout.most_pages(config.max_tokens, block_size)), page_bytes


def _create(size: int) -> tuple[torch.Tensor, int]:
    # A Python that was built for an old C library, as conda's is, has no `os.memfd_create` even where the system does.
    libc = ctypes.CDLL(None, use_errno=True)
    if not hasattr(libc, "memfd_create"):
        raise OSError("this system has no memfd")
    if (descriptor := libc.memfd_create(b"ekiden-arena", _MFD_CLOEXEC)) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    try:
        os.ftruncate(descriptor, size)
        return map_host(size, descriptor), descriptor
    except OSError:
        os.close(descriptor)
        raise
