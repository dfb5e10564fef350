"""The one allocation that holds every KV page."""

import math
import mmap
from contextlib import suppress

import torch

from ekiden.core.config import KvCacheConfig
from ekiden.core.errors import StartupError
from ekiden.worker.kernels.ops import Setup

# The prefix cache fills whatever it is given, and host memory is shared with everything else on the machine.
HOST_MEMORY_SHARE = 0.5
# Bounds the bookkeeping for a tiny model on a large device.
MAX_PAGES = 2**20


def allocate_arena(setup: Setup, config: KvCacheConfig, free_bytes: int) -> torch.Tensor:
    spec, block_size = setup.spec, setup.tokens_per_block
    page_shape = (spec.layers, 2, spec.kv_heads, block_size * spec.head_dim)
    page_bytes = math.prod(page_shape) * setup.dtype.itemsize
    on_gpu = setup.device.type == "cuda"
    budget = int(free_bytes * config.free_gpu_memory_fraction * (1 if on_gpu else HOST_MEMORY_SHARE))
    if budget < page_bytes:
        raise StartupError(
            f"too little memory for the KV cache: free_gpu_memory_fraction {config.free_gpu_memory_fraction} allows "
            f"{budget:,} of the {free_bytes:,} bytes free on {setup.device}, and one page takes {page_bytes:,}"
        )
    if config.max_tokens is not None and config.max_tokens < block_size:
        raise StartupError(f"kv_cache_config.max_tokens is {config.max_tokens}, less than one block of {block_size}")
    pages = min(budget // page_bytes, config.max_tokens // block_size if config.max_tokens else MAX_PAGES)
    if on_gpu:
        return torch.empty(pages, *page_shape, dtype=setup.dtype, device=setup.device)
    memory = mmap.mmap(-1, pages * page_bytes, flags=mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):  # huge pages are Linux's, and optional there
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=setup.dtype).view(pages, *page_shape)
