"""Capturing CUDA graphs while other threads copy pages."""

from collections.abc import Callable
from functools import cache
from threading import Lock

import torch

_CAPTURING = Lock()


def capture(work: Callable[[], None]) -> Callable[[], None]:
    """It also does the work once, which uploads the graph."""
    # Not `torch.cuda.graph`, which collects garbage and empties the allocator's cache on every entry.
    graph = torch.cuda.CUDAGraph()
    with _CAPTURING, torch.cuda.stream(_capture_stream()):
        graph.capture_begin(capture_error_mode="thread_local")
        work()
        graph.capture_end()
    graph.replay()
    return graph.replay


def wait_for_device(device: torch.device | int) -> None:
    """For all of its streams, which CUDA forbids during a capture by any thread."""
    with _CAPTURING:
        torch.cuda.synchronize(device)


@cache
def _capture_stream() -> torch.cuda.Stream:
    # Torch deals streams out from a ring of 32, so a new one each time would come to be one that copies pages.
    return torch.cuda.Stream()
