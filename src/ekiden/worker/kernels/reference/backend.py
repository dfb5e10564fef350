"""The ops in plain torch."""

from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from ekiden.worker.kernels.ops import Backend, Batch, Cache, Ints, QkNorm, Scores
from ekiden.worker.kernels.reference.sampling import sample_row, score_rows


class Linear(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    gated: bool


class ReferenceBackend(Backend[Linear]):
    def pack(self, weight: Tensor, bias: Tensor | None = None, gated: bool = False) -> Linear:
        return Linear(weight, bias, gated)

    def record(self, forward: Callable[[], None], cache: Cache) -> None:
        self._forward, self._cache = forward, cache
        self._pages = cache.arena.unflatten(-1, (self.setup.tokens_per_block, self.setup.spec.head_dim))

    def replay(self, batch: Batch) -> None:
        self._batch, self._rows = batch, len(batch.tokens)
        self._tokens, self._positions, self._slots = map(self._indices, batch[:3])
        self._forward()

    def embed(self, table: Linear, out: Tensor) -> None:
        tokens = torch.where(self._tokens < 0, self._cache.last_tokens[self._slots], self._tokens)
        out[: self._rows] = table.weight[tokens]

    def add_norm(self, residual: Tensor, delta: Tensor | None, weight: Tensor, out: Tensor) -> None:
        if delta is not None:
            residual[: self._rows] += delta[: self._rows]
        out[: self._rows] = self._norm(residual[: self._rows], weight)

    def matmul(self, x: Tensor, matrix: Linear, out: Tensor) -> None:
        y = self._linear(x[: self._rows], matrix)
        if matrix.gated:
            gate, up = y.chunk(2, dim=1)
            y = functional.silu(gate) * up
        out[: self._rows] = y

    def rope_write(self, qkv: Tensor, rotations: Tensor, norm: QkNorm | None, layer: int) -> None:
        queries, keys, values = self._heads(qkv)
        cos, sin = rotations[self._positions, None].chunk(2, dim=-1)
        for heads, weight in zip((queries, keys), norm or (None, None), strict=True):
            low, high = (heads.float() if weight is None else self._norm(heads, weight)).chunk(2, dim=-1)
            heads.copy_(torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1))
        pages, offsets = self._locate(self._slots, self._positions)
        self._pages[pages, layer, :, :, offsets] = torch.stack([keys, values], dim=1)

    def attention(self, qkv: Tensor, layer: int, out: Tensor) -> None:
        queries = self._heads(qkv)[0].float().transpose(0, 1)
        for first, end in pairwise(self._batch.starts.tolist()):
            history = torch.arange(int(self._batch.positions[end - 1]) + 1, device=out.device)
            pages, offsets = self._locate(self._slots[first], history)
            keys, values = self._pages[pages, layer, :, :, offsets].float().permute(1, 2, 0, 3)
            visible = history <= self._positions[first:end, None]
            mixed = functional.scaled_dot_product_attention(
                queries[:, first:end], keys, values, visible, enable_gqa=True
            )
            out[first:end] = mixed.transpose(0, 1).flatten(1)

    def logits(self, hidden: Tensor, rows: Ints, head: Linear) -> Tensor:
        return self._linear(hidden[self._indices(rows)], head)

    def sample(self, logits: Tensor, draws: NDArray[np.void], slots: Ints) -> Tensor:
        chosen = [sample_row(row, draw) for row, draw in zip(logits, draws, strict=True)]
        tokens = torch.tensor(chosen, dtype=torch.int32, device=logits.device)
        self._cache.last_tokens[self._indices(slots)] = tokens.clamp(min=0)
        return tokens

    def score(self, logits: Tensor, tokens: Tensor, rows: Ints, top: int) -> Scores:
        wanted = self._indices(rows)
        return Scores(*score_rows(logits[wanted], tokens[wanted], top))

    def _indices(self, values: Ints) -> Tensor:
        return torch.from_numpy(values).to(self.setup.device, torch.int64)

    def _linear(self, x: Tensor, matrix: Linear) -> Tensor:
        return functional.linear(x.float(), matrix.weight.float(), None if matrix.bias is None else matrix.bias.float())

    def _norm(self, x: Tensor, weight: Tensor) -> Tensor:
        return functional.rms_norm(x.float(), weight.shape, weight.float(), self.setup.spec.norm_eps)

    def _heads(self, qkv: Tensor) -> tuple[Tensor, ...]:
        spec = self.setup.spec
        heads = qkv[: self._rows].unflatten(1, (-1, spec.head_dim))
        return tuple(heads.split([spec.heads, spec.kv_heads, spec.kv_heads], dim=1))

    def _locate(self, slots: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        size = self.setup.tokens_per_block
        return self._cache.page_table[slots, positions // size].long(), positions % size
