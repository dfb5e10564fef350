"""The op interface and its three back ends."""

from hashlib import sha256
from importlib import import_module
from pathlib import Path
from typing import Any

from ekiden.worker.kernels.ops import Backend, Setup

_CLASSES = {"reference": "ReferenceBackend", "cpu": "CpuBackend", "cuda": "CudaBackend"}


def kernels_version() -> str:
    """Changes with any line of any kernel, since that may change the bits or the order of a page."""
    return sha256(b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py")))).hexdigest()


def open_backend(name: str, setup: Setup) -> Backend[Any]:
    # Imported on demand: Numba and Triton are slow to load, and a machine may have only one of them.
    backend: Backend[Any] = getattr(import_module(f"{__name__}.{name}.backend"), _CLASSES[name])(setup)
    return backend
