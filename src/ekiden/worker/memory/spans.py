"""What the transports copy: spans of bytes. They come by the thousand, so only numpy and native code walk them."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

Pairs = Sequence[tuple[int, int]]  # (source page, target page)
Ranges = Sequence[tuple[int, int, int]]  # (offset in the source page, offset in the target page, size)
Spans = NDArray[np.int64]  # rows of (offset in the source, offset in the target, size)
SOURCE, TARGET, SIZE = range(3)
SPAN_BYTES = 24

# Of every offset and size. The copies fault without it.
ALIGNMENT = 128
# The most spans that are handled at once.
MAX_SPANS = 1 << 14


def expand(pairs: Pairs, ranges: Ranges, source_page_bytes: int, target_page_bytes: int) -> Spans:
    """Every range of every pair."""
    starts = [(source * source_page_bytes, target * target_page_bytes, 0) for source, target in pairs]
    spans: Spans = np.array(starts, np.int64).reshape(-1, 1, 3) + np.array(ranges, np.int64).reshape(-1, 3)
    return spans.reshape(-1, 3)


def encode(spans: Spans) -> bytes:
    return spans.astype("<i8").tobytes()


def decode(message: bytes) -> Spans:
    return np.frombuffer(message, "<i8").astype(np.int64).reshape(-1, 3)


def fits(offset: int, size: int, page_bytes: int) -> bool:
    return 0 <= offset < offset + size <= page_bytes and (offset | size | page_bytes) % ALIGNMENT == 0


def all_in_source(spans: Spans, pages: int, page_bytes: int) -> bool:
    """Whether each span `fits` some page."""
    (page, offset), size = np.divmod(spans[:, SOURCE], page_bytes), spans[:, SIZE]
    inside = (page >= 0) & (page < pages) & (size > 0) & (size <= page_bytes - offset)
    return bool(inside.all()) and not ((spans[:, SOURCE] | size) % ALIGNMENT).any()


def batches(spans: Spans, most_bytes: int) -> Iterator[Spans]:
    """In order. A span that is larger than `most_bytes` goes alone."""
    ends, start, done_bytes = spans[:, SIZE].cumsum(), 0, 0
    while start < len(spans):
        stop = min(max(int(ends.searchsorted(done_bytes + most_bytes, "right")), start + 1), start + MAX_SPANS)
        yield spans[start:stop]
        start, done_bytes = stop, int(ends[stop - 1])


def packed(spans: Spans, side: int) -> tuple[Spans, int]:
    """The spans, laid end to end on that side, and the bytes that they take."""
    ends, result = spans[:, SIZE].cumsum(), spans.copy()
    result[:, side] = ends - spans[:, SIZE]
    return result, int(ends[-1])
