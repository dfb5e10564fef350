"""`ekiden simulate`."""

import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

from ekiden.cli.bench import TPOT_GOAL_MS, TRACE_HELP, TTFT_GOAL_MS, Speed, TpotGoal, TtftGoal, show
from ekiden.cli.flags import Json, engine_flags
from ekiden.core.cluster_config import FleetOptions, split_options
from ekiden.core.errors import EkidenError

if TYPE_CHECKING:
    from ekiden.tools.simulate.machine import Machine

MOST_WORKERS = 64


@engine_flags
def simulate(
    trace: Annotated[Path, Option(help=TRACE_HELP)],
    model: Annotated[
        str | None, typer.Argument(help="The hub name or folder of a model to put on an H100. Only its shape is read.")
    ] = None,
    fit: Annotated[
        list[Path] | None,
        Option(
            help="Output of `ekiden bench --json` on one worker, a report a line, in place of MODEL. May be repeated."
        ),
    ] = None,
    requests: Annotated[int | None, Option(min=1, help="Only the trace's first so many.")] = None,
    speed: Speed = 1.0,
    concurrency: Annotated[
        int | None, Option(min=1, help="Ignore the trace's times, and keep so many requests in flight.")
    ] = None,
    ttft_goal_ms: TtftGoal = TTFT_GOAL_MS,
    tpot_goal_ms: TpotGoal = TPOT_GOAL_MS,
    size: Annotated[
        bool,
        Option("--size", help=f"Find the fewest workers that meet the goals: up to --workers, or {MOST_WORKERS}."),
    ] = False,
    attainment: Annotated[float, Option(help="With --size: the share of requests that must meet the goals.")] = 0.9,
    transfer_gb_per_s: Annotated[float, Option(help="How fast a worker reads pages from its peers.")] = 25.0,
    coarse: Annotated[bool, Option("--coarse", help="Use blocks of 512 tokens: quicker, and less exact.")] = False,
    plot: Annotated[Path | None, Option(help="Draw the run into this SVG file.")] = None,
    json: Json = False,
    *,
    options: dict[str, Any],
) -> None:
    """Predict how a fleet would serve a trace, or find the fleet that it needs.

    The real scheduler, handoff and router run, and a formula times the steps. With neither MODEL nor --fit, a worker is
    Llama-3.1-8B on an H100. Speculation is off.
    """
    from ekiden.tools.bench.outcomes import Goals
    from ekiden.tools.bench.trace import read_trace
    from ekiden.tools.simulate.fleet import Fleet
    from ekiden.tools.simulate.plot import draw
    from ekiden.tools.simulate.report import result_of
    from ekiden.tools.simulate.sizing import size_fleet
    from ekiden.tools.simulate.text import describe

    fleet_options, goals = split_options(options, FleetOptions)[0], Goals(ttft_goal_ms, tpot_goal_ms)
    if not 0 < attainment <= 1:
        raise EkidenError(f"--attainment is a share, above 0 and up to 1, not {attainment}")
    if not 0.001 <= transfer_gb_per_s < math.inf:
        raise EkidenError(f"--transfer_gb_per_s must be finite and at least 0.001, not {transfer_gb_per_s}")
    if size and (fleet_options.prefill or concurrency):
        raise EkidenError(
            "--size finds the workers for the trace's own times: give no --prefill, --decode or --concurrency"
        )
    if plot and (plot.suffix.lower() != ".svg" or not plot.parent.is_dir()):
        raise EkidenError(f"--plot takes a file that ends in .svg, in a folder that exists, not {plot}")
    arrivals = read_trace(trace, requests, speed)
    machine = _machine(model, fit, options)._replace(transfer_gb_per_s=transfer_gb_per_s)
    machine = machine.coarsened() if coarse else machine
    if size:
        result = size_fleet(machine, fleet_options, arrivals, goals, attainment, fleet_options.workers or MOST_WORKERS)
    else:
        fleet = Fleet(machine, fleet_options)
        fleet.serve(arrivals, concurrency)
        result = result_of(fleet, goals)
    show(result.report, describe(result.report), json)
    if plot:
        try:
            plot.write_text(draw(result), encoding="utf-8")
        except OSError as error:
            raise EkidenError(f"cannot write {plot}: {error.strerror}") from None


def _machine(model: str | None, reports: list[Path] | None, values: dict[str, Any]) -> "Machine":
    from ekiden.tools.bench.run import read_spec
    from ekiden.tools.simulate.fit import fit, read_reports
    from ekiden.tools.simulate.machine import h100

    if model and reports:
        raise EkidenError("give either MODEL or --fit: the reports name their model")
    if reports:
        return fit(read_reports(reports)).with_options(values)
    options = split_options(values, FleetOptions)[1]
    if options.device == "cpu":
        raise EkidenError("to simulate a CPU, measure it with `ekiden bench --json` and give the output to --fit")
    return h100(options, model, read_spec(model)) if model else h100(options)
