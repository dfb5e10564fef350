"""What a simulated fleet did. The fields of `Report` are the keys of `--json`."""

from typing import NamedTuple

from msgspec import Struct, structs

from ekiden.core.messages import Role
from ekiden.tools.bench.outcomes import Goals, Outcome, Summary
from ekiden.tools.simulate.fleet import Fleet


class Worker(Struct):
    role: Role
    busy: float  # the share of the time in which it ran steps
    computed_tokens: int
    reused_tokens: int
    fetched_tokens: int
    preemptions: int


class Size(Struct, frozen=True, omit_defaults=True):
    """As the flags of that name."""

    workers: int | None = None
    prefill: int | None = None
    decode: int | None = None

    @property
    def total(self) -> int:
        return sum(filter(None, structs.astuple(self)))

    def __str__(self) -> str:
        if self.prefill:
            return f"{self.prefill} prefill and {self.decode} decode workers"
        return f"{self.workers} worker{'s' if self.total > 1 else ''}"


class Sizing(Struct, kw_only=True):
    """The smallest fleets found in which that share of requests meets the goals. None if none of `most` workers."""

    attainment: float
    most: int
    together: Size | None
    disaggregated: Size | None
    worth_disaggregating: bool


class Report(Summary, kw_only=True):
    machine: str
    pool_tokens: int  # of one worker
    size: Size
    workers: list[Worker]
    sizing: Sizing | None = None


class Result(NamedTuple):
    report: Report
    outcomes: list[Outcome]


def result_of(fleet: Fleet, goals: Goals) -> Result:
    summary, options, workers = fleet.summarize(goals), fleet.options, []
    for node in fleet.nodes.values():
        stats = node.engine.stats()
        counts = stats.computed_tokens, stats.reused_tokens, stats.fetched_tokens, stats.preemptions
        workers.append(Worker(node.info.role, node.busy_sec / summary.duration_s, *counts))
    report = Report(
        **structs.asdict(summary),
        machine=fleet.machine.description,
        pool_tokens=fleet.machine.pool_tokens,
        size=Size(None, options.prefill, options.decode) if options.prefill else Size(len(workers)),
        workers=workers,
    )
    return Result(report, fleet.outcomes)
