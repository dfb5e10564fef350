"""The ops that write and read pages, as launches of the step that is being recorded."""

import math
from typing import Any

import numpy as np
import torch
import triton
from torch import Tensor

from ekiden.core.errors import StartupError
from ekiden.worker.kernels.cuda import attention, rotary
from ekiden.worker.kernels.cuda.attention_steps import PART_EXTRA
from ekiden.worker.kernels.cuda.attention_tiles import AttentionTile, crowded_tile, narrow_tile, wide_tile
from ekiden.worker.kernels.cuda.dense import DenseOps
from ekiden.worker.kernels.cuda.fp8 import NO_TARGET
from ekiden.worker.kernels.cuda.fusion import absorb_rope_write
from ekiden.worker.kernels.cuda.hopper.attention import attend_wide
from ekiden.worker.kernels.cuda.pieces import Cutter, Width
from ekiden.worker.kernels.cuda.step import Needs, StepInputs
from ekiden.worker.kernels.ops import CachedLayer, Ints, QkNorm, Setup
from ekiden.worker.kernels.transfer import upload

JOINED_HEADS = 4
# Against a tile of Hopper's wide kernel, on a processor that has the memory bus to itself.
NARROW_TILE_COST = 0.3


class PagedOps(DenseOps):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        if setup.fp8_cache and not self._gpu.fp8:
            raise StartupError("an FP8 KV cache needs compute capability 8.9 or later")
        spec = setup.spec
        # Each of an FP8 cache's two strands needs the 16 columns of a matrix instruction.
        self._padded_dim = max(triton.next_power_of_2(spec.head_dim), 32 if setup.fp8_cache else 16)
        self._group = spec.heads // spec.kv_heads
        self._narrow = narrow_tile(self._group, self._padded_dim, setup.dtype, setup.fp8_cache)
        self._windows, narrow = setup.layout.windows, self._width(self._narrow, short=4)
        self.cutters = {window: Cutter(setup, window, narrow) for window in dict.fromkeys(self._windows)}
        self._segment_ends = {
            window: upload(np.append(cutter.bounds[1:].repeat(np.diff(cutter.bounds)), cutter.bounds[-1]), setup.device)
            for window, cutter in self.cutters.items()
        }
        parts = max(cutter.max_parts for cutter in self.cutters.values())
        self._parts = torch.empty(parts, spec.heads, self._padded_dim + PART_EXTRA.value, device=setup.device)

    def note_pages(self, groups: Ints, slots: Ints, blocks: Ints, pages: Ints) -> None:
        for window, cutter in self.cutters.items():
            own = groups == self._windows.index(window) if len(self._windows) > 1 else slice(None)
            cutter.note_pages(slots[own], blocks[own], pages[own])

    def rope_write(self, qkv: Tensor, rotations: Tensor, norm: QkNorm | None, layer: CachedLayer) -> None:
        step, spec, head_tile = self._step, self.setup.spec, 16
        tables: tuple[Any, ...] = (step.positions, step.slots, *self._pages(layer), rotations, *self._scales(layer))
        # A norm's sum must be taken by one kernel in every bucket.
        if norm or not absorb_rope_write(self._launches, qkv, tables, spec.head_dim, **self._paging()):
            self._add(
                rotary.rope_write, (step.size, triton.cdiv(spec.qkv_size, spec.head_dim * head_tile)),
                step.counts.rows, tables, qkv, *(norm or (None, None)), spec.norm_eps,
                HEAD_TILE=head_tile, **self._dims(), **self._paging(),
            )  # fmt: skip

    def attention(self, qkv: Tensor, layer: CachedLayer, out: Tensor) -> None:
        step, spec, wide = self._step, self.setup.spec, self._wide(self._step.size)
        spans, sequences = step.spans[layer.window], min(step.size, self.setup.max_sequences)
        if min(step.size, step.wide.tokens) > self.cutters[layer.window].narrow.tokens:
            self._attend(Needs.WIDE, wide, 0, spans.wide, qkv, layer, out)
        self._attend(Needs.NARROW, crowded_tile(self._narrow, step.size), sequences, spans.narrow, qkv, layer, out)
        # Without a register count to aim for, the assembler would wait for each of the join's loads in turn.
        self._add(
            attention.join, (triton.cdiv(spec.heads, JOINED_HEADS), min(step.size, self._gpu.processors)),
            spans.joins, step.work, self._parts, self._scales(layer)[1], out, NO_TARGET, level=Needs.JOIN,
            HEADS=spec.heads, LINES=JOINED_HEADS, maxnreg=128, **self._dims(),
        )  # fmt: skip

    def _attend(
        self, level: Needs, tile: AttentionTile, pieces: int, span: Tensor, qkv: Tensor, layer: CachedLayer, out: Tensor
    ) -> None:
        """Programs loop over their work. There are enough to fill the GPU, and at least one for each of `pieces`."""
        spec, (key_scale, value_scale) = self.setup.spec, self._scales(layer)
        if tile.specialized:
            kernel, options = attend_wide, {"STAGES": tile.stages}
        else:
            kernel, options = (
                attention.attend,
                {"LINES": tile.lines, "COLUMNS": tile.columns, "num_stages": tile.stages},
            )
        self._add(
            kernel, (max(pieces * spec.kv_heads, self._programs(tile)), self._slices(tile)),
            span, self._step.work, self._segment_ends[layer.window], *self._pages(layer), qkv,
            math.log2(math.e) * spec.attention_scale * key_scale, self._parts, value_scale, out, NO_TARGET, level=level,
            WINDOWED=layer.window is not None, FIRST_KEY=layer.first_key, num_warps=tile.warps, maxnreg=tile.registers,
            **options, **self._dims(), **self._paging(),
        )  # fmt: skip

    def _step_inputs(self, size: int) -> StepInputs:
        return StepInputs(self.setup, list(self.cutters.values()), self._width(self._wide(size), short=8), size)

    def _wide(self, rows: int) -> AttentionTile:
        return wide_tile(self._gpu, self._narrow, self.setup.dtype, self.setup.fp8_cache, rows)

    def _width(self, tile: AttentionTile, short: int) -> Width:
        parallel = max(self._programs(tile) // self.setup.spec.kv_heads, 1)
        return Width(tile.lines // self._group, parallel, short, NARROW_TILE_COST if tile.specialized else 0)

    def _slices(self, tile: AttentionTile) -> int:
        return int(triton.cdiv(self.setup.spec.head_dim, tile.columns))

    def _programs(self, tile: AttentionTile) -> int:
        """For each slice of a head, to fill the GPU."""
        return tile.side_by_side * self._gpu.processors // self._slices(tile)

    def _pages(self, layer: CachedLayer) -> tuple[Tensor, Tensor]:
        """The layer's page table, and its part of the first page."""
        return self._cache.page_table[layer.group], self._cache.arena[0, layer.in_page]

    def _scales(self, layer: CachedLayer) -> tuple[float, float]:
        return (float(layer.key_scale), float(layer.value_scale)) if self.setup.fp8_cache else (1.0, 1.0)

    def _dims(self) -> dict[str, Any]:
        return {"DIM": self.setup.spec.head_dim, "PADDED_DIM": self._padded_dim}

    def _paging(self) -> dict[str, Any]:
        return {
            "HEADS": self.setup.spec.heads,
            "KV_HEADS": self.setup.spec.kv_heads,
            "PAGE": self.setup.tokens_per_block,
            "PAGE_STRIDE": self._cache.arena.stride(0),
            "TABLE_WIDTH": self._cache.page_table.stride(1),
        }
