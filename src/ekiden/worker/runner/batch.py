"""From entries to rows."""

import numpy as np

from ekiden.worker.kernels.ops import Batch


def make_batch(slots: list[int], ends: list[int], counts: list[int], tokens: list[int]) -> Batch:
    """The arguments are as in a plan."""
    slot_of, end_of, count_of = np.array([slots, ends, counts], np.int32)
    starts = np.zeros(len(counts) + 1, np.int32)
    count_of.cumsum(out=starts[1:])
    positions = np.arange(len(tokens), dtype=np.int32) + (end_of - starts[1:]).repeat(count_of)
    return Batch(np.array(tokens, np.int32), positions, slot_of.repeat(count_of), starts)
