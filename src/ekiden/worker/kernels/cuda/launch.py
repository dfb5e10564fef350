"""Kernel launches as values, so that a step can be compiled in parallel and then captured."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl


class Gpu(NamedTuple):
    """What tile choices may depend on."""

    processors: int
    shared_bytes: int  # that one program can have
    hopper: bool  # or later: has dependent launch and the tensor copy engine

    @classmethod
    def of(cls, device: torch.device) -> "Gpu":
        if device.type != "cuda":  # Triton's interpreter
            return cls(processors=4, shared_bytes=227 * 1024, hopper=False)
        properties: Any = torch.cuda.get_device_properties(device)  # torch's stub lacks a field
        return cls(properties.multi_processor_count, properties.shared_memory_per_block_optin, properties.major >= 9)


class Launch:
    def __init__(self, gpu: Gpu, kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
        self.kernel, self.grid, self.args = kernel, grid, args
        # With fusion on, whether a product is rounded before it is added could vary with the tile's shape.
        self.options = {"EARLY": gpu.hopper, "launch_pdl": gpu.hopper, "enable_fp_fusion": False, **options}

    def __call__(self) -> None:
        self.kernel[self.grid](*self.args, **self.options)


def compile_together(launches: Iterable[Launch], threads: int) -> None:
    variants = {(x.kernel, *map(type, x.args), *x.options.items()): x for x in launches}
    with ThreadPoolExecutor(threads) as pool, triton.AsyncCompileMode(pool):
        for launch in variants.values():
            launch.kernel.warmup(*launch.args, grid=launch.grid, **launch.options)


@triton.jit
def await_inputs(EARLY: tl.constexpr) -> None:
    """Let the next kernel start, and wait for the one before to end.

    Until this call a kernel may read only weights and the step's description. Every program must make it, even one
    with no work: the next kernel waits for this one alone.
    """
    if EARLY:
        tl.extra.cuda.gdc_launch_dependents()
        tl.extra.cuda.gdc_wait()
