"""Telling weights apart, however they are divided among ranks.

Hashing the bytes would take longer than loading them. Instead each tensor gives two weighted sums, of its rows and of
its columns, which any change to one weight changes, and which add up over the parts of a tensor.
"""

from collections import defaultdict
from collections.abc import Iterable, Set
from hashlib import blake2b

import torch
from torch import Tensor

from ekiden.worker.model.checkpoint import Cut, Source

# By a tensor's name, then by the part of it.
Sums = dict[str, dict[str, tuple[int, int]]]
_WORD_BYTES = 8


class Fingerprinted:
    def __init__(self, source: Source, needed: bool = True) -> None:
        self._source, self._needed, self.is_random = source, needed, source.is_random
        self.sums: Sums = {}

    def take(self, name: str, shape: tuple[int, ...], cut: Cut = None) -> Tensor:
        tensor = self._source.take(name, shape, cut)
        if self._needed:
            self.sums[name] = {str(cut): _weighted_sums(tensor, shape, cut or [[range(size)] for size in shape])}
        return tensor

    def take_scale(self, name: str, shape: tuple[int, ...]) -> Tensor:
        return self._hashed(name, self._source.take_scale(name, shape))

    def take_integers(self, name: str, shape: tuple[int, ...]) -> Tensor:
        return self._hashed(name, self._source.take_integers(name, shape))

    def left(self) -> Set[str]:
        return self._source.left()

    def _hashed(self, name: str, tensor: Tensor) -> Tensor:
        if self._needed:
            self.sums[name] = {"": (int.from_bytes(blake2b(tensor.cpu().numpy().tobytes(), digest_size=7).digest()), 0)}
        return tensor


def fingerprint(ranks: Iterable[Sums]) -> str:
    """A part that several ranks have counts once."""
    parts: defaultdict[str, dict[str, tuple[int, int]]] = defaultdict(dict)
    for sums in ranks:
        for name, own in sums.items():
            parts[name] |= own
    totals = [(name, [sum(each) % 2**64 for each in zip(*parts[name].values(), strict=True)]) for name in sorted(parts)]
    return blake2b(repr(totals).encode(), digest_size=8).hexdigest()


def _weighted_sums(tensor: Tensor, shape: tuple[int, ...], cut: list[list[range]]) -> tuple[int, int]:
    *outer, columns = (torch.cat([torch.arange(part.start, part.stop) for part in axis]) for axis in cut)
    rows = torch.zeros(1, dtype=torch.int64)
    for size, indices in zip(shape, outer, strict=False):
        rows = (rows[:, None] * size + indices).flatten()
    words = tensor.view(torch.int64).view(len(rows), -1)
    columns = columns[:: _WORD_BYTES // tensor.itemsize]
    return int((words.sum(1).cpu() * _odd_weights(rows)).sum()), int((words.sum(0).cpu() * _odd_weights(columns)).sum())


def _odd_weights(indices: Tensor) -> Tensor:
    mixed = (indices + 1) * 0x2545F4914F6CDD1D
    return mixed ^ (mixed >> 29) | 1
