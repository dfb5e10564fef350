"""From the timings of a run to its figures. The fields of `Report` are the keys of `--json`."""

import numpy as np
from msgspec import Struct
from numpy.typing import ArrayLike

from ekiden.core.config import Options
from ekiden.core.spec import ModelSpec
from ekiden.tools.bench.percentiles import percentiles
from ekiden.tools.bench.roofline import Ceilings, Roofline
from ekiden.tools.bench.workload import Timing, Workload


class Percentiles(Struct):
    p50: float
    p90: float
    p99: float


class Limit(Struct, kw_only=True):
    """What the hardware allows, and the share of that which was reached, from 0 to 1."""

    ceilings: Ceilings
    output_tokens_per_s: float
    share: float
    # For one stream only: with more, a server can shorten this time by running fewer at once.
    tpot_ms: float | None = None
    tpot_share: float | None = None


class Setup(Struct, kw_only=True):
    """What was measured, as far as `ekiden simulate` needs it."""

    spec: ModelSpec  # with the options applied, as the device holds it
    options: Options
    workers: int
    # Of the first worker.
    device: str
    device_name: str
    pages: int


class Report(Struct, kw_only=True):
    workload: Workload
    seed: int
    duration_s: float
    output_tokens_per_s: float
    total_tokens_per_s: float
    cached_tokens: int
    ttft_ms: Percentiles  # to the first token, queueing included
    itl_ms: Percentiles | None  # between arrivals, over all requests
    tpot_ms: Percentiles | None  # each request's mean time per output token after the first
    limit: Limit | None
    setup: Setup | None = None  # only Ekiden describes itself


def summarize(
    workload: Workload, seed: int, timings: list[Timing], roofline: Roofline | None, setup: Setup | None = None
) -> Report:
    duration = max(timing.arrivals[-1] for timing in timings) - min(timing.sent for timing in timings)
    itl_ms = tpot_ms = None
    # A request that came in one piece says nothing about the pace of its tokens.
    if streamed := [timing.arrivals for timing in timings if len(timing.arrivals) > 1]:
        itl_ms = _percentiles_ms(np.concatenate([np.diff(arrivals) for arrivals in streamed]))
        tpot_ms = _percentiles_ms([(arrivals[-1] - arrivals[0]) / (workload.output_len - 1) for arrivals in streamed])
    return Report(
        workload=workload,
        seed=seed,
        duration_s=duration,
        output_tokens_per_s=workload.requests * workload.output_len / duration,
        total_tokens_per_s=workload.requests * (workload.prompt_len + workload.output_len) / duration,
        cached_tokens=sum(timing.cached_tokens for timing in timings),
        ttft_ms=_percentiles_ms([timing.arrivals[0] - timing.sent for timing in timings]),
        itl_ms=itl_ms,
        tpot_ms=tpot_ms,
        limit=_limit(roofline, workload, duration, tpot_ms) if roofline else None,
        setup=setup,
    )


def _percentiles_ms(seconds: ArrayLike) -> Percentiles:
    return Percentiles(*percentiles(1e3 * np.asarray(seconds)))


def _limit(roofline: Roofline, workload: Workload, duration: float, tpot_ms: Percentiles | None) -> Limit:
    least = roofline.run_seconds(workload)
    limit = Limit(
        ceilings=roofline.ceilings,
        output_tokens_per_s=workload.requests * workload.output_len / least,
        share=least / duration,
    )
    if workload.streams == 1 and tpot_ms and tpot_ms.p50:
        limit.tpot_ms = 1e3 * roofline.decode_step_seconds(workload, streams=1)
        limit.tpot_share = limit.tpot_ms / tpot_ms.p50
    return limit
