"""How long a step takes."""

from typing import NamedTuple, cast

from ekiden.core.plan import Plan
from ekiden.tools.bench.roofline import Demand


class Work(NamedTuple):
    weight_bytes: float
    matmul_flop: float
    kv_bytes: float
    attention_flop: float  # of prompts; a decoding row's arithmetic hides behind its reads
    sequences: float


class Rates(NamedTuple):
    """What a worker gets through in a second, of each kind of `Work`."""

    weight_bytes: float
    matmul_flop: float
    kv_bytes: float
    attention_flop: float
    sequences: float

    def seconds(self, work: Work) -> float:
        """Matmuls overlap their reads with their arithmetic, but imperfectly where the two take about as long."""
        read, multiply, *rest = (amount / rate for amount, rate in zip(work, self, strict=True))
        return cast(float, (read**2 + multiply**2) ** 0.5 + sum(rest))


def work_of(plan: Plan, demand: Demand, later: int = 0) -> Work:
    """`later` is for the same plan after that many more tokens."""
    read, multiplies = demand.matmuls(len(plan.tokens), sampled=len(plan.ends))
    keys = demand.keys([end + later for end in plan.ends] if later else plan.ends)
    chunks = zip(plan.ends, plan.counts, strict=True) if len(plan.tokens) > len(plan.ends) else ()
    pairs = sum(demand.pairs(end - count, count) for end, count in chunks if count > 1)
    return Work(read, 2 * multiplies, keys * demand.key_bytes, 2 * pairs * demand.pair_multiplies, len(plan.ends))
