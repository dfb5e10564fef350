"""`ekiden inspect`."""

import sys
from pathlib import Path
from typing import Annotated

import msgspec
import typer

from ekiden.cli.flags import Json
from ekiden.core.errors import EkidenError


def inspect(
    path: Annotated[Path | None, typer.Argument(help="A run's folder or one record; else the latest run.")] = None,
    last: Annotated[int, typer.Option(min=1, help="How many steps and transfers to show for each process.")] = 10,
    json: Json = False,
    perfetto: Annotated[Path | None, typer.Option(help="Also write a timeline for ui.perfetto.dev here.")] = None,
) -> None:
    """Show what a run's processes are doing, or were doing when they ended."""
    from ekiden.tools.inspect.perfetto import trace
    from ekiden.tools.inspect.summary import load_records, summarize
    from ekiden.tools.inspect.text import render

    records, problems = load_records(path)
    for problem in problems:
        print(f"warning: {problem}", file=sys.stderr)
    if perfetto:
        try:
            perfetto.write_bytes(msgspec.json.encode(trace(records)))
        except OSError as error:
            raise EkidenError(f"cannot write {perfetto}: {error.strerror}") from None
    processes = [summarize(record, last) for record in records]
    print(msgspec.json.encode({"processes": processes}).decode() if json else "\n".join(render(processes)))
