"""A worker's rates, from what `ekiden bench --json` measured on it.

The scheduler runs each report's workload once, which gives its steps. Then the rates are chosen with which those steps
best reproduce the report's duration and its median times to the first token and per token.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec
import numpy as np
from msgspec import structs
from numpy.typing import NDArray

from ekiden.core.cluster_config import FleetOptions
from ekiden.core.errors import EkidenError
from ekiden.core.speculation import draft_length
from ekiden.tools.bench.report import Report, Setup
from ekiden.tools.bench.trace import Arrival, read_lines
from ekiden.tools.bench.workload import Workload
from ekiden.tools.simulate.costs import Rates, Work
from ekiden.tools.simulate.fleet import Fleet
from ekiden.tools.simulate.machine import H100_RATES, Machine

Floats = NDArray[np.float64]

# Only their proportions matter, and only for the rates about which the reports say nothing.
CPU_RATES = Rates(weight_bytes=60e9, matmul_flop=800e9, kv_bytes=40e9, attention_flop=500e9, sequences=50e3)
# A rate that is e times out of proportion costs as much as a figure that is off by this share.
PULL = 0.03
ROUNDS, MAX_CHANGE = 60, 0.5  # of the logarithm of a rate, in one round


def read_reports(paths: Sequence[Path]) -> list[Report]:
    """A file has one on each line. All must be of one worker, set up alike."""
    reports: list[Report] = []
    for path in paths:
        try:
            if not (lines := list(read_lines(path))):
                raise ValueError("it is empty")
            for number, line in lines:
                try:
                    reports.append(msgspec.json.decode(line, type=Report))
                    _check(reports[-1], reports[0])
                except (msgspec.DecodeError, ValueError, RecursionError) as error:
                    raise ValueError(f"line {number}: {error}") from None
        except ValueError as error:
            raise EkidenError(f"cannot fit to {path} as output of `ekiden bench --json`: {error}") from None
    return reports


def _check(report: Report, first: Report) -> None:
    setup = report.setup
    if setup is None or first.setup is None:
        raise ValueError("the server was not Ekiden")
    if setup.workers != 1:
        raise ValueError(f"it is of {setup.workers} workers; measure one")
    if draft_length(setup.options.speculative_config):
        raise ValueError("speculation was on; measure with speculative_config.max_draft_len=0")
    if structs.replace(setup, pages=0, device="") != structs.replace(first.setup, pages=0, device=""):
        raise ValueError("its model, options or device differ from the first report's")
    work = report.workload
    if min(work.input_len, work.output_len, work.streams, work.prefixes, work.prefix_len + 1, *_figures(report)) <= 0:
        raise ValueError("its sizes and times must be above 0")


def fit(reports: Sequence[Report]) -> Machine:
    machines = [_machine(report.setup) for report in reports if report.setup]
    runs = [_Run(machine, report.workload) for machine, report in zip(machines, reports, strict=True)]
    measured = np.log([figure for report in reports for figure in _figures(report)])
    usual = np.log(machines[0].rates)

    def errors(logs: Floats) -> Floats:
        rates = Rates(*np.exp(logs))
        figures = [one for run, report in zip(runs, reports, strict=True) for one in run.figures(rates, report)]
        return np.asarray(np.log(figures) - measured)

    def residuals(logs: Floats) -> Floats:
        return np.concatenate([errors(logs), PULL * (logs - usual - np.mean(logs - usual))])

    logs, nudge = usual + errors(usual).mean(), 1e-4
    for _ in range(ROUNDS):  # Gauss-Newton, with half steps
        now = residuals(logs)
        slopes = np.array([residuals(logs + nudge * axis) - now for axis in np.eye(len(logs))]).T / nudge
        logs = logs - np.clip(np.linalg.lstsq(slopes, now)[0] / 2, -MAX_CHANGE, MAX_CHANGE)
    worst = np.abs(np.expm1(errors(logs))).max()
    description = f"{machines[0].description}, fitted to {len(measured)} figures within {worst:.0%}"
    return machines[0]._replace(description=description, rates=Rates(*np.exp(logs).tolist()))


def _figures(report: Report) -> list[float]:
    return [report.duration_s, *(ms.p50 / 1000 for ms in (report.ttft_ms, report.tpot_ms) if ms)]


def _machine(setup: Setup) -> Machine:
    on_cpu = setup.device == "cpu"
    cache = structs.replace(setup.options.kv_cache_config, host_cache_size=0, disk_cache_size=0)
    options = structs.replace(setup.options, kv_cache_config=cache)
    name = f"{setup.spec.architecture} on {setup.device_name}"
    machine = Machine(name, setup.spec, options, on_cpu, 0, CPU_RATES if on_cpu else H100_RATES)
    return machine._replace(pool_bytes=setup.pages * machine.page_bytes)


class _Run:
    def __init__(self, machine: Machine, workload: Workload) -> None:
        steps: list[Work] = []

        def count_step(work: Work) -> float:
            steps.append(work)
            return 1.0  # so a time is the number of steps before it

        fleet = Fleet(machine, FleetOptions(), skips=False)
        fleet.step_seconds = count_step
        fleet.serve(list(as_trace(workload)), workload.concurrency)
        # One `Work` of arrays.
        self._steps, self._output_len = Work(*np.array(steps).T), workload.output_len
        self._marks = np.array([one[:3] for one in fleet.outcomes], dtype=int).T

    def figures(self, rates: Rates, report: Report) -> list[float]:
        seconds = rates.seconds(self._steps)
        sent, first, last = np.concatenate([[0], np.cumsum(seconds)])[self._marks]
        pace = [np.median(last - first) / max(self._output_len - 1, 1)] if report.tpot_ms else []
        return [last.max(), np.median(first - sent), *pace]


def as_trace(workload: Workload) -> Iterator[Arrival]:
    for index in range(workload.requests):
        parts = (
            (1 + index % workload.prefixes, workload.prefix_len),
            (1 + workload.prefixes + index, workload.input_len),
        )
        yield Arrival(0.0, workload.prompt_len, workload.output_len, parts)
