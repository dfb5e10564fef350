"""The end of a step: logits, tokens and logprobs. It is launched outside the graph, after the step before is read."""

from bisect import bisect_left
from collections.abc import Callable

import numpy as np
import torch
import triton
from numpy.typing import NDArray
from torch import Tensor

from ekiden.worker.kernels.cuda import sampling
from ekiden.worker.kernels.cuda.launch import Gpu, Launch, capture, run_all
from ekiden.worker.kernels.cuda.matmul import Linear, multiply
from ekiden.worker.kernels.cuda.step import bucket_sizes
from ekiden.worker.kernels.ops import Ints, Scores, Setup
from ekiden.worker.kernels.transfer import upload

MAX_LANES = 4096
# For so few rows, launching takes the host longer than the work takes the GPU, so the launches are captured too.
MOST_CAPTURED_ROWS = 16


class Head:
    def __init__(self, setup: Setup, gpu: Gpu, max_rows: int) -> None:
        self._gpu, self._device = gpu, setup.device
        vocab_size, hidden_size = setup.spec.vocab_size, setup.spec.hidden_size
        self._sizes = bucket_sizes(max_rows)
        self._picked = torch.zeros(max_rows, hidden_size, dtype=setup.dtype, device=setup.device)
        self._logits = torch.zeros(max_rows, 16 * triton.cdiv(vocab_size, 16), device=setup.device)[:, :vocab_size]
        # Entry n holds n, aligned: a row count in device memory that needs no copy.
        self._counts = torch.arange(max_rows + 1, dtype=torch.int32, device=setup.device)[:, None].repeat(1, 4).unbind()
        self._lanes = min(MAX_LANES, triton.next_power_of_2(vocab_size) // 2)
        self._stretches = triton.cdiv(vocab_size, self._lanes)
        self._summaries = torch.empty(max_rows, self._stretches, 3, device=setup.device)
        draws = torch.zeros(max_rows, sampling.DRAW_WORDS.value, dtype=torch.int32, device=setup.device)
        buffers = self._logits, draws, draws.new_zeros(max_rows)
        self._first_rows = [[buffer[:count] for buffer in buffers] for count in range(max_rows + 1)]
        # A ring that the kernel writes, since a copy to the host would hold up the next step for 9 µs. It has room for
        # a step's tokens, for a call whose tokens nobody asks for, and for what is skipped at its end.
        self._host_tokens = torch.zeros(setup.max_rows + 2 * max_rows, dtype=torch.int32, pin_memory=draws.is_cuda)
        self._next_place = 0
        self._graphs: dict[tuple[int, int], Callable[[], None]] = {}  # by the address of the input, and its rows

    def logits(self, hidden: Tensor, rows: Ints, head: Linear) -> Tensor:
        count = len(rows)
        # A step that only decodes wants every row, where it lies.
        if rows.tolist() != list(range(count)):
            torch.index_select(hidden, 0, upload(rows, self._device), out=self._picked[:count])
            hidden = self._picked
        self._run(hidden, count, lambda: [self._multiply(count, hidden, head)])
        return self._first_rows[count][0]

    def mask(self, logits: Tensor, rows: Ints, allowed: Ints) -> None:
        self._masking(logits, upload(rows, self._device), upload(allowed, self._device))()

    def sample(self, logits: Tensor, draws: NDArray[np.void], slots: Ints, last_tokens: Tensor) -> Tensor:
        count = len(draws)
        _, words, tokens = self._first_rows[count]
        staged = torch.empty(words.shape, dtype=torch.int32, pin_memory=words.is_cuda)
        fields = staged.numpy()
        fields[:, :-2], fields[:, -2], fields[:, -1] = draws.view(np.int32).reshape(count, -1), slots, self._next_place
        words.copy_(staged, non_blocking=True)
        self._run(logits, count, lambda: self._sampling(logits, words, tokens, last_tokens))
        return tokens

    def keep_on_host(self, count: int) -> Tensor:
        first, end = self._next_place, self._next_place + count
        self._next_place = end if end + len(self._picked) <= len(self._host_tokens) else 0
        return self._host_tokens[first:end]

    def score(self, logits: Tensor, tokens: Tensor, rows: Ints, top: int) -> Scores:
        scores = Scores(logits.new_empty(len(rows), 1 + top), tokens.new_empty(len(rows), 1 + top))
        self._scoring(logits, tokens, upload(rows, self._device), scores)()
        return scores

    def every_launch(self, head: Linear, last_tokens: Tensor) -> list[Launch]:
        """One launch, on zeros, of each kernel that serving can ask for."""
        logits, words = self._logits[:1], last_tokens.new_zeros(sampling.DRAW_WORDS.value)
        tokens, rows, ids = (last_tokens.new_zeros(1, 1) for _ in range(3))
        return [
            *(self._multiply(min(size, len(self._picked)), self._picked, head) for size in self._sizes),
            self._masking(logits, rows, words[None]),
            *self._sampling(logits, words, tokens, last_tokens),
            self._scoring(logits, tokens, rows, Scores(logits.new_zeros(1, 1), ids)),
        ]

    def _run(self, source: Tensor, count: int, launches: Callable[[], list[Launch]]) -> None:
        if replay := self._graphs.get(key := (source.data_ptr(), count)):
            replay()
        elif source.is_cuda and count <= MOST_CAPTURED_ROWS:
            self._graphs[key] = capture(launches())
        else:
            run_all(launches())

    def _multiply(self, count: int, hidden: Tensor, head: Linear) -> Launch:
        size = self._sizes[bisect_left(self._sizes, count)]
        return multiply(self._gpu, self._counts[count], size, hidden, head, self._logits)

    def _shape(self, logits: Tensor) -> dict[str, int]:
        return {"VOCAB": logits.shape[1], "STRIDE": logits.stride(0), "LANES": self._lanes}

    def _whole_row(self, logits: Tensor) -> dict[str, int]:
        padded = triton.next_power_of_2(self._stretches)
        return {**self._shape(logits), "PADDED_STRETCHES": padded, "num_warps": 16}

    def _masking(self, logits: Tensor, rows: Tensor, allowed: Tensor) -> Launch:
        grid, bits = (len(rows), self._stretches), (allowed.contiguous(), allowed.shape[1])
        return Launch(self._gpu, sampling.mask, grid, logits, rows, *bits, **self._shape(logits), num_warps=8)

    def _sampling(self, logits: Tensor, words: Tensor, tokens: Tensor, last_tokens: Tensor) -> list[Launch]:
        inputs, outputs, count = (logits, words, self._summaries), (tokens, last_tokens, self._host_tokens), len(tokens)
        return [
            Launch(self._gpu, sampling.scan, (count, self._stretches), *inputs, **self._shape(logits), num_warps=8),
            Launch(self._gpu, sampling.choose, (count,), *inputs, *outputs, **self._whole_row(logits)),
        ]

    def _scoring(self, logits: Tensor, tokens: Tensor, rows: Tensor, scores: Scores) -> Launch:
        top = scores.ids.shape[1] - 1
        return Launch(
            self._gpu, sampling.score, (len(rows),), logits, tokens, rows, *scores, top, **self._whole_row(logits)
        )
