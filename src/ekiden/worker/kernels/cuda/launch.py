"""Kernel launches as values, so that a step can be compiled in parallel and then captured."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
import triton

from ekiden.worker import graphs


class Gpu(NamedTuple):
    """What tile choices may depend on."""

    processors: int
    shared_bytes: int  # that one program can have
    hopper: bool  # has dependent launch, the tensor copy engine and matrix products by groups of warps
    fp8: bool = True  # has FP8 arithmetic

    @classmethod
    def of(cls, device: torch.device) -> "Gpu":
        if device.type != "cuda":  # Triton's interpreter
            return cls(processors=4, shared_bytes=227 * 1024, hopper=False)
        properties: Any = torch.cuda.get_device_properties(device)  # torch's stub lacks a field
        hopper, fp8 = properties.major == 9, (properties.major, properties.minor) >= (8, 9)
        return cls(properties.multi_processor_count, properties.shared_memory_per_block_optin, hopper, fp8)


class Launch:
    def __init__(self, gpu: Gpu, kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
        self.kernel, self.grid, self.args = kernel, grid, args
        # With fusion on, whether a product is rounded before it is added could vary with the tile's shape.
        self.options = {"EARLY": gpu.hopper, "launch_pdl": gpu.hopper, "enable_fp_fusion": False, **options}

    def __call__(self) -> None:
        self.kernel[self.grid](*self.args, **self.options)


def _kind(argument: Any) -> object:
    """What Triton compiles a variant for."""
    if isinstance(argument, tuple):
        return tuple(map(_kind, argument))
    return (argument.dtype, argument.data_ptr() % 16 == 0) if isinstance(argument, torch.Tensor) else type(argument)


def load_together(launches: Iterable[Launch], threads: int) -> None:
    """Compile in parallel, then run each kernel once, which loads it: nothing can be loaded during a capture."""
    variants = {(x.kernel, *map(_kind, x.args), *x.options.items()): x for x in launches}
    with ThreadPoolExecutor(threads) as pool, triton.AsyncCompileMode(pool):
        for launch in variants.values():
            launch.kernel.warmup(*launch.args, grid=launch.grid, **launch.options)
    for launch in variants.values():
        launch()


def run_all(launches: list[Launch]) -> None:
    for launch in launches:
        launch()


def capture(launches: list[Launch]) -> Callable[[], None]:
    return graphs.capture(lambda: run_all(launches))
