"""The ops that read no page, as launches of the step that is being recorded."""

from typing import Any

import torch
import triton
from torch import Tensor

from ekiden.core.errors import StartupError
from ekiden.worker.kernels.cuda import fusion, rowwise
from ekiden.worker.kernels.cuda.fp8 import Rounded, WeightScales, whole_blocks
from ekiden.worker.kernels.cuda.launch import Gpu, Launch
from ekiden.worker.kernels.cuda.matmul import Linear, multiply
from ekiden.worker.kernels.cuda.step import Needs, Part, StepInputs
from ekiden.worker.kernels.ops import FP8, SCALE_BLOCK, Backend, Cache, Scales, Setup


class DenseOps(Backend[Linear]):
    _cache: Cache
    _step: StepInputs
    _launches: Part

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._gpu = Gpu.of(setup.device)
        self._rooms: dict[tuple[object, ...], Rounded] = {}

    def pack(
        self, weight: Tensor, bias: Tensor | None = None, gated: bool = False, scales: Scales | None = None
    ) -> Linear:
        def arranged(rows: Tensor) -> Tensor:
            # With gate and up side by side, every tile holds both halves of its outputs.
            return torch.stack(rows.chunk(2, -2), dim=-2).flatten(-3, -2) if gated else rows

        if scales and weight.dtype != FP8:
            raise StartupError(f"the cuda kernels take no {str(weight.dtype).removeprefix('torch.')} weights; try fp8")
        if scales and not self._gpu.fp8:
            weight, scales = scales.widen(weight).to(self.setup.dtype), None
        gate = self.setup.spec.activation if gated else None
        weight, bias = arranged(weight), None if bias is None else arranged(bias[:, None])[:, 0]
        if scales is None:
            return Linear(weight, bias, gate, None)
        weight, factors = whole_blocks(weight), WeightScales.of(scales._replace(weight=arranged(scales.weight)))
        if weight.ndim == 2:
            self._room(weight, factors)  # now, before the cache takes what memory is left
        return Linear(weight, bias, gate, factors)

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
        if delta is not None and delta_weight is None and fusion.absorb_addition(self._launches, delta, residual):
            delta = None
        eps = self.setup.spec.norm_eps
        self._rowwise(rowwise.add_norm, residual, delta, delta_weight, weight, out, None, EPS=eps, STRIDE=out.stride(0))

    def matmul(self, x: Tensor, matrix: Linear, out: Tensor) -> None:
        step = self._step
        inputs = self._rounded(x, matrix.weight, matrix.scales) if matrix.scales else x
        self._launches.append((Needs.NARROW, multiply(self._gpu, step.counts.rows, step.size, inputs, matrix, out)))

    def _room(self, weight: Tensor, scales: WeightScales) -> Rounded:
        """Products of one kind take turns with one buffer for their rounded inputs."""
        kind = weight.shape[-1], scales.scaling, scales.fixed is None
        if kind not in self._rooms:
            self._rooms[kind] = Rounded.room(self.setup.max_rows, weight, scales)
        return self._rooms[kind]

    def _rounded(self, x: Tensor, weight: Tensor, scales: WeightScales, keep: bool = False) -> Rounded:
        """`x` in FP8, good until the next call. Without `keep`, `x` itself may never be stored."""
        step, rounded = self._step, self._room(weight, scales)
        if not fusion.absorb_rounding(self._launches, x, rounded, scales, keep):
            self._launches.append(
                (Needs.NARROW, rowwise.rounding(self._gpu, step.counts.rows, step.size, x, rounded, scales))
            )
        return rounded

    def _add(self, kernel: Any, grid: tuple[int, ...], *args: Any, level: Needs = Needs.NARROW, **options: Any) -> None:
        self._launches.append((level, Launch(self._gpu, kernel, grid, *args, **options)))

    def _rowwise(self, kernel: Any, *args: Any, **options: Any) -> None:
        width = self.setup.spec.hidden_size
        padded = max(triton.next_power_of_2(width), SCALE_BLOCK)  # rounded inputs come in whole blocks
        options |= {"WIDTH": width, "PADDED": padded, "num_warps": min(max(padded // 512, 1), 16)}
        self._add(kernel, (self._step.size,), self._step.counts.rows, *args, **options)
