"""A run's summaries, laid out for a terminal: a line on each process first, and then the details."""

from collections.abc import Iterator
from datetime import datetime

from ekiden.flight.format import PHASES, Header
from ekiden.tools.inspect.summary import Happening, Position, Process, Step

_COUNTS = ("sequences", "tokens", "pages_held", "waiting", "preempted")


def title(header: Header) -> str:
    facts = [header.role, header.device, f"rank {header.rank}" * (header.process == "worker"), f"pid {header.pid}"]
    return f"{header.process} {header.id}".strip() + f" ({', '.join(filter(None, facts))})"


def render(processes: list[Process]) -> Iterator[str]:
    for process in processes:
        where = f" in {_where(process.position)}" if process.position else ""
        yield f"{title(process.header)}: {process.state}{where}"
        if process.ending:
            yield f"    {process.ending}"
    for process in processes:
        yield f"\n== {title(process.header)}\n{process.file}"
        yield from _details(process)


def _where(position: Position) -> str:
    step = f"step {position.step}, " if position.step else ""
    lasted = "" if position.for_sec is None else f" ({position.for_sec:.1f} s)"
    return f"{step}phase {position.phase}, from {_clock(position.since_unix_sec)}{lasted}"


def _details(process: Process) -> Iterator[str]:
    stages = ", ".join(f"{stage} {ms / 1000:.1f} s" for stage, ms in process.start_up_ms.items())
    yield f"Started {_clock(process.header.started_unix_ns / 1e9, '%Y-%m-%d ')}" + (stages and f": {stages}")
    if process.steps:
        yield "\nLast steps, with phases in ms (* is where it is):"
        yield from _step_table(process.steps)
    if process.transfers:
        yield "\nLast transfers, by the worker that reads:"
        yield from map(_happening, process.transfers)
    if process.workers:
        yield "\nWorkers:"
        yield from map(_happening, process.workers)
    if process.stacks:
        yield f"\nStacks:\n{process.stacks}"


def _step_table(steps: list[Step]) -> Iterator[str]:
    names = [kind.name.lower() for kind in sorted(PHASES)]
    phases = [name for name in names if any(name in step.phases_ms for step in steps)]
    rows = [["step", "time", *_COUNTS, *phases, ""]]
    for step in steps:
        cells = {name: "*" if ms is None else f"{ms:.2f}" for name, ms in step.phases_ms.items()}
        counts = [str(getattr(step, name)) for name in _COUNTS]
        times = [cells.get(name, "") for name in phases]
        rows.append([str(step.step), _clock(step.unix_sec), *counts, *times, "" if step.committed else "in flight"])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "  " + "  ".join(map(str.rjust, row, widths)).rstrip()


def _happening(event: Happening) -> str:
    values = " ".join(f"{name}={value}" for name, value in event.values.items())
    return f"  {_clock(event.unix_sec)}  {event.kind:<10}  {event.worker}  {values}"


def _clock(unix_sec: float, date_format: str = "") -> str:
    try:
        return datetime.fromtimestamp(unix_sec).strftime(f"{date_format}%H:%M:%S.%f")[:-3]
    except (ValueError, OverflowError, OSError):  # a damaged record
        return "?"
