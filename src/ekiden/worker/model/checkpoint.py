"""Sources of tensors: a folder of safetensors files, or random numbers."""

from hashlib import blake2b
from pathlib import Path
from typing import Protocol

import msgspec
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ekiden.core.errors import StartupError

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"


class Source(Protocol):
    def take(self, name: str, shape: tuple[int, ...]) -> Tensor:
        """The tensor, on the device and in the model's dtype. Each is taken once."""

    def left(self) -> set[str]:
        """Names of the stored tensors not yet taken."""


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


class Checkpoint:
    def __init__(self, folder: Path, dtype: torch.dtype, device: torch.device) -> None:
        self._dtype, self._device = dtype, device
        # The same precedence as transformers: files that neither names are not part of the model.
        if (folder / SINGLE_FILE).exists():
            self._paths = dict.fromkeys(_open(folder / SINGLE_FILE).keys(), folder / SINGLE_FILE)
        elif (folder / INDEX_FILE).exists():
            self._paths = _read_index(folder)
        else:
            raise StartupError(f"{folder} has neither {SINGLE_FILE} nor {INDEX_FILE}")

    def take(self, name: str, shape: tuple[int, ...]) -> Tensor:
        if name not in self._paths:
            raise StartupError(f"the checkpoint lacks tensor {name!r}")
        # A mapping of its own, so that the file's pages leave this process together with the tensor.
        tensor: Tensor = _open(self._paths.pop(name)).get_tensor(name)
        if tensor.shape != shape:
            raise StartupError(f"tensor {name!r} has shape {list(tensor.shape)}, but config.json implies {list(shape)}")
        if not tensor.is_floating_point() or tensor.element_size() == 1:
            raise StartupError(f"tensor {name!r} is stored as {tensor.dtype}; quantized weights are not supported")
        return tensor.to(self._device, self._dtype, copy=tensor.dim() == 1)

    def left(self) -> set[str]:
        return set(self._paths)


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

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self._dtype, self._device = dtype, device
        self._generator = torch.Generator(device).manual_seed(0)

    def take(self, name: str, shape: tuple[int, ...]) -> Tensor:
        mean, deviation = (1.0, 0.1) if name.endswith("norm.weight") else (0.0, shape[-1] ** -0.5)
        tensor = torch.empty(shape, dtype=self._dtype, device=self._device)
        return tensor.normal_(mean, deviation, generator=self._generator)

    def left(self) -> set[str]:
        return set()


class Fingerprinted:
    """Sums every byte that is taken, so that workers with different weights under one name can tell."""

    def __init__(self, source: Source) -> None:
        self._source, self._hash = source, blake2b(digest_size=8)

    @property
    def fingerprint(self) -> str:
        return self._hash.hexdigest()

    def take(self, name: str, shape: tuple[int, ...]) -> Tensor:
        tensor = self._source.take(name, shape)
        # Hashing the bytes themselves would take longer than loading them. Any change to one weight changes a sum.
        words = tensor.view(torch.int64).view(-1, tensor.shape[-1] * tensor.element_size() // 8)
        self._hash.update(torch.cat([words.sum(0), words.sum(1)]).cpu().numpy().tobytes())
        return tensor

    def left(self) -> set[str]:
        return self._source.left()
