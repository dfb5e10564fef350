"""Reading a trace of requests: Mooncake's JSON lines, or Azure's CSV."""

import codecs
import csv
import io
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from datetime import UTC, datetime
from itertools import count, islice
from pathlib import Path
from typing import Annotated, NamedTuple

import msgspec
from msgspec import Meta, Struct

from ekiden.core.errors import EkidenError

# The tokens that one of `hash_ids` may stand for. A file does not say, so the first that fits all its lines is taken.
HASH_BLOCKS = (512, 256, 128, 64, 32, 16, 1024)
MAX_LINE_CHARS = 2**24
MAX_SECONDS = 1e10
CSV_COLUMNS = ("TIMESTAMP", "ContextTokens", "GeneratedTokens")


class Arrival(NamedTuple):
    at_sec: float
    input_len: int
    output_len: int
    # The prompt, as (id, tokens). Parts with one id begin with the same tokens; ids are small and above 0.
    parts: tuple[tuple[int, int], ...]


class _Row(Struct):
    timestamp: Annotated[float, Meta(ge=0, le=1000 * MAX_SECONDS)]  # in milliseconds
    input_length: Annotated[int, Meta(ge=1, le=2**31)]
    output_length: Annotated[int, Meta(ge=0, le=2**31)]
    hash_ids: list[int | str] = []


def read_trace(path: Path, most: int | None = None, speed: float = 1.0) -> list[Arrival]:
    """The file's first `most` requests, in order of time from 0, arriving `speed` times as fast."""
    if not 0.001 <= speed < math.inf:
        raise EkidenError(f"--speed must be finite and at least 0.001, not {speed}")
    try:
        rows = dict(islice(_rows(read_lines(path)), most))
        if not rows:
            raise ValueError("it holds no request")
        block = _hash_block(rows)
    except ValueError as error:
        raise EkidenError(f"cannot read the trace {path}: {error}") from None
    ordered = sorted(rows.values(), key=lambda row: row.timestamp)
    ids: dict[int | str, int] = {}
    new_ids, arrivals = count(1), []
    for row in ordered:
        parts = [
            (ids.setdefault(name, next(new_ids)), min(block, row.input_length - index * block))
            for index, name in enumerate(row.hash_ids)
        ]
        if (rest := row.input_length - block * len(parts)) > 0:
            parts.append((next(new_ids), rest))
        at_sec = (row.timestamp - ordered[0].timestamp) / 1000 / speed
        # A reply that was logged as empty still took the step that gave its stop token.
        arrivals.append(Arrival(at_sec, row.input_length, max(row.output_length, 1), tuple(parts)))
    return arrivals


def read_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Those that are not blank, with their numbers. Whatever goes wrong is a `ValueError`."""
    try:
        with path.open("rb") as raw:
            wide = raw.peek(2)[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)  # as PowerShell saves text
            with io.TextIOWrapper(raw, "utf-16" if wide else "utf-8-sig", errors="replace") as text:
                for number, line in enumerate(iter(lambda: text.readline(MAX_LINE_CHARS), ""), 1):
                    if len(line) == MAX_LINE_CHARS:
                        raise ValueError(f"line {number} is longer than {MAX_LINE_CHARS:,} characters")
                    if line.strip(" \t\n,;"):  # spreadsheets leave rows of empty cells
                        yield number, line
    except OSError as error:
        raise ValueError(error.strerror) from None


def _rows(lines: Iterable[tuple[int, str]]) -> Iterator[tuple[int, _Row]]:
    """By line number."""
    parse: Callable[[str], _Row] | None = None
    for number, line in lines:
        try:
            if parse is None and not line.lstrip().startswith("{"):
                parse = _Table(line).parse
                continue
            parse = parse or msgspec.json.Decoder(_Row, strict=False).decode
            yield number, parse(line)
        except (msgspec.DecodeError, csv.Error, ValueError, RecursionError) as error:
            raise ValueError(f"line {number}: {error}") from None


class _Table:
    def __init__(self, header: str) -> None:
        self._delimiter = max(",;\t", key=header.count)
        names = [name.lower() for name in self._cells(header)]
        if not all(column.lower() in names for column in CSV_COLUMNS):
            raise ValueError(f"expected a JSON object, or a CSV header with {', '.join(CSV_COLUMNS)}: {header[:80]!r}")
        self._columns = [names.index(column.lower()) for column in CSV_COLUMNS]

    def parse(self, line: str) -> _Row:
        cells = self._cells(line)
        if len(cells) <= max(self._columns):
            raise ValueError(f"expected {max(self._columns) + 1} columns, and found {len(cells)}")
        time, inputs, outputs = (cells[column] for column in self._columns)
        values = {"timestamp": 1000 * _seconds(time), "input_length": inputs, "output_length": outputs}
        try:
            return msgspec.convert(values, _Row, strict=False)
        except msgspec.ValidationError:
            raise ValueError(
                f"expected a time and two counts of tokens, the first above 0: {line.strip()[:80]!r}"
            ) from None

    def _cells(self, line: str) -> list[str]:
        return [cell.strip() for cell in next(csv.reader([line], delimiter=self._delimiter, skipinitialspace=True))]


def _seconds(text: str) -> float:
    with suppress(ValueError):
        return float(text)
    try:
        time = datetime.fromisoformat(text)
    except ValueError:
        raise ValueError(f"{text[:40]!r} is neither seconds nor a time such as 2023-11-16 18:15:46.68") from None
    return time.replace(tzinfo=time.tzinfo or UTC).timestamp()


def _hash_block(rows: dict[int, _Row]) -> int:
    def first_misfit(block: int) -> float:
        """A prompt's last, partial block may or may not have an id."""
        misfits = (
            number
            for number, row in rows.items()
            if row.hash_ids and not row.input_length // block <= len(row.hash_ids) <= -(-row.input_length // block)
        )
        return next(misfits, math.inf)

    block = max(HASH_BLOCKS, key=first_misfit)
    if (number := first_misfit(block)) < math.inf:
        row = rows[int(number)]
        raise ValueError(
            f"line {number}: {len(row.hash_ids)} hash_ids of {block} tokens do not make {row.input_length}"
        )
    return block
