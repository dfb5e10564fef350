"""What became of a trace's requests, live or simulated. The fields of `Summary` are the keys of `--json`."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from msgspec import Struct

from ekiden.core.errors import EkidenError
from ekiden.tools.bench.percentiles import PERCENTILES, percentiles
from ekiden.tools.bench.trace import Arrival

LATENCY_NAMES = {"ttft": "First token", "itl": "Between tokens", "tpot": "Per output token", "e2e": "Whole request"}


class Outcome(NamedTuple):
    sent_sec: float
    first_sec: float
    last_sec: float
    input_len: int
    output_len: int
    cached_tokens: int

    @property
    def ttft_ms(self) -> float:
        return 1000 * (self.first_sec - self.sent_sec)

    @property
    def tpot_ms(self) -> float:
        return 1000 * (self.last_sec - self.first_sec) / max(self.output_len - 1, 1)


class Goals(Struct, frozen=True):
    ttft_ms: float
    tpot_ms: float

    def __post_init__(self) -> None:
        if not (0 < self.ttft_ms < math.inf and 0 < self.tpot_ms < math.inf):
            raise EkidenError("both latency goals must be finite and above 0")

    def met_by(self, outcome: Outcome) -> bool:
        return outcome.ttft_ms <= self.ttft_ms and outcome.tpot_ms <= self.tpot_ms

    def __str__(self) -> str:
        return f"first token within {self.ttft_ms:,g} ms, then {self.tpot_ms:,g} ms a token"


class Summary(Struct, kw_only=True):
    requests: int
    too_long: int  # further requests, which no worker can hold; they count in no other figure
    duration_s: float
    requests_per_s: float
    output_tokens_per_s: float
    total_tokens_per_s: float
    hit_rate: float  # the share of prompt tokens that no worker had to compute
    ttft_p50_ms: float
    ttft_p90_ms: float
    ttft_p99_ms: float
    tpot_p50_ms: float | None  # each request's mean time per output token after the first
    tpot_p90_ms: float | None
    tpot_p99_ms: float | None
    itl_p50_ms: float | None  # between tokens, over all requests
    itl_p90_ms: float | None
    itl_p99_ms: float | None
    e2e_p50_ms: float
    e2e_p90_ms: float
    e2e_p99_ms: float
    goals: Goals
    attainment: float  # the share of requests that met both
    goodput_per_s: float  # those requests


def fitting(trace: Sequence[Arrival], max_seq_len: int, max_prompt_len: int) -> list[Arrival]:
    kept = [one for one in trace if one.input_len <= min(max_prompt_len, max_seq_len - one.output_len)]
    if not kept:
        raise EkidenError(f"no request of the trace fits a worker, which takes {max_prompt_len:,} tokens")
    return kept


def summarize_trace(outcomes: Sequence[Outcome], gaps_sec: Mapping[float, int], too_long: int, goals: Goals) -> Summary:
    """`gaps_sec` counts how often each time passed between two tokens."""
    duration = max(one.last_sec for one in outcomes) - min(one.sent_sec for one in outcomes)
    inputs, outputs = sum(one.input_len for one in outcomes), sum(one.output_len for one in outcomes)
    good = sum(map(goals.met_by, outcomes))
    latencies = {
        "ttft": _percentiles([one.ttft_ms for one in outcomes]),
        "tpot": _percentiles([one.tpot_ms for one in outcomes if one.output_len > 1]),
        "itl": _percentiles([1000 * gap for gap in gaps_sec], list(gaps_sec.values())),
        "e2e": _percentiles([1000 * (one.last_sec - one.sent_sec) for one in outcomes]),
    }
    return Summary(
        requests=len(outcomes),
        too_long=too_long,
        duration_s=duration,
        requests_per_s=len(outcomes) / duration,
        output_tokens_per_s=outputs / duration,
        total_tokens_per_s=(inputs + outputs) / duration,
        hit_rate=sum(one.cached_tokens for one in outcomes) / inputs,
        goals=goals,
        attainment=good / len(outcomes),
        goodput_per_s=good / duration,
        **{f"{name}_p{rank}_ms": ms for name, all_ms in latencies.items() for rank, ms in all_ms.items()},
    )


def _percentiles(values: list[float], counts: list[int] | int = 1) -> dict[int, Any]:
    if not values:
        return dict.fromkeys(PERCENTILES)
    return dict(zip(PERCENTILES, percentiles(values, counts), strict=True))


def describe_summary(summary: Summary) -> dict[str, str]:
    too_long = f"; {summary.too_long:,} more were too long for a worker, and left out" if summary.too_long else ""
    rows = {
        "Requests": f"{summary.requests:,} in {summary.duration_s:,.1f} s{too_long}",
        "Throughput": f"{summary.output_tokens_per_s:,.1f} tok/s out, {summary.total_tokens_per_s:,.1f} in all",
        "Cache hits": f"{summary.hit_rate:.1%} of prompt tokens",
    }
    for key, name in LATENCY_NAMES.items():
        if getattr(summary, f"{key}_p50_ms") is not None:
            rows[name] = ", ".join(f"p{rank} {getattr(summary, f'{key}_p{rank}_ms'):,.1f} ms" for rank in PERCENTILES)
    rows["Goals"] = f"{summary.goals}: met by {summary.attainment:.1%}"
    rows["Goodput"] = f"{summary.goodput_per_s:,.2f} of {summary.requests_per_s:,.2f} requests a second"
    return rows
