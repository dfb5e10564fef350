"""From entries to rows."""

import numpy as np

from ekiden.core.plan import Plan
from ekiden.worker.kernels.ops import Batch, Ints

_FEW = 64


def make_batch(slots: list[int], ends: list[int], counts: list[int], tokens: list[int]) -> Batch:
    """The arguments are as in a plan."""
    if len(tokens) == len(slots) <= _FEW:  # where the calls cost more than the numbers
        fields = np.array([tokens, [end - 1 for end in ends], slots], np.int32)
        return Batch(fields[0], fields[1], fields[2], np.arange(len(slots) + 1, dtype=np.int32))
    slot_of, end_of, count_of = np.array([slots, ends, counts], np.int32)
    starts = np.zeros(len(counts) + 1, np.int32)
    count_of.cumsum(out=starts[1:])
    positions = np.arange(len(tokens), dtype=np.int32) + (end_of - starts[1:]).repeat(count_of)
    return Batch(np.array(tokens, np.int32), positions, slot_of.repeat(count_of), starts)


def wanted_rows(plan: Plan, starts: Ints) -> Ints | None:
    """Each entry's last row, and all of one that has drafts or is scored. None if every entry is one row."""
    if len(plan.tokens) == len(plan.slots):
        return None
    wanted = np.zeros(len(plan.tokens), bool)
    wanted[starts[1:] - 1] = True
    for entry in (*plan.drafts, *(scoring.entry for scoring in plan.prompt_scoring)):
        wanted[starts[entry] : starts[entry + 1]] = True
    return np.flatnonzero(wanted).astype(np.int32)
