"""The ops as entries of a program, which a team of threads runs in one call that holds no GIL."""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ekiden.worker.kernels.cpu import program
from ekiden.worker.kernels.cpu.library import load_library
from ekiden.worker.kernels.cpu.packing import HugePages, Packed, pack
from ekiden.worker.kernels.cpu.program import encode
from ekiden.worker.kernels.cpu.team import Program, Team
from ekiden.worker.kernels.ops import DRAW, Backend, Batch, Cache, CachedLayer, Ints, QkNorm, Scales, Scores, Setup

# Rows in a task of the ops that take one row at a time.
_TASK_ROWS = 4
# A block of a matmul's input stays in the L2 cache while the weights stream by.
_BLOCK_BYTES = 384 << 10
_MIN_BLOCK_ROWS = 64
# About how many query heads, over all rows of a span, share one reading of the keys and values.
_SPAN_LINES = 96


class CpuBackend(Backend[Packed]):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        spec = setup.spec
        self._memory = HugePages()
        # Programs hold bare addresses, so whatever they point to is kept here.
        self._kept: list[Tensor | Packed] = []
        self._recorded: list[tuple[program.Op, int, int]] = []  # with its rows in a block and its parts

        capacity = max(setup.max_rows, setup.max_sequences, self.max_logit_rows) + 1
        self._tokens, self._positions, self._slots, self._spans, self._chosen = np.empty((5, capacity), np.int32)
        self._draws = np.empty(capacity, DRAW)
        self._chosen_address, self._draws_address = self._chosen.ctypes.data, self._draws.ctypes.data

        group = spec.heads // spec.kv_heads
        self._span_rows = _power_of_two(max(_SPAN_LINES // group, 1))
        lines = self._span_rows * group
        self._queries = torch.empty(setup.threads, lines, spec.head_dim, dtype=setup.dtype)
        self._states = torch.empty(setup.threads, lines, spec.head_dim + program.STATE_EXTRA, dtype=torch.float32)
        self._heaps = torch.empty(setup.threads, spec.vocab_size, dtype=torch.int32)

        self._gathered = torch.empty(self.max_logit_rows, spec.hidden_size, dtype=setup.dtype)
        logits = self._memory.zeros(self.max_logit_rows, spec.vocab_size, dtype=torch.float32)
        self._logits = [logits[:rows] for rows in range(self.max_logit_rows + 1)]
        self._head_program, self._row_program = (Program(*[bytes(program.ENTRY_BYTES)] * size) for size in (2, 1))
        self._team = Team(load_library(str(setup.dtype).removeprefix("torch.")), setup.threads)

    def close(self) -> None:
        self._team.close()

    def progress(self) -> int:
        return self._team.progress()

    def buffer(self, width: int) -> Tensor:
        return self._memory.zeros(self.setup.max_rows, width, dtype=self.setup.dtype)

    def pack(
        self, weight: Tensor, bias: Tensor | None = None, gated: bool = False, scales: Scales | None = None
    ) -> Packed:
        return pack(weight, bias, gated, self._memory)

    def record(self, forward: Callable[[], None], cache: Cache, head: Packed) -> None:
        self._head = head
        self._cache, self._recorded, self._kept = cache, [], []
        forward()
        self._step = Program(*program.encode_all(self._recorded))

    def embed(self, table: Packed, out: Tensor) -> None:
        inputs = self._tokens.ctypes.data, self._keep(self._cache.last_tokens)
        op = program.Embed(self._keep(table.strips), *inputs, self._keep(out), table.depth)
        self._recorded.append((op, _TASK_ROWS, 1))

    def add_norm(
        self,
        residual: Tensor,
        delta: Tensor | None,
        weight: Tensor | None,
        out: Tensor,
        delta_weight: Tensor | None = None,
    ) -> None:
        keep, eps = self._keep, self.setup.spec.norm_eps
        op = program.AddNorm(keep(residual), keep(delta), keep(weight), keep(out), residual.shape[1], eps)
        self._recorded.append((op, _TASK_ROWS, 1))

    def matmul(self, x: Tensor, matrix: Packed, out: Tensor) -> None:
        self._kept += x, matrix
        block_rows = _power_of_two(max(_BLOCK_BYTES // x[0].nbytes, _MIN_BLOCK_ROWS))
        self._recorded.append((_matmul(x, matrix, self._keep(out), 0), block_rows, matrix.panels))

    def rope_write(self, qkv: Tensor, rotations: Tensor, norm: QkNorm | None, layer: CachedLayer) -> None:
        keep, eps = self._keep, self.setup.spec.norm_eps
        query, key = norm or (None, None)
        op = program.RopeWrite(self._heads(qkv, layer), keep(rotations), keep(query), keep(key), eps)
        self._recorded.append((op, _TASK_ROWS, 1))

    def attention(self, qkv: Tensor, layer: CachedLayer, out: Tensor) -> None:
        scratch = self._queries.data_ptr(), self._states.data_ptr(), self._queries.shape[1]
        op = program.Attention(self._heads(qkv, layer), self._spans.ctypes.data, self._keep(out), *scratch)
        self._recorded.append((op, program.BY_SPAN, self.setup.spec.kv_heads))

    def replay(self, batch: Batch) -> None:
        rows, spans = len(batch.tokens), batch.starts
        self._tokens[:rows], self._positions[:rows], self._slots[:rows] = batch[:3]
        if rows >= len(spans):  # Some sequence has several rows.
            begins = np.append(batch.positions % self._span_rows == 0, True)
            begins[batch.starts] = True
            spans = np.flatnonzero(begins).astype(np.int32)
        self._spans[: len(spans)] = spans
        self._team.run(self._step, rows, len(spans) - 1)

    def logits(self, hidden: Tensor, rows: Ints) -> Tensor:
        logits, head = self._logits[len(rows)], self._head
        self._chosen[: len(rows)] = rows
        gather = program.Gather(hidden.data_ptr(), self._chosen_address, self._gathered.data_ptr(), head.depth)
        product = _matmul(self._gathered, head, 0, logits.data_ptr())
        self._head_program.rewrite(encode(gather, _TASK_ROWS), encode(product, self.max_logit_rows, head.panels))
        self._team.run(self._head_program, len(rows))
        return logits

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

    def _run_by_row(self, op: program.Op, rows: int) -> None:
        self._row_program.rewrite(encode(op, block_rows=1))
        self._team.run(self._row_program, rows)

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
            page_stride=arena.stride(0),
            block_bits=self.setup.tokens_per_block.bit_length() - 1,
            heads=spec.heads,
            kv_heads=spec.kv_heads,
            head_dim=spec.head_dim,
            key_columns=min(self.setup.tokens_per_block, program.PANEL),
        )


def _matmul(x: Tensor, matrix: Packed, out: int, unrounded_out: int) -> program.Matmul:
    bias = 0 if matrix.bias is None else matrix.bias.data_ptr()
    strips = matrix.strips.data_ptr()
    return program.Matmul(x.data_ptr(), strips, bias, out, unrounded_out, matrix.depth, matrix.width, matrix.gated)


def _power_of_two(limit: int) -> int:
    """The greatest that is at most `limit`."""
    return 1 << (limit.bit_length() - 1)


def _describe(logits: Tensor) -> tuple[int, int, int]:
    """Address, stride and vocabulary size."""
    return logits.data_ptr(), logits.stride(0), logits.shape[1]
