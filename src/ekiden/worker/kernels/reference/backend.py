"""The ops in plain torch."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from ekiden.worker.kernels.ops import FP8, Backend, Batch, Cache, CachedLayer, Ints, QkNorm, Scales, Scores
from ekiden.worker.kernels.reference.fp8 import round_inputs, to_fp8
from ekiden.worker.kernels.reference.sampling import sample_row, score_rows

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
}


class Linear(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    gated: bool
    scales: Scales | None

    def of_expert(self, expert: int) -> "Linear":
        scales = self.scales and self.scales._replace(weight=self.scales.weight[expert])
        return self._replace(weight=self.weight[expert], scales=scales)


def _recorded(op: Callable[..., None]) -> Callable[..., None]:
    def note(backend: "ReferenceBackend", *args: Any, **options: Any) -> None:
        backend.parts[-1].append(partial(op, backend, *args, **options))

    return note


class ReferenceBackend(Backend[Linear]):
    def pack(
        self, weight: Tensor, bias: Tensor | None = None, gated: bool = False, scales: Scales | None = None
    ) -> Linear:
        return Linear(weight, bias, gated, scales)

    def record(self, forward: Callable[[], None], cache: Cache, head: Linear) -> None:
        self._cache, self._head = cache, head
        self._pages = cache.arena.unflatten(-1, (self.setup.tokens_per_block, self.setup.spec.head_dim))
        self.parts: list[list[Callable[[], None]]] = [[]]
        forward()

    def cut(self) -> None:
        self.parts.append([])

    def replay_parts(self, batch: Batch) -> Iterator[None]:
        self._batch, self._rows = batch, len(batch.tokens)
        self._tokens, self._positions, self._slots = map(self._indices, batch[:3])
        for part in self.parts:
            for op in part:
                op()
            yield

    @_recorded
    def embed(self, table: Linear, out: Tensor) -> None:
        tokens = torch.where(self._tokens < 0, self._cache.last_tokens[(~self._tokens).clamp(min=0)], self._tokens)
        out[: self._rows] = table.weight[tokens] * out.new_tensor(self.setup.spec.embedding_scale)

    @_recorded
    def add_norm(
        self,
        residual: Tensor,
        delta: Tensor | None,
        weight: Tensor | None,
        out: Tensor,
        delta_weight: Tensor | None = None,
    ) -> None:
        if delta is not None:
            residual[: self._rows] += self._norm(delta[: self._rows], delta_weight)
        out[: self._rows] = self._norm(residual[: self._rows], weight)

    @_recorded
    def matmul(self, x: Tensor, matrix: Linear, out: Tensor) -> None:
        out[: self._rows] = self._linear(x[: self._rows], matrix)

    @_recorded
    def rope_write(self, qkv: Tensor, rotations: Tensor, norm: QkNorm | None, layer: CachedLayer) -> None:
        queries, keys, values = self._heads(qkv)
        cos, sin = rotations[self._positions, None].chunk(2, dim=-1)
        for heads, weight in zip((queries, keys), norm or (None, None), strict=True):
            low, high = self._norm(heads, weight).chunk(2, dim=-1)
            heads.copy_(torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1))
        pages, offsets = self._locate(layer, self._slots, self._positions)
        entries = torch.stack([keys, values], dim=1)
        if self.setup.fp8_cache:
            entries = to_fp8(entries / self._cache_scales(layer))
        self._pages[pages, layer.in_page, :, :, offsets] = entries

    @_recorded
    def attention(self, qkv: Tensor, layer: CachedLayer, out: Tensor) -> None:
        queries, window = self._heads(qkv)[0].float().transpose(0, 1), layer.window or self.setup.max_positions
        for first, end in pairwise(self._batch.starts.tolist()):
            oldest = max(int(self._batch.positions[first]) + 1 - window, 0)
            history = torch.arange(oldest, int(self._batch.positions[end - 1]) + 1, device=out.device)
            pages, offsets = self._locate(layer, self._slots[first], history)
            entries = self._pages[pages, layer.in_page, :, :, offsets].float() * self._cache_scales(layer)
            keys, values = entries.permute(1, 2, 0, 3)
            ages = self._positions[first:end, None] - history
            visible = (ages >= 0) & (ages < window) & ((history >= layer.first_key) | (ages == 0))
            mixed = functional.scaled_dot_product_attention(
                queries[:, first:end], keys, values, visible, scale=self.setup.spec.attention_scale, enable_gqa=True
            )
            out[first:end] = mixed.transpose(0, 1).flatten(1)

    @_recorded
    def experts(self, x: Tensor, router: Linear, gate_up: Linear, down: Linear, out: Tensor) -> None:
        x, experts = x[: self._rows], self.setup.spec.experts
        assert experts is not None
        logits = self._linear(x, router)
        chosen = logits.argsort(dim=1, descending=True, stable=True)[:, : experts.active]
        weights = logits.gather(1, chosen).softmax(1) if experts.normalize else logits.softmax(1).gather(1, chosen)
        results = x.new_zeros(*chosen.shape, x.shape[1])
        for expert, number in enumerate(self.setup.held_experts):
            rows, ranks = torch.where(chosen == number)
            if not len(rows):
                continue
            gated = self._linear(x[rows], gate_up.of_expert(expert)).to(x.dtype)
            results[rows, ranks] = self._linear(gated, down.of_expert(expert)).to(x.dtype)
        out[: self._rows] = (results * weights[..., None]).sum(1)

    def logits(self, hidden: Tensor, rows: Ints) -> Tensor:
        logits = self._linear(hidden[self._indices(rows)], self._head)
        return functional.pad(logits, (0, self.setup.spec.vocab_size - logits.shape[1]))

    def mask(self, logits: Tensor, rows: Ints, allowed: Ints) -> None:
        bits = np.unpackbits(allowed.view(np.uint8), axis=1, count=logits.shape[1], bitorder="little")
        logits[rows] = logits[rows].masked_fill(torch.from_numpy(bits == 0).to(logits.device), -torch.inf)

    def sample(self, logits: Tensor, draws: NDArray[np.void], cells: Ints) -> Tensor:
        chosen = [sample_row(row, draw) for row, draw in zip(logits, draws, strict=True)]
        tokens = torch.tensor(chosen, dtype=torch.int32, device=logits.device)
        self._cache.last_tokens[self._indices(cells)] = tokens.clamp(min=0)
        return tokens

    def score(self, logits: Tensor, tokens: Tensor, rows: Ints, top: int) -> Scores:
        wanted = self._indices(rows)
        return Scores(*score_rows(logits[wanted], tokens[wanted], top))

    def _indices(self, values: Ints) -> Tensor:
        return torch.from_numpy(values).to(self.setup.device, torch.int64)

    def _linear(self, x: Tensor, matrix: Linear) -> Tensor:
        weight, bias, gated, scales = matrix
        x = round_inputs(x.float(), scales) if scales and weight.dtype == FP8 else x.float()
        y = functional.linear(
            x, scales.widen(weight) if scales else weight.float(), bias if bias is None else bias.float()
        )
        if not gated:
            return y
        gate, up = y.chunk(2, dim=1)
        return ACTIVATIONS[self.setup.spec.activation](gate) * up

    def _norm(self, x: Tensor, weight: Tensor | None) -> Tensor:
        if weight is None:
            return x.float()
        return functional.rms_norm(x.float(), weight.shape, weight, self.setup.spec.norm_eps)

    def _cache_scales(self, layer: CachedLayer) -> Tensor:
        scales = (layer.key_scale, layer.value_scale) if self.setup.fp8_cache else (1.0, 1.0)
        return torch.tensor(scales, device=self.setup.device)[:, None, None]

    def _heads(self, qkv: Tensor) -> tuple[Tensor, ...]:
        spec = self.setup.spec
        heads = qkv[: self._rows].unflatten(1, (-1, spec.head_dim))
        return tuple(heads.split([spec.heads, spec.kv_heads, spec.kv_heads], dim=1))

    def _locate(self, layer: CachedLayer, slots: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        size = self.setup.tokens_per_block
        return self._cache.page_table[layer.group, slots, positions // size].long(), positions % size
