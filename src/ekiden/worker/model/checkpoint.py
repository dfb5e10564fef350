"""Sources of tensors: a folder of safetensors files, or random numbers."""

from collections.abc import Callable, Set
from pathlib import Path
from typing import Protocol

import msgspec
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ekiden.core.errors import StartupError
from ekiden.core.spec.families import Family
from ekiden.worker.kernels.ops import FP8

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
# A file's pages leave this process only with their mapping. But each new one parses the header, which lists thousands
# of tensors in a model with experts.
REMAP_BYTES = 64 * 2**20

# A part of a tensor: for each axis, the stretches to keep. None is the whole.
Cut = list[list[range]] | None


class Source(Protocol):
    is_random: bool

    def take(self, name: str, shape: tuple[int, ...], cut: Cut = None) -> Tensor:
        """The tensor, on the device and in the model's dtype unless it is an FP8 matrix. Each is taken once."""

    def take_scale(self, name: str, shape: tuple[int, ...]) -> Tensor:
        """The same in float32. Axes of size 1 need not be stored."""

    def take_integers(self, name: str, shape: tuple[int, ...]) -> Tensor:
        """The same in int64, on the host."""

    def left(self) -> Set[str]:
        """Names of the stored tensors not yet taken."""


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


class Checkpoint:
    is_random = False

    def __init__(self, folder: Path, family: Family, dtype: torch.dtype, device: torch.device) -> None:
        self._dtype, self._device = dtype, device
        # The same precedence as transformers: files that neither names are not part of the model.
        if (folder / SINGLE_FILE).exists():
            paths = dict.fromkeys(_open(folder / SINGLE_FILE).keys(), folder / SINGLE_FILE)
        elif (folder / INDEX_FILE).exists():
            paths = _read_index(folder)
        else:
            raise StartupError(f"{folder} has neither {SINGLE_FILE} nor {INDEX_FILE}")
        self._stored: dict[str, tuple[str, Path]] = {}  # by the decoder's name
        for name, path in paths.items():
            if not name.startswith(family.skipped):
                first, _ = self._stored.setdefault(family.rename(name), (name, path))
                if first != name:
                    raise StartupError(f"the checkpoint holds one tensor as both {first!r} and {name!r}")
        self._files: dict[Path, safe_open] = {}
        self._mapped_bytes = 0

    def take(self, name: str, shape: tuple[int, ...], cut: Cut = None) -> Tensor:
        tensor = self._read(name, shape, lambda stored: stored == shape)
        is_fp8 = tensor.dtype == FP8 and tensor.dim() > 1
        if not is_fp8 and (not tensor.is_floating_point() or tensor.element_size() == 1):
            raise StartupError(f"tensor {name!r} is stored as {tensor.dtype}, which is not supported")
        return apply_cut(tensor, cut).to(self._device, FP8 if is_fp8 else self._dtype, copy=tensor.dim() == 1)

    def take_scale(self, name: str, shape: tuple[int, ...]) -> Tensor:
        tensor = self._read(name, shape, lambda stored: _squeezed(stored) == _squeezed(shape))
        if not tensor.is_floating_point():
            raise StartupError(f"scale {name!r} is stored as {tensor.dtype}, which is not supported")
        return tensor.to(self._device, torch.float32, copy=True).view(shape)

    def take_integers(self, name: str, shape: tuple[int, ...]) -> Tensor:
        return self._read(name, shape, lambda stored: stored == shape).to(torch.int64, copy=True)

    def left(self) -> Set[str]:
        return self._stored.keys()

    def _read(self, name: str, shape: tuple[int, ...], fits: Callable[[tuple[int, ...]], bool]) -> Tensor:
        if name not in self._stored:
            raise StartupError(f"the checkpoint lacks tensor {name!r}")
        name, path = self._stored.pop(name)
        if path not in self._files:
            self._files[path] = _open(path)
        tensor: Tensor = self._files[path].get_tensor(name)
        self._mapped_bytes += tensor.nbytes
        if self._mapped_bytes > REMAP_BYTES:
            self._files, self._mapped_bytes = {}, 0
        if not fits(tensor.shape):
            raise StartupError(f"tensor {name!r} has shape {list(tensor.shape)}, but config.json implies {list(shape)}")
        return tensor


def apply_cut(tensor: Tensor, cut: Cut) -> Tensor:
    """Of a mapped file, only the pages that hold the part are read."""
    for axis, stretches in enumerate(cut or ()):
        parts = [tensor.narrow(axis, stretch.start, len(stretch)) for stretch in stretches]
        tensor = torch.cat(parts, axis) if len(parts) > 1 else parts[0]
    return tensor.contiguous()


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]


def _open(path: Path) -> safe_open:
    try:
        return safe_open(path, framework="pt")
    except (OSError, SafetensorError) as error:
        raise StartupError(f"cannot read {path}: {error}") from None


def _read_index(folder: Path) -> dict[str, Path]:
    try:
        text = (folder / INDEX_FILE).read_text(encoding="utf-8-sig")
        files = msgspec.json.decode(text, type=_Index).weight_map
    except (OSError, ValueError, msgspec.DecodeError) as error:
        raise StartupError(f"cannot read {folder / INDEX_FILE}: {error}") from None
    paths = {}
    for file in sorted(set(files.values())):
        for name in _open(folder / file).keys():  # noqa: SIM118 (not a dict)
            # One that the index leaves out still counts as stored; a second copy of one that it places does not.
            if files.get(name, file) == file:
                paths[name] = folder / file
    return paths


class RandomWeights:
    """Seeded weights of a realistic size, for benchmarks. Zeros would run faster than real ones."""

    is_random = True

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self._dtype, self._device = dtype, device
        self._generator = torch.Generator(device).manual_seed(0)

    def take(self, name: str, shape: tuple[int, ...], cut: Cut = None) -> Tensor:
        mean, deviation = (1.0, 0.1) if name.endswith("norm.weight") else (0.0, shape[-1] ** -0.5)
        tensor = torch.empty(
            [sum(map(len, axis)) for axis in cut] if cut else shape, dtype=self._dtype, device=self._device
        )
        return tensor.normal_(mean, deviation, generator=self._generator)

    def take_scale(self, name: str, shape: tuple[int, ...]) -> Tensor:
        raise StartupError(f"random weights are whole, and have no {name!r}")

    take_integers = take_scale

    def left(self) -> Set[str]:
        return set()
