"""GPU memory that travels as a file descriptor. Unlike with legacy CUDA IPC, a mapping outlives the memory's maker."""

import importlib
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from ekiden.worker.graphs import wait_for_device


class _Allocation:
    """What torch keeps alive for as long as any view of the memory exists."""

    def __init__(self, address: int, size: int, undo: ExitStack) -> None:
        self.__cuda_array_interface__ = {"shape": (size,), "typestr": "|u1", "data": (address, False), "version": 3}
        weakref.finalize(self, undo.close).atexit = False


def create(size: int, device: torch.device) -> tuple[torch.Tensor, int]:
    """New bytes on the device, and their descriptor."""
    whole_size = _round_up(size, device)  # first: it gives this thread a context
    properties = _properties(device)
    with ExitStack() as undo:
        handle = _call("cuMemCreate", whole_size, properties, 0)
        address = _map(handle, whole_size, device, _driver().CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE, undo)
        descriptor = int(_call("cuMemExportToShareableHandle", handle, properties.requestedHandleTypes, 0))
        undo.callback(wait_for_device, device)  # kernels may outlast the last view
        return torch.as_tensor(_Allocation(address, size, undo.pop_all()), device=device), descriptor


@contextmanager
def mapped(descriptor: int, size: int, device: torch.device) -> Iterator[int]:
    """The address at which `device` can read another process's memory. OSError if it has no path to it."""
    whole_size = _round_up(size, device)
    with ExitStack() as undo:
        handle = _call("cuMemImportFromShareableHandle", descriptor, _properties(device).requestedHandleTypes)
        yield _map(handle, whole_size, device, _driver().CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READ, undo)


def _map(handle: Any, size: int, device: torch.device, flags: Any, undo: ExitStack) -> int:
    undo.callback(_call, "cuMemRelease", handle)
    address = _call("cuMemAddressReserve", size, 0, 0, 0)
    undo.callback(_call, "cuMemAddressFree", address, size)
    _call("cuMemMap", address, size, 0, handle, 0)
    undo.callback(_call, "cuMemUnmap", address, size)
    access = _driver().CUmemAccessDesc()
    _locate(access.location, device)
    access.flags = flags
    _call("cuMemSetAccess", address, size, [access], 1)
    return int(address)


def _round_up(size: int, device: torch.device) -> int:
    torch.cuda.mem_get_info(device)  # any call of the runtime gives this thread the context that the driver needs
    option = _driver().CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_RECOMMENDED
    granule = int(_call("cuMemGetAllocationGranularity", _properties(device), option))
    return -(-size // granule) * granule


def _properties(device: torch.device) -> Any:
    driver = _driver()
    properties = driver.CUmemAllocationProp()
    properties.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    properties.requestedHandleTypes = driver.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
    # Without this a network card cannot register the memory.
    rdma = driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED
    properties.allocFlags.gpuDirectRDMACapable = _call("cuDeviceGetAttribute", rdma, device.index)
    _locate(properties.location, device)
    return properties


def _locate(location: Any, device: torch.device) -> None:
    location.type = _driver().CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    location.id = device.index


def _call(name: str, *arguments: Any) -> Any:
    status, *results = getattr(_driver(), name)(*arguments)
    if status == _driver().CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise MemoryError(name)
    if status != _driver().CUresult.CUDA_SUCCESS:
        raise OSError(f"{name}: {status.name}")
    return results[0] if results else None


def _driver() -> Any:
    # It comes with CUDA builds of torch, and is absent from the others.
    return importlib.import_module("cuda.bindings.driver")
