"""The ops as Triton launches, captured in one CUDA graph for each bucket of step sizes."""

from bisect import bisect_left
from collections.abc import Callable
from itertools import chain
from typing import Any

import numpy as np
import torch
import triton
from numpy.typing import NDArray
from torch import Tensor

from ekiden.core.errors import StartupError
from ekiden.worker.kernels.cuda import attention, rowwise
from ekiden.worker.kernels.cuda.head import Head
from ekiden.worker.kernels.cuda.launch import Gpu, Launch, compile_together
from ekiden.worker.kernels.cuda.matmul import Linear, multiply
from ekiden.worker.kernels.cuda.pieces import Cutter
from ekiden.worker.kernels.cuda.step import StepInputs, bucket_sizes
from ekiden.worker.kernels.cuda.tiles import attention_tiles
from ekiden.worker.kernels.ops import Backend, Batch, Cache, Ints, QkNorm, Scores, Setup

# Narrow pieces that one processor runs side by side.
PIECES_PER_PROCESSOR = 2


class CudaBackend(Backend[Linear]):
    max_logit_rows = 512

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.asynchronous = setup.device.type == "cuda"
        if not (self.asynchronous or triton.knobs.runtime.interpret):
            raise StartupError("the cuda kernels need a GPU, or TRITON_INTERPRET=1")
        if self.asynchronous and torch.cuda.get_device_capability(setup.device) < (8, 0):
            raise StartupError("the cuda kernels need compute capability 8.0 or later; try kernels: reference")
        spec = setup.spec
        self._gpu = Gpu.of(setup.device)
        padded_dim, group = triton.next_power_of_2(spec.head_dim), spec.heads // spec.kv_heads
        self._narrow, self._wide = attention_tiles(self._gpu, group, padded_dim, setup.dtype.itemsize)
        parallel = triton.cdiv(PIECES_PER_PROCESSOR * self._gpu.processors, spec.kv_heads)
        self._cutter = Cutter(setup.max_positions, self._narrow.lines // group, self._wide.lines // group, parallel)
        self._sizes = bucket_sizes(setup.max_rows)
        self._inputs = [StepInputs(setup, self._cutter, size) for size in self._sizes]
        part_shape = (spec.kv_heads, self._narrow.lines, padded_dim + attention.PART_EXTRA.value)
        self._parts = torch.empty(self._cutter.max_parts, *part_shape, device=setup.device)
        self._segment_ends = torch.zeros(int(self._cutter.bounds[-1]), dtype=torch.int32, device=setup.device)
        self._segment_ends[self._cutter.bounds[1:] - 1] = 1
        self._heads = {"HEADS": spec.heads, "KV_HEADS": spec.kv_heads, "DIM": spec.head_dim, "PADDED_DIM": padded_dim}
        self._head = Head(setup, self._gpu, min(self.max_logit_rows, setup.max_rows))

    def pack(self, weight: Tensor, bias: Tensor | None = None, gated: bool = False) -> Linear:
        def arranged(rows: Tensor) -> Tensor:
            # With gate and up side by side, every tile holds both halves of its outputs.
            return torch.stack(rows.chunk(2), dim=1).flatten(0, 1) if gated else rows

        return Linear(arranged(weight), None if bias is None else arranged(bias), gated)

    def record(self, forward: Callable[[], None], cache: Cache) -> None:
        self._cache = cache
        self._paging = {
            "PAGE": self.setup.tokens_per_block,
            "PAGE_STRIDE": cache.arena.stride(0),
            "TABLE_WIDTH": cache.page_table.stride(0),
        }
        steps: list[list[Launch]] = []
        for inputs in self._inputs:
            self._step, self._launches = inputs, list[Launch]()
            forward()
            steps.append(self._launches)
        if self.asynchronous:
            head = self._head.every_launch(self.head_matrix, cache.last_tokens)
            compile_together(chain(*steps, head), self.setup.threads)
            _run(head)
        self._replays = [_capture(step) if self.asynchronous else step for step in steps]

    def replay(self, batch: Batch) -> None:
        bucket = bisect_left(self._sizes, len(batch.tokens))
        self._inputs[bucket].fill(batch)
        _run(self._replays[bucket])

    def embed(self, table: Linear, out: Tensor) -> None:
        step = self._step
        self._rowwise(rowwise.embed, step.tokens, step.slots, self._cache.last_tokens, table.weight, out)

    def add_norm(self, residual: Tensor, delta: Tensor | None, weight: Tensor, out: Tensor) -> None:
        self._rowwise(rowwise.add_norm, residual, delta, weight, out, self.setup.spec.norm_eps)

    def matmul(self, x: Tensor, matrix: Linear, out: Tensor) -> None:
        self._launches.append(multiply(self._gpu, self._step.rows, self._step.size, x, matrix, out))

    def rope_write(self, qkv: Tensor, rotations: Tensor, norm: QkNorm | None, layer: int) -> None:
        step, spec, head_tile = self._step, self.setup.spec, 16
        self._add(
            rowwise.rope_write, (step.size, triton.cdiv(spec.qkv_size, spec.head_dim * head_tile)),
            step.rows, step.positions, step.slots, self._cache.page_table, self._cache.arena[0, layer],
            qkv, rotations, *(norm or (None, None)), spec.norm_eps, HEAD_TILE=head_tile, **self._heads, **self._paging,
        )  # fmt: skip

    def attention(self, qkv: Tensor, layer: int, out: Tensor) -> None:
        step, kv_heads = self._step, self.setup.spec.kv_heads
        inputs = (self._segment_ends, self._cache.page_table, self._cache.arena[0, layer], qkv, out)
        # Programs loop over the pieces, so a grid need not cover the worst case.
        if step.uses_wide:
            programs = min(step.max_wide, 2 * triton.cdiv(step.size, self._cutter.wide_tokens))
            self._add(
                attention.attend, (programs * kv_heads,), step.wide_count, step.wide, *inputs, None,
                **self._wide.options, **self._heads, **self._paging,
            )  # fmt: skip
        self._add(
            attention.attend, (max(step.max_narrow, self._cutter.parallel) * kv_heads,),
            step.narrow_count, step.narrow, *inputs, self._parts, **self._narrow.options, **self._heads, **self._paging,
        )  # fmt: skip
        self._add(
            attention.join, (min(step.max_narrow, self._cutter.max_joins), kv_heads),
            step.join_count, step.joins, self._parts, out, LINES=self._narrow.lines, **self._heads,
        )  # fmt: skip

    def logits(self, hidden: Tensor, rows: Ints, head: Linear) -> Tensor:
        return self._head.logits(hidden, rows, head)

    def sample(self, logits: Tensor, draws: NDArray[np.void], slots: Ints) -> Tensor:
        return self._head.sample(logits, draws, slots, self._cache.last_tokens)

    def score(self, logits: Tensor, tokens: Tensor, rows: Ints, top: int) -> Scores:
        return self._head.score(logits, tokens, rows, top)

    def _add(self, kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
        self._launches.append(Launch(self._gpu, kernel, grid, *args, **options))

    def _rowwise(self, kernel: Any, *args: Any) -> None:
        width = self.setup.spec.hidden_size
        padded = triton.next_power_of_2(width)
        warps = min(max(padded // 512, 1), 16)
        self._add(kernel, (self._step.size,), self._step.rows, *args, WIDTH=width, PADDED=padded, num_warps=warps)


def _run(launches: list[Any]) -> None:
    for launch in launches:
        launch()


def _capture(launches: list[Launch]) -> list[Callable[[], None]]:
    _run(launches)  # loads the kernels; with no rows they compute nothing
    # Not `torch.cuda.graph`, which collects garbage and empties the allocator's cache on every entry.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        _run(launches)
        graph.capture_end()
    graph.replay()  # the first replay uploads the graph
    return [graph.replay]
