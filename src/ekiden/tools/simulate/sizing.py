"""The fewest workers that meet the goals on a trace, with and without disaggregation.

The search takes it that a further worker does no harm. That holds only roughly, so it may miss a smaller fleet; but a
fleet that it names has served the whole trace.
"""

import logging
from bisect import bisect_left
from collections.abc import Callable, Sequence

from msgspec import structs

from ekiden.core.cluster_config import FleetOptions
from ekiden.tools.bench.outcomes import Goals
from ekiden.tools.bench.trace import Arrival
from ekiden.tools.simulate.fleet import Fleet
from ekiden.tools.simulate.machine import Machine
from ekiden.tools.simulate.report import Result, Size, Sizing, result_of

logger = logging.getLogger(__name__)

Passes = Callable[[Size], bool]


def size_fleet(
    machine: Machine, options: FleetOptions, trace: Sequence[Arrival], goals: Goals, attainment: float, most: int
) -> Result:
    """The result is of the smallest fleet, or of `most` workers if none is enough. `options` give the routing."""
    results: dict[Size, Result | None] = {}

    def run(size: Size, needed: float) -> Result | None:
        fleet = Fleet(machine, structs.replace(options, **structs.asdict(size)))
        return result_of(fleet, goals) if fleet.serve(trace, unless=(goals, needed)) else None

    def passes(size: Size) -> bool:
        if size not in results:
            results[size] = run(size, attainment)
            logger.info("%s: %s", size, "enough" if results[size] else "too few")
        return results[size] is not None

    together = least_together(passes, most)
    # A split of more than twice as many is of no interest.
    split = least_split(passes, min(most, 2 * together.total) if together else most)
    best = min(filter(None, (together, split)), key=lambda size: size.total, default=None)
    result = results[best] if best else run(Size(most), 0)
    assert result
    worth = best is not None and best is split
    result.report.sizing = Sizing(
        attainment=attainment, most=most, together=together, disaggregated=split, worth_disaggregating=worth
    )
    return result


def least_together(passes: Passes, most: int) -> Size | None:
    workers = _least(lambda workers: passes(Size(workers)), most)
    return Size(workers) if workers else None


def least_split(passes: Passes, most: int) -> Size | None:
    """From the fewest prefill workers that can do, add more for as long as each saves over one decode worker."""
    best, plenty = None, most - 1
    fewest = _least(lambda prefill: passes(Size(None, prefill, plenty)), plenty)
    for prefill in range(fewest or most, most):
        room = (best.total - 1 if best else most) - prefill

        def size(decode: int, prefill: int = prefill) -> Size:
            return Size(None, prefill, decode)

        if room > 0 and passes(size(room)):
            best = size(_least(lambda decode: passes(size(decode)), room) or room)
        elif best:
            break
    return best


def _least(passes: Callable[[int], bool], most: int) -> int | None:
    """Small counts go first, since a fleet that is far too small fails early in the trace."""
    low, high = 1, 1
    while low <= most and not passes(high):
        low, high = high + 1, min(2 * high, most)
    return low + bisect_left(range(low, high), True, key=passes) if low <= most else None
