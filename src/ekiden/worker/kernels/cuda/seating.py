"""How many programs a step's wide pieces get.

Wide pieces are arithmetic and narrow ones are reading, so they end sooner side by side than in turn. Narrow pieces
take whichever processors are free, so all that matters is that no wide program outlasts them.
"""

from typing import NamedTuple

import numpy as np

from ekiden.worker.kernels.ops import Ints

EVERY_SEAT = 1 << 16
_MOST_TRIES = 8


class Seating(NamedTuple):
    alone: int = 0  # how many of the first pieces are a program's whole load
    seats: int = EVERY_SEAT  # programs for each KV head


def seat(costs: Ints, parallel: int, narrow_cost: float) -> Seating:
    """For pieces with these costs, greatest first. `narrow_cost` is that of all the work beside them."""
    if len(costs) <= parallel // 2:
        return Seating()
    total = int(costs.sum())
    fair = max((total + narrow_cost) / parallel, int(costs[0]))
    long = int((costs > 0.75 * fair).sum())

    def best(seats: int) -> tuple[float, int]:
        return min((_greatest_load(costs, alone, seats), alone) for alone in {0, long} if alone < seats)

    # Half of the processors can fill the memory bus.
    for seats in range(max(int(total // fair), parallel // 2, 1), parallel, -(-parallel // (2 * _MOST_TRIES))):
        load, alone = best(seats)
        if load <= fair:
            return Seating(alone, seats)
    return Seating(best(parallel)[1] if long else 0)


def _greatest_load(costs: Ints, alone: int, seats: int) -> float:
    """When they are dealt as by `attention_steps.deal`."""
    rest, seats = costs[alone:], seats - alone
    index = np.arange(len(rest))
    rounds, forwards = np.divmod(index, seats)
    backwards = np.minimum((rounds + 1) * seats, len(rest)) - 1 - index
    return float(np.bincount(np.where(rounds % 2, backwards, forwards), rest).max(initial=costs[0]))
