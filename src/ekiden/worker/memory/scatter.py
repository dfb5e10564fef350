"""Copies any number of scattered GPU pages in one launch. A launch for each would take longer than the copying."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

WORD_BYTES = 8
BLOCK_WORDS = 2048


@triton.jit  # type: ignore[untyped-decorator]
def _scatter(addresses: tl.tensor, PAGE_WORDS: tl.constexpr, BLOCK: tl.constexpr) -> None:
    blocks = tl.cdiv(PAGE_WORDS, BLOCK)
    pair = addresses + tl.program_id(0) // blocks * 2
    source = tl.multiple_of(tl.load(pair).to(tl.pointer_type(tl.int64)), 16)
    target = tl.multiple_of(tl.load(pair + 1).to(tl.pointer_type(tl.int64)), 16)
    words = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    tl.store(target + words, tl.load(source + words, words < PAGE_WORDS), words < PAGE_WORDS)


class Scatter:
    def __init__(self, page_bytes: int, max_pages: int, device: torch.device) -> None:
        self._page_bytes, self._page_words = page_bytes, page_bytes // WORD_BYTES
        self._blocks = triton.cdiv(self._page_words, BLOCK_WORDS)
        # Where each page is, then where it goes.
        self._staged = torch.empty(2 * max_pages, dtype=torch.int64, pin_memory=True)
        self._addresses = torch.empty(2 * max_pages, dtype=torch.int64, device=device)
        self._entries = self._staged.numpy()
        # Looked up once: for a short copy, the look-up would be a good part of the time.
        self._arguments = self._addresses, self._page_words, BLOCK_WORDS
        self._kernel = _scatter.warmup(*self._arguments, grid=(1,), num_warps=8)
        self._stream = torch.cuda.current_stream(device).cuda_stream

    def launch(self, source_base: int, target_base: int, pairs: Sequence[tuple[int, int]]) -> None:
        """On the stream that was current at the start, which must have finished the launch before."""
        size, end = self._page_bytes, 2 * len(pairs)
        self._entries[0:end:2] = [source_base + source * size for source, _ in pairs]
        self._entries[1:end:2] = [target_base + target * size for _, target in pairs]
        self._addresses.copy_(self._staged, non_blocking=True)
        self._kernel[len(pairs) * self._blocks, 1, 1](*self._arguments, stream=self._stream)
