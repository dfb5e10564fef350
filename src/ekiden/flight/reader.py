"""Reads a flight record, whether its process runs, is stopped or has gone."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import msgspec

from ekiden.core.errors import EkidenError
from ekiden.flight import runs
from ekiden.flight.format import ENDING_BYTES, EVENT, FIELDS, HEADER_BYTES, MAGIC, PREFIX, VERSION, Header, Kind

_KINDS = {kind.value: kind for kind in Kind}
# How the interpreter begins a dump that nothing was written before.
_BARE_STACKS = ("Thread 0x", "Current thread 0x")


class RecordError(EkidenError):
    """A flight record is missing or cannot be read."""


class Event(NamedTuple):
    time_ns: int
    kind: Kind
    step: int
    name: str
    values: dict[str, int]


@dataclass
class Record:
    path: Path
    header: Header
    live: bool
    events: list[Event]  # oldest first
    ending: str  # empty if the process has said nothing of its end
    stacks: str


def read_record(path: Path) -> Record:
    live = runs.is_live(path)  # before the bytes, or a process that ends in between would seem to have been killed
    try:
        with path.open("rb") as file:
            head = file.read(HEADER_BYTES)
            header, slots = _parse_header(path, head)
            if path.stat().st_size < HEADER_BYTES + slots * EVENT.size:
                raise RecordError(f"{path} is damaged: it is cut short")
            ring, text = file.read(slots * EVENT.size), _printable(file.read(16 * ENDING_BYTES))
    except OSError as error:
        raise RecordError(f"cannot read {path}: {error.strerror}") from None
    if text.startswith(_BARE_STACKS):
        text = f"the watchdog ended it: a thread held the GIL and made no progress\n{text}"
    ending, _, stacks = text.partition("\n")
    return Record(path, header, live, _parse_events(ring, slots), ending, stacks.strip("\n"))


def last_words(run: Path, pid: int) -> str:
    """How a worker ended and its stacks, if its record has any."""
    for path in runs.list_records(run):
        with suppress(RecordError):
            if path.name.startswith(f"worker-{pid}-") and (record := read_record(path)).stacks:
                return f"{record.ending}\n{record.stacks}"
    return ""


def _parse_header(path: Path, head: bytes) -> tuple[Header, int]:
    if not head.startswith(MAGIC) or len(head) < PREFIX.size:
        raise RecordError(f"{path} is not a flight record")
    _, version, slots = PREFIX.unpack_from(head)
    if version != VERSION:
        raise RecordError(f"{path} has format {version}, and this release of Ekiden reads format {VERSION}")
    try:
        header = msgspec.json.decode(head[PREFIX.size :].rstrip(b"\0"), type=Header)
    except (msgspec.DecodeError, UnicodeError):
        raise RecordError(f"{path} is damaged: its header cannot be read") from None
    texts = {name: value for name, value in msgspec.structs.asdict(header).items() if isinstance(value, str)}
    return msgspec.structs.replace(header, **{name: _printable(text.encode()) for name, text in texts.items()}), slots


def _parse_events(ring: bytes, slots: int) -> list[Event]:
    events = {}
    for slot, (number, time_ns, code, step, *values, name, again) in enumerate(EVENT.iter_unpack(ring)):
        if number == again and number % slots == slot and (kind := _KINDS.get(code)):
            named = dict(zip(FIELDS.get(kind, ()), values, strict=False))
            events[number] = Event(time_ns, kind, step, _printable(name), named)
    return [events[number] for number in sorted(events)]


def _printable(padded: bytes) -> str:
    """A record may come from anywhere, and its text goes to a terminal."""
    text = padded.rstrip(b"\0").decode(errors="replace")
    return "".join(char if char.isprintable() or char == "\n" else "?" for char in text)
