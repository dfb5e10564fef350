"""The op interface and its three back ends."""

from importlib import import_module
from typing import Any

from ekiden.worker.kernels.ops import Backend, Setup

_CLASSES = {"reference": "ReferenceBackend", "cpu": "CpuBackend", "cuda": "CudaBackend"}


def open_backend(name: str, setup: Setup) -> Backend[Any]:
    # Imported on demand: Numba and Triton are slow to load, and a machine may have only one of them.
    backend: Backend[Any] = getattr(import_module(f"{__name__}.{name}.backend"), _CLASSES[name])(setup)
    return backend
