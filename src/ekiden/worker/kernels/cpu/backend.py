"""The ops as entries of a program, which a team of threads runs in one call that holds no GIL."""

from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ekiden.worker.kernels.cpu import program
from ekiden.worker.kernels.cpu.library import kernel_address
from ekiden.worker.kernels.cpu.packing import HugePages, Packed, pack
from ekiden.worker.kernels.cpu.program import Entry
from ekiden.worker.kernels.cpu.team import Program, Team
from ekiden.worker.kernels.ops import DRAW, Backend, Batch, Cache, CachedLayer, Ints, QkNorm, Scales, Scores, Setup

# Rows in a task of the ops that take one row at a time.
_TASK_ROWS = 4
# A block of a matmul's input stays in the L2 cache while the weights stream by.
_BLOCK_BYTES = 384 << 10
_MIN_BLOCK_ROWS = 64
# About how many query heads, over all rows of a span, share one reading of the keys and values.
_SPAN_LINES = 96
# With fewer tasks of attention than this for each thread, histories are cut, into at most that many shares in all.
_EVEN_TASKS, _MAX_SHARES = 4, 1024
_ACTIVATIONS = {"silu": program.SILU, "gelu_tanh": program.GELU_TANH}


class _Sorting(NamedTuple):
    """The addresses of what `program.Sort` leaves for the experts' matmuls."""

    blocks: int
    place_count: int
    block_count: int


_UNSORTED = _Sorting(0, 0, 0)


