"""From a record's events to what a person asks: does it live, where is it, and what did it do last?"""

import os
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Literal

import psutil
from msgspec import Struct

from ekiden.flight import runs
from ekiden.flight.format import PHASES, TRANSFERS, Header, Kind
from ekiden.flight.reader import Event, Record, RecordError, read_record

UNANNOUNCED = "it left no last word: SIGKILL or another signal, from a user or for lack of memory"


class Position(Struct):
    phase: str
    step: int | None  # none while it starts, idles or takes messages
    since_unix_sec: float
    for_sec: float | None  # unknown if it was killed


class Step(Struct):
    step: int
    unix_sec: float
    sequences: int
    tokens: int
    pages_held: int
    waiting: int
    preempted: int = 0
    committed: bool = False
    phases_ms: dict[str, float | None] = {}  # None for the phase that has not ended


class Happening(Struct):
    unix_sec: float
    kind: str
    worker: str
    values: dict[str, int]


class Process(Struct):
    header: Header
    file: str
    state: Literal["alive", "stopped", "ended"]
    ending: str | None
    position: Position | None
    start_up_ms: dict[str, float]
    steps: list[Step]
    transfers: list[Happening]
    workers: list[Happening]
    stacks: str


def load_records(path: Path | None) -> tuple[list[Record], list[str]]:
    """Of a file, a run, or the latest run in a folder of runs. Also returns why others could not be read."""
    path = path or runs.root_folder()
    try:
        os.listdir(path)  # a search would take a folder that it may not read for an empty one
    except NotADirectoryError:
        return [read_record(path)], []
    except OSError as error:
        raise RecordError(f"there is no flight record to read in {path}: {error.strerror}") from None
    records, problems = [], []
    for file in next(filter(None, map(runs.list_records, [path, *runs.list_runs(path)])), list[Path]()):
        try:
            records.append(read_record(file))
        except RecordError as error:
            problems.append(str(error))
    if not records:
        raise RecordError("; ".join(problems) or f"there is no flight record in {path}")
    return sorted(records, key=lambda record: (record.header.process, record.header.started_ns)), problems


def spans(record: Record) -> Iterator[tuple[Event, int | None]]:
    """Each phase and its nanoseconds. The last has none."""
    phases = [event for event in record.events if event.kind in PHASES]
    for index, phase in enumerate(phases, 1):
        yield phase, phases[index].time_ns - phase.time_ns if index < len(phases) else None


def phase_name(event: Event) -> str:
    return f"start-up ({event.name})" if event.kind is Kind.START else event.kind.name.lower()


def summarize(record: Record, last: int) -> Process:
    """With the `last` few steps and events of each sort."""
    transfers = [event for event in record.events if event.kind in TRANSFERS]
    workers = [event for event in record.events if event.kind in (Kind.JOINED, Kind.LOST)]
    return Process(
        header=record.header,
        file=str(record.path),
        state="ended" if not record.live else "stopped" if _is_stopped(record.header.pid) else "alive",
        ending=record.ending or (None if record.live else UNANNOUNCED),
        position=_position(record),
        start_up_ms={event.name: ns / 1e6 for event, ns in spans(record) if ns and event.kind is Kind.START},
        steps=_steps(record)[-last:],
        transfers=[_happening(record, event) for event in transfers[-last:]],
        workers=[_happening(record, event) for event in workers[-last:]],
        stacks=record.stacks,
    )


def _is_stopped(pid: int) -> bool:
    with suppress(psutil.Error, ValueError):
        return psutil.Process(pid).status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
    return False


def _position(record: Record) -> Position | None:
    phase = next((event for event in reversed(record.events) if event.kind in PHASES), None)
    if phase is None:
        return None
    ended = (event.time_ns for event in reversed(record.events) if event.kind is Kind.ENDED)
    until_ns = time.monotonic_ns() if record.live else next(ended, None)
    for_sec = None if until_ns is None else max(until_ns - phase.time_ns, 0) / 1e9
    return Position(phase_name(phase), phase.step or None, _unix_sec(record, phase), for_sec)


def _steps(record: Record) -> list[Step]:
    steps: dict[int, Step] = {}
    for event in record.events:
        if event.kind is Kind.BATCH:
            steps[event.step] = Step(event.step, _unix_sec(record, event), **event.values)  # type: ignore[arg-type]
        elif event.kind is Kind.PREEMPTED and event.step in steps:
            steps[event.step].preempted = event.values["preempted"]
    for phase, ns in spans(record):
        if step := steps.get(phase.step):
            # Of several tries at scheduling a step, the last one made it.
            step.phases_ms[phase_name(phase)] = None if ns is None else ns / 1e6
            step.committed |= phase.kind is Kind.SEND
    return list(steps.values())


def _happening(record: Record, event: Event) -> Happening:
    return Happening(_unix_sec(record, event), event.kind.name.lower(), event.name, event.values)


def _unix_sec(record: Record, event: Event) -> float:
    return (record.header.started_unix_ns + event.time_ns - record.header.started_ns) / 1e9
