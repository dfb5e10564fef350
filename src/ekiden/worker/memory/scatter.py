"""Copies any number of scattered GPU pages in one launch. A launch for each would take longer than the copying."""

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


def scatter_pages(addresses: torch.Tensor, page_bytes: int) -> None:
    """`addresses` is int64 [pages, 2]: where each page is, and where it goes."""
    page_words = page_bytes // WORD_BYTES
    _scatter[(len(addresses) * triton.cdiv(page_words, BLOCK_WORDS),)](addresses, page_words, BLOCK_WORDS, num_warps=8)


def compile_scatter(page_bytes: int, device: torch.device) -> None:
    page = torch.empty(page_bytes, dtype=torch.uint8, device=device)
    scatter_pages(torch.tensor([[page.data_ptr()] * 2], device=device), page_bytes)
    torch.cuda.synchronize(device)
