"""The ops as Triton launches, captured in one CUDA graph for each bucket of step sizes."""

from bisect import bisect_left
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
import triton
from numpy.typing import NDArray
from torch import Tensor

from ekiden.core.errors import StartupError
from ekiden.worker.kernels.cuda import attention, rotary
from ekiden.worker.kernels.cuda.attention_steps import PART_EXTRA
from ekiden.worker.kernels.cuda.attention_tiles import AttentionTile, attention_tiles
from ekiden.worker.kernels.cuda.dense import DenseOps
from ekiden.worker.kernels.cuda.head import Head
from ekiden.worker.kernels.cuda.launch import Launch, load_together
from ekiden.worker.kernels.cuda.matmul import Linear, absorb_rope_write
from ekiden.worker.kernels.cuda.pieces import Cutter, Width
from ekiden.worker.kernels.cuda.step import Needs, StepInputs, bucket_sizes
from ekiden.worker.kernels.ops import Batch, Cache, CachedLayer, Ints, QkNorm, Scores, Setup
from ekiden.worker.kernels.transfer import upload

# Narrow pieces that one processor runs side by side.
PIECES_PER_PROCESSOR = 2
JOINED_HEADS = 4
# A kernel with no work costs a microsecond or two. Small steps are captured without those as well.
MOST_ROWS_WITH_VARIANTS = 128