class CpuBackend(Backend[Packed]):
    def __init__(self, setup: Setup, team: Team | None = None) -> None:
        super().__init__(setup)
        spec, threads = setup.spec, setup.threads
        self._dtype, self._cache_dtype = _name(setup.dtype), _name(setup.cache_dtype)
        self._memory = HugePages()
        # Room that all layers share, by its purpose and shape.
        self._scratch = cache(partial(_reserve, self._memory))
        # Programs hold bare addresses, so whatever they point to is kept here.
        self._kept: list[Tensor] = []
        self._recorded: list[Entry] = []  # since the last cut
        self._parts: list[Program] = []

        capacity = max(setup.max_rows, setup.max_sequences, self.max_logit_rows) + 1
        self._tokens, self._positions, self._slots, self._spans, self._chosen = np.empty((5, capacity), np.int32)
        # The rows that go on after `keep_wanted`; their number, and that again if some are dropped or else 0.
        self._wanted, (self._wanted_count, self._moved_count) = np.empty(capacity, np.int32), np.zeros((2, 1), np.int64)
        self._drops_rows = False
        self._draws = np.empty(capacity, DRAW)
        self._chosen_address, self._draws_address = self._chosen.ctypes.data, self._draws.ctypes.data

        group = spec.heads // spec.kv_heads
        self._span_rows = _power_of_two(max(_SPAN_LINES // group, 1))
        lines = self._span_rows * group
        self._queries = torch.empty(threads, lines, spec.head_dim, dtype=torch.float32)
        self._states = torch.empty(threads, 2, lines, spec.head_dim + program.STATE_EXTRA, dtype=torch.float32)
        self._shares = torch.empty(_MAX_SHARES, spec.heads, self._states.shape[-1], dtype=torch.float32)
        # Of this step: the cuts of each history, the blocks of `Attention` and the rows of `Join`.
        self._cutting = np.zeros(3, np.int64)
        self._widened = torch.empty(threads, 2, program.SEGMENT, spec.head_dim, dtype=setup.dtype)
        self._heaps = torch.empty(threads, spec.vocab_size, dtype=torch.int32)

        self._gathered = torch.empty(self.max_logit_rows, spec.hidden_size, dtype=setup.dtype)
        logits = self._memory.zeros(self.max_logit_rows, spec.vocab_size, dtype=torch.float32)
        self._logits = [logits[:rows] for rows in range(self.max_logit_rows + 1)]
        self._row_program = Program(bytes(program.ENTRY_BYTES))
        self._team = team or Team(threads)
        self._rows = self._team.rows  # where the ops that are being recorded will find the number of their rows

    def beside(self, setup: Setup) -> "CpuBackend":
        return CpuBackend(setup._replace(threads=self._team.members), self._team)

    def close(self) -> None:
        self._team.close()

    def progress(self) -> int:
        return self._team.progress()

    def buffer(self, width: int) -> Tensor:
        return self._memory.zeros(self.setup.max_rows, width, dtype=self.setup.dtype)

    def pack(
        self, weight: Tensor, bias: Tensor | None = None, gated: bool = False, scales: Scales | None = None
    ) -> Packed:
        matrix = pack(weight, bias, gated, scales, self.setup.dtype, self._memory)
        strips, addresses, depth = matrix.strips, matrix.addresses, matrix.depth
        if strips.dtype != torch.bfloat16 or depth % program.QUAD:
            return matrix
        scratch = strips.new_empty(2 * program.PANEL * (depth + program.QUAD))
        op = program.Compress(strips.data_ptr(), addresses.data_ptr(), len(addresses) - 1, depth, scratch.data_ptr())
        self._run_by_row(op, 1)
        return matrix._replace(strips=self._memory.shorten(strips, int(addresses[-1] - addresses[0])))

    def record(self, forward: Callable[[], None], cache: Cache, head: Packed) -> None:
        self._cache, self._parts, self._kept, self._drops_rows = cache, [], [], False
        forward()
        self.cut()
        self._rows = self._team.rows
        product = self._product(self._gathered, head, self._logits[-1], self.max_logit_rows, unrounded=True)
        self._head_program = Program(bytes(program.ENTRY_BYTES), *program.encode_all(product))
        for op in (program.Gather, program.Mask, program.Sample, program.Score):
            kernel_address(op, self._dtype, self._dtype)

    def cut(self) -> None:
        self._parts.append(Program(*program.encode_all(self._recorded)))
        self._recorded = []

    def embed(self, table: Packed, out: Tensor) -> None:
        inputs = self._tokens.ctypes.data, self._keep(self._cache.last_tokens)
        scale = out.new_tensor(self.setup.spec.embedding_scale).item()
        self._add(program.Embed(*self._panels(table), *inputs, self._keep(out), table.depth, scale))

    def add_norm(
        self,
        residual: Tensor,
        delta: Tensor | None,
        weight: Tensor | None,
        out: Tensor,
        delta_weight: Tensor | None = None,
    ) -> None:
        tensors = map(self._keep, (residual, delta, delta_weight, weight, out))
        self._add(program.AddNorm._make((*tensors, out.stride(0), residual.shape[1], self.setup.spec.norm_eps)))

    def matmul(self, x: Tensor, matrix: Packed, out: Tensor) -> None:
        self._recorded += self._product(x, matrix, out, _block_rows(matrix))

    def rope_write(self, qkv: Tensor, rotations: Tensor, norm: QkNorm | None, layer: CachedLayer) -> None:
        keep, eps = self._keep, self.setup.spec.norm_eps
        query, key = norm or (None, None)
        op = program.RopeWrite(
            self._heads(qkv, layer), keep(rotations), keep(query), keep(key), eps, *self._scales(layer)
        )
        self._add(op, stored=self._cache_dtype)

    def attention(self, qkv: Tensor, layer: CachedLayer, out: Tensor) -> None:
        spec, (key_scale, value_scale) = self.setup.spec, self._scales(layer)
        rules = layer.first_key, spec.attention_scale * key_scale, value_scale
        scratch = self._widened.data_ptr(), self._queries.data_ptr(), self._states.data_ptr(), self._queries.shape[1]
        cuts, blocks, joined_rows = (self._cutting[index:].ctypes.data for index in range(3))
        shared, heads = (cuts, self._shares.data_ptr()), self._heads(qkv, layer)
        op = program.Attention(heads, self._spans.ctypes.data, self._keep(out), *rules, *scratch, *shared)
        self._recorded.append(self._entry(op, blocks, 1, spec.kv_heads, self._cache_dtype))
        self._add(program.Join(*shared, op.out, spec.heads, spec.head_dim, value_scale), joined_rows, block_rows=1)

    def keep_wanted(self, attended: Tensor, residual: Tensor) -> None:
        self._rows, self._drops_rows = self._wanted_count.ctypes.data, True
        for tensor in (attended, residual):
            # Rows only move up, so one task can move them in place.
            gather = program.Gather(self._keep(tensor), self._wanted.ctypes.data, tensor.data_ptr(), tensor.shape[1])
            self._add(gather, self._moved_count.ctypes.data, block_rows=len(tensor))

    def experts(self, x: Tensor, router: Packed, gate_up: Packed, down: Packed, out: Tensor) -> None:
        experts, (rows, width), dtype = self.setup.spec.experts, x.shape, self.setup.dtype
        assert experts is not None
        count, active, choices = experts.count, experts.active, rows * experts.active
        logits = self._scratch("router", torch.float32, rows, count)
        # The results take the place of the inputs.
        placed = self._scratch("placed", dtype, choices, width)
        gated = self._scratch("gated", dtype, choices, gate_up.width)
        weights = self._scratch("weights", torch.float32, choices).data_ptr()
        chosen, places, sources = (row.data_ptr() for row in self._scratch("choices", torch.int32, 3, choices))
        ends = self._scratch("ends", torch.int32, count).data_ptr()
        blocks = self._scratch("blocks", torch.int32, choices, 3).data_ptr()
        sorting = _Sorting(blocks, *(word.data_ptr() for word in self._scratch("counts", torch.int64, 2)))
        block_rows = min(_block_rows(gate_up), _block_rows(down))

        self._recorded += self._product(x, router, logits, _MIN_BLOCK_ROWS, unrounded=True)
        self._add(program.Choose(logits.data_ptr(), count, active, experts.normalize, chosen, weights))
        held, outputs = self.setup.held_experts, (places, sources, blocks, sorting.place_count)
        self._add(program.Sort(chosen, held.start, len(held), active, block_rows, ends, *outputs), block_rows=rows)
        self._add(program.Gather(x.data_ptr(), sources, placed.data_ptr(), width), rows=sorting.place_count)
        self._recorded += self._product(placed, gate_up, gated, 1, sorting=sorting)
        self._recorded += self._product(gated, down, placed, 1, sorting=sorting)
        self._add(program.Combine(placed.data_ptr(), places, weights, active, self._keep(out), width))

    def replay_parts(self, batch: Batch) -> Iterator[None]:
        rows, spans = len(batch.tokens), batch.starts
        self._tokens[:rows], self._positions[:rows], self._slots[:rows] = batch[:3]
        if rows >= len(spans):  # Some sequence has several rows.
            begins = np.append(batch.positions % self._span_rows == 0, True)
            begins[batch.starts] = True
            spans = np.flatnonzero(begins).astype(np.int32)
        self._spans[: len(spans)] = spans
        wanted = batch.wanted if self._drops_rows and batch.wanted is not None else ()
        self._wanted[: len(wanted)], self._moved_count[0], self._wanted_count[0] = (
            wanted,
            len(wanted),
            len(wanted) or rows,
        )
        cuts = self._cuts(batch, len(spans) - 1)
        self._cutting[:] = cuts, cuts * (len(spans) - 1), rows if cuts > 1 else 0
        for part in self._parts:
            self._team.run(part, rows, len(spans) - 1)
            yield

    def logits(self, hidden: Tensor, rows: Ints) -> Tensor:
        moved = self._moved_count[0]
        self._chosen[: len(rows)] = self._wanted[:moved].searchsorted(rows) if moved else rows
        gather = program.Gather(hidden.data_ptr(), self._chosen_address, self._gathered.data_ptr(), hidden.shape[1])
        self._head_program.rewrite(self._entry(gather).encode())
        self._team.run(self._head_program, len(rows))
        return self._logits[len(rows)]

    def mask(self, logits: Tensor, rows: Ints, allowed: Ints) -> None:
        self._chosen[: len(rows)], allowed = rows, np.ascontiguousarray(allowed)
        op = program.Mask(*_describe(logits), self._chosen_address, allowed.ctypes.data, allowed.shape[1])
        self._run_by_row(op, len(rows))

    def sample(self, logits: Tensor, draws: NDArray[np.void], cells: Ints) -> Tensor:
        rows = len(cells)
        tokens = torch.empty(rows, dtype=torch.int32)
        self._chosen[:rows], self._draws[:rows] = cells, draws
        outputs = self._cache.last_tokens.data_ptr(), tokens.data_ptr(), self._heaps.data_ptr()
        self._run_by_row(program.Sample(*_describe(logits), self._draws_address, self._chosen_address, *outputs), rows)
        return tokens

    def score(self, logits: Tensor, tokens: Tensor, rows: Ints, top: int) -> Scores:
        shape = len(rows), 1 + top
        scores = Scores(torch.empty(shape, dtype=torch.float32), torch.empty(shape, dtype=torch.int32))
        tokens = tokens.int().contiguous()
        self._chosen[: len(rows)] = rows
        outputs = scores.logprobs.data_ptr(), scores.ids.data_ptr()
        op = program.Score(*_describe(logits), tokens.data_ptr(), self._chosen_address, top, *outputs)
        self._run_by_row(op, len(rows))
        return scores

    def _cuts(self, batch: Batch, spans: int) -> int:
        if not 0 < spans * self.setup.spec.kv_heads < _EVEN_TASKS * self._team.members:
            return 1
        stretches = int(batch.positions.max()) // program.STRETCH + 1
        return stretches if stretches * len(batch.positions) <= _MAX_SHARES else 1

    def _run_by_row(self, op: program.Op, rows: int) -> None:
        self._row_program.rewrite(self._entry(op, block_rows=1).encode())
        self._team.run(self._row_program, rows)

    def _entry(
        self, op: program.Op, rows: int = 0, block_rows: int = _TASK_ROWS, parts: int = 1, stored: str | None = None
    ) -> Entry:
        """`rows` is the address of their number, if they are not the step's."""
        record: type = type(op)
        kernel = kernel_address(record, self._dtype, stored or self._dtype)
        return Entry(op, kernel, rows or self._rows, block_rows, parts)

    def _add(self, op: program.Op, rows: int = 0, block_rows: int = _TASK_ROWS, stored: str | None = None) -> None:
        self._recorded.append(self._entry(op, rows, block_rows, stored=stored))

    def _product(
        self,
        x: Tensor,
        matrix: Packed,
        out: Tensor,
        block_rows: int,
        unrounded: bool = False,
        sorting: _Sorting = _UNSORTED,
    ) -> list[Entry]:
        """A matmul, after rounding its inputs if the weights are int8."""
        keep, stored, entries = self._keep, _name(matrix.strips.dtype), []
        if matrix.scales is not None:
            rounded = self._scratch("rounded", torch.int16, len(x), program.rounded_stride(matrix.depth))
            quantize = program.Quantize(keep(x), rounded.data_ptr(), x.shape[1])
            entries.append(self._entry(quantize, sorting.place_count, stored=stored))
            x = rounded
        panels, expanded = self._panels(matrix)
        size = max(block_rows, _block_rows(matrix)) * program.widened_stride(matrix.depth)
        op = program.Matmul(
            x=keep(x),
            x_stride=x.stride(0),
            widened=self._scratch("widened", torch.float32, self._team.members, size).data_ptr(),
            widened_size=size,
            panels=panels,
            expanded=expanded,
            scales=keep(matrix.scales),
            bias=keep(matrix.bias),
            out=0 if unrounded else keep(out),
            unrounded_out=keep(out) if unrounded else 0,
            out_stride=out.stride(0),
            depth=matrix.depth,
            width=matrix.width,
            activation=_ACTIVATIONS[self.setup.spec.activation] if matrix.gated else 0,
            blocks=sorting.blocks,
        )
        return [*entries, self._entry(op, sorting.block_count, block_rows, matrix.panels, stored)]

    def _panels(self, matrix: Packed) -> tuple[int, int]:
        """Their table, and room for each thread to expand one."""
        self._keep(matrix.strips)
        expanded = self._scratch("expanded", matrix.strips.dtype, self._team.members, program.PANEL, matrix.depth)
        return self._keep(matrix.addresses), expanded.data_ptr()

    def _scales(self, layer: CachedLayer) -> tuple[float, float]:
        return (layer.key_scale, layer.value_scale) if self.setup.fp8_cache else (1.0, 1.0)

    def _keep(self, tensor: Tensor | None) -> int:
        if tensor is None:
            return 0
        self._kept.append(tensor)
        return tensor.data_ptr()

    def _heads(self, qkv: Tensor, layer: CachedLayer) -> program.Heads:
        spec, arena, page_table = self.setup.spec, self._cache.arena, self._cache.page_table[layer.group]
        return program.Heads(
            qkv=self._keep(qkv),
            positions=self._positions.ctypes.data,
            slots=self._slots.ctypes.data,
            page_table=page_table.data_ptr(),
            table_width=page_table.stride(0),
            keys=arena[0, layer.in_page].data_ptr(),
            element_bytes=arena.itemsize,
            page_stride=arena.stride(0),
            block_bits=self.setup.tokens_per_block.bit_length() - 1,
            heads=spec.heads,
            kv_heads=spec.kv_heads,
            head_dim=spec.head_dim,
            key_columns=min(self.setup.tokens_per_block, program.PANEL),
            window=layer.window or self.setup.max_positions,
        )


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _reserve(memory: HugePages, _purpose: str, dtype: torch.dtype, *shape: int) -> Tensor:
    return memory.zeros(*shape, dtype=dtype)


def _block_rows(matrix: Packed) -> int:
    return _power_of_two(max(_BLOCK_BYTES // (matrix.depth * matrix.strips.itemsize), _MIN_BLOCK_ROWS))


def _power_of_two(limit: int) -> int:
    """The greatest that is at most `limit`."""
    return 1 << (limit.bit_length() - 1)


def _describe(logits: Tensor) -> tuple[int, int, int]:
    """Address, stride and vocabulary size."""
    return logits.data_ptr(), logits.stride(0), logits.shape[1]
