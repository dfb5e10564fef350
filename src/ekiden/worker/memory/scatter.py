"""Copies any number of scattered GPU spans in one launch. A launch for each would take longer than the copying."""

import numpy as np
import torch
import triton
import triton.language as tl

from ekiden.worker.memory.spans import MAX_SPANS, SIZE, Spans

WORD_BYTES = 8
BLOCK_WORDS = 2048


@triton.jit  # type: ignore[untyped-decorator]
def _scatter(spans: tl.tensor, WORD_BYTES: tl.constexpr, BLOCK: tl.constexpr) -> None:
    span = spans + tl.program_id(1) * 3
    source = tl.multiple_of(tl.load(span).to(tl.pointer_type(tl.int64)), 16)
    target = tl.multiple_of(tl.load(span + 1).to(tl.pointer_type(tl.int64)), 16)
    length = tl.multiple_of((tl.load(span + 2) // WORD_BYTES).to(tl.int32), 16)
    words = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(target + words, tl.load(source + words, words < length), words < length)


class Scatter:
    def __init__(self, device: torch.device) -> None:
        # The spans, with addresses in place of offsets.
        self._staged = torch.empty(MAX_SPANS, 3, dtype=torch.int64, pin_memory=True)
        self._table = torch.empty(MAX_SPANS, 3, dtype=torch.int64, device=device)
        self._entries = self._staged.numpy()
        # Looked up once: for a short copy, the look-up would be a good part of the time.
        self._arguments = self._table, WORD_BYTES, BLOCK_WORDS
        # Triton warns if fusion is left to it.
        self._kernel = _scatter.warmup(*self._arguments, grid=(1,), num_warps=8, enable_fp_fusion=False)
        self._stream = torch.cuda.current_stream(device).cuda_stream

    def launch(self, source_base: int, target_base: int, spans: Spans) -> None:
        """On the stream that was current at the start, which must have finished the launch before."""
        count, blocks = len(spans), -(-int(spans[:, SIZE].max()) // (BLOCK_WORDS * WORD_BYTES))
        np.add(spans, (source_base, target_base, 0), out=self._entries[:count])
        self._table[:count].copy_(self._staged[:count], non_blocking=True)
        self._kernel[blocks, count, 1](*self._arguments, stream=self._stream)
