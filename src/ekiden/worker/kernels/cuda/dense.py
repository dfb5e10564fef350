"""The ops that read no page, as launches of the step that is being recorded."""

from typing import Any

import torch
import triton
from torch import Tensor

from ekiden.worker.kernels.cuda import rowwise
from ekiden.worker.kernels.cuda.launch import Gpu, Launch
from ekiden.worker.kernels.cuda.matmul import Linear, multiply
from ekiden.worker.kernels.cuda.step import Needs, StepInputs
from ekiden.worker.kernels.ops import Backend, Cache, Scales, Setup


class DenseOps(Backend[Linear]):
    _cache: Cache
    _step: StepInputs
    _launches: list[tuple[Needs, Launch]]

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._gpu = Gpu.of(setup.device)

    def pack(
        self, weight: Tensor, bias: Tensor | None = None, gated: bool = False, scales: Scales | None = None
    ) -> Linear:
        def arranged(rows: Tensor) -> Tensor:
            # With gate and up side by side, every tile holds both halves of its outputs.
            return torch.stack(rows.chunk(2, -2), dim=-2).flatten(-3, -2) if gated else rows

        scales = scales and scales._replace(weight=arranged(scales.weight))
        gate = self.setup.spec.activation if gated else None
        return Linear(arranged(weight), None if bias is None else arranged(bias[:, None])[:, 0], gate, scales)

    def embed(self, table: Linear, out: Tensor) -> None:
        scale = torch.tensor(self.setup.spec.embedding_scale, dtype=out.dtype).item()
        self._rowwise(rowwise.embed, self._step.tokens, self._cache.last_tokens, table.weight, out, SCALE=scale)

    def add_norm(
        self,
        residual: Tensor,
        delta: Tensor | None,
        weight: Tensor | None,
        out: Tensor,
        delta_weight: Tensor | None = None,
    ) -> None:
        eps = self.setup.spec.norm_eps
        self._rowwise(rowwise.add_norm, residual, delta, delta_weight, weight, out, EPS=eps, STRIDE=out.stride(0))

    def matmul(self, x: Tensor, matrix: Linear, out: Tensor) -> None:
        self._launches.append((Needs.NARROW, multiply(self._gpu, self._step.rows, self._step.size, x, matrix, out)))

    def _add(self, kernel: Any, grid: tuple[int, ...], *args: Any, level: Needs = Needs.NARROW, **options: Any) -> None:
        self._launches.append((level, Launch(self._gpu, kernel, grid, *args, **options)))

    def _rowwise(self, kernel: Any, *args: Any, **options: Any) -> None:
        width = self.setup.spec.hidden_size
        padded = triton.next_power_of_2(width)
        options |= {"WIDTH": width, "PADDED": padded, "num_warps": min(max(padded // 512, 1), 16)}
        self._add(kernel, (self._step.size,), self._step.rows, *args, **options)