class CudaBackend(DenseOps):
    max_logit_rows = 512

    def __init__(self, setup: Setup) -> None:
        self.asynchronous = setup.device.type == "cuda"
        if not (self.asynchronous or triton.knobs.runtime.interpret):
            raise StartupError("the cuda kernels need a GPU, or TRITON_INTERPRET=1")
        if self.asynchronous and torch.cuda.get_device_capability(setup.device) < (8, 0):
            raise StartupError("the cuda kernels need compute capability 8.0 or later; try kernels: reference")
        super().__init__(setup)
        spec = setup.spec
        padded_dim, group = triton.next_power_of_2(spec.head_dim), spec.heads // spec.kv_heads
        self._narrow, self._wide = attention_tiles(self._gpu, group, padded_dim, setup.dtype.itemsize)
        parallel = max(self._gpu.processors // spec.kv_heads, 1)
        narrow = Width(self._narrow.lines // group, PIECES_PER_PROCESSOR * parallel, short=4)
        self.cutter = Cutter(setup, narrow, Width(self._wide.lines // group, parallel, short=8))
        self._sizes = bucket_sizes(setup.max_rows)
        self._inputs = [StepInputs(setup, self.cutter, size) for size in self._sizes]
        part_shape = (spec.heads, padded_dim + PART_EXTRA.value)
        self._parts = torch.empty(self.cutter.max_parts, *part_shape, device=setup.device)
        bounds = self.cutter.bounds
        self._segment_ends = upload(np.append(bounds[1:].repeat(np.diff(bounds)), bounds[-1]), setup.device)
        self._heads: dict[str, Any] = {"HEADS": spec.heads, "KV_HEADS": spec.kv_heads, "DIM": spec.head_dim}
        self._heads["PADDED_DIM"] = padded_dim
        self._head = Head(setup, self._gpu, min(self.max_logit_rows, setup.max_rows))

    def record(self, forward: Callable[[], None], cache: Cache, head: Linear) -> None:
        self._cache, self._head_matrix = cache, head
        self._paging: dict[str, Any] = {
            "PAGE": self.setup.tokens_per_block,
            "PAGE_STRIDE": cache.arena.stride(0),
            "TABLE_WIDTH": cache.page_table.stride(1),
        }
        steps = []
        for inputs in self._inputs:
            self._step, self._launches = inputs, list[tuple[Needs, Launch]]()
            forward()
            steps.append(self._launches)
        if self.asynchronous:
            ends = self._head.every_launch(head, cache.last_tokens)
            load_together([launch for step in steps for _, launch in step] + ends, self.setup.threads)
        self._replays = [self._variants(size, step) for size, step in zip(self._sizes, steps, strict=True)]

    def note_pages(self, groups: Ints, slots: Ints, blocks: Ints, pages: Ints) -> None:
        self.cutter.note_pages(slots, blocks, pages)

    def replay(self, batch: Batch) -> None:
        bucket = bisect_left(self._sizes, len(batch.tokens))
        self._replays[bucket][self._inputs[bucket].fill(batch)]()

    def rope_write(self, qkv: Tensor, rotations: Tensor, norm: QkNorm | None, layer: CachedLayer) -> None:
        step, spec, head_tile = self._step, self.setup.spec, 16
        tables = (
            step.positions,
            step.slots,
            self._cache.page_table[layer.group],
            self._cache.arena[0, layer.in_page],
            rotations,
        )
        sizes = {"HEADS": spec.heads, "KV_HEADS": spec.kv_heads, **self._paging}
        # A norm's sum must be taken by one kernel in every bucket.
        if norm or not absorb_rope_write(self._launches[-1][1], qkv, tables, spec.head_dim, **sizes):
            self._add(
                rotary.rope_write, (step.size, triton.cdiv(spec.qkv_size, spec.head_dim * head_tile)),
                step.rows, tables, qkv, *(norm or (None, None)), spec.norm_eps,
                HEAD_TILE=head_tile, **self._heads, **self._paging,
            )  # fmt: skip

    def attention(self, qkv: Tensor, layer: CachedLayer, out: Tensor) -> None:
        step, spec, cutter = self._step, self.setup.spec, self.cutter
        inputs, sequences = (self._cache.arena[0, layer.in_page], qkv, out), min(step.size, self.setup.max_sequences)
        if min(step.size, cutter.wide.tokens) > cutter.narrow.tokens:
            pieces = max(cutter.wide.parallel, 2 * step.size // cutter.wide.tokens)
            self._attend(Needs.WIDE, self._wide, pieces, step.wide_span, *inputs)
        self._attend(Needs.NARROW, self._narrow, max(cutter.narrow.parallel, sequences), step.narrow_span, *inputs)
        # Without a register count to aim for, the assembler would wait for each of the join's loads in turn.
        self._add(
            attention.join, (triton.cdiv(spec.heads, JOINED_HEADS), min(step.size, self._gpu.processors)),
            step.join_span, step.work, self._parts, out, level=Needs.JOIN,
            HEADS=spec.heads, DIM=spec.head_dim, PADDED_DIM=self._heads["PADDED_DIM"], LINES=JOINED_HEADS, maxnreg=128,
        )  # fmt: skip

    def logits(self, hidden: Tensor, rows: Ints) -> Tensor:
        return self._head.logits(hidden, rows, self._head_matrix)

    def sample(self, logits: Tensor, draws: NDArray[np.void], cells: Ints) -> Tensor:
        return self._head.sample(logits, draws, cells, self._cache.last_tokens)

    def score(self, logits: Tensor, tokens: Tensor, rows: Ints, top: int) -> Scores:
        return self._head.score(logits, tokens, rows, top)

    def _variants(self, size: int, step: list[tuple[Needs, Launch]]) -> list[Callable[[], None]]:
        """A replay of the step for each level of `Needs`."""
        prepare = _capture if self.asynchronous else partial(partial, _run)
        if size > MOST_ROWS_WITH_VARIANTS:
            return [prepare([launch for _, launch in step])] * len(Needs)
        return [prepare([launch for level, launch in step if level <= needs]) for needs in Needs]

    def _attend(
        self, level: Needs, tile: AttentionTile, pieces: int, span: Tensor, pages: Tensor, qkv: Tensor, out: Tensor
    ) -> None:
        """Programs loop over their work, so the grid need not cover more than the usual number of `pieces`."""
        args = (span, self._step.work, self._segment_ends, self._cache.page_table[0], pages, qkv, out, self._parts)
        options = {**self._heads, **self._paging, "num_warps": tile.warps, "level": level}
        grid = (pieces * self.setup.spec.kv_heads,)
        self._add(attention.attend, grid, *args, LINES=tile.lines, num_stages=tile.stages, **options)


def _run(launches: list[Launch]) -> None:
    for launch in launches:
        launch()


def _capture(launches: list[Launch]) -> Callable[[], None]:
    # Not `torch.cuda.graph`, which collects garbage and empties the allocator's cache on every entry.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        _run(launches)
        graph.capture_end()
    graph.replay()  # the first replay uploads the graph; with no rows it computes nothing
    return graph.replay
