"""Kernel launches as values, so that a step can be compiled in parallel and then captured."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from ekiden.worker import graphs

# The interpreter runs no assembly.
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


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


@triton.jit
def release_next(EARLY: tl.constexpr) -> None:
    """Let the next kernel start."""
    if EARLY:
        tl.extra.cuda.gdc_launch_dependents()


@triton.jit
def await_previous(EARLY: tl.constexpr, busy: tl.tensor) -> None:
    """Wait for the kernel before to end. Until then a kernel may read only weights and the step's description.

    A program with no work leaves at once and frees its processor. The first one always waits, because the next kernel
    waits for this one alone.
    """
    if EARLY:  # noqa: SIM102 (the outer test is made when compiling)
        if busy | (tl.program_id(0) + tl.program_id(1) == 0):
            tl.extra.cuda.gdc_wait()


@triton.jit
def await_inputs(EARLY: tl.constexpr, busy: tl.tensor = True) -> None:
    release_next(EARLY)
    await_previous(EARLY, busy)
