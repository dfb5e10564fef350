"""A run in Chrome's Trace Event Format, which ui.perfetto.dev opens. Times are microseconds from the run's start."""

from collections.abc import Iterator
from typing import Any

from ekiden.flight.format import PHASES, Kind
from ekiden.flight.reader import Record
from ekiden.tools.inspect.summary import phase_name, spans
from ekiden.tools.inspect.text import title


def trace(records: list[Record]) -> dict[str, Any]:
    zero_ns = min(record.header.started_ns for record in records)
    end_ns = max((event.time_ns for record in records for event in record.events), default=zero_ns)
    # Numbered afresh, as two records may have one process id.
    events = [
        {"pid": pid, "tid": pid, **event}
        for pid, record in enumerate(records, 1)
        for event in _events(record, zero_ns, end_ns)
    ]
    return {"traceEvents": events, "displayTimeUnit": "ms"}


def _events(record: Record, zero_ns: int, end_ns: int) -> Iterator[dict[str, Any]]:
    yield {"ph": "M", "name": "process_name", "args": {"name": title(record.header)}}
    for phase, ns in spans(record):
        if ns is None:  # drawn up to the last that is known of the process
            ns = (end_ns if record.live else record.events[-1].time_ns) - phase.time_ns
        args = {"step": phase.step} if phase.step else {}
        yield {
            "ph": "X",
            "name": phase_name(phase),
            "ts": (phase.time_ns - zero_ns) / 1e3,
            "dur": ns / 1e3,
            "args": args,
        }
    for event in record.events:
        common = {"name": event.kind.name.lower(), "ts": (event.time_ns - zero_ns) / 1e3}
        if event.kind is Kind.BATCH:
            yield {"ph": "C", **common, "args": event.values}
        elif event.kind not in PHASES:
            words = {"how": record.ending} if event.kind is Kind.ENDED else {"worker": event.name}
            yield {"ph": "i", "s": "t", **common, "args": {**words, **event.values}}
