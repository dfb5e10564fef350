"""The commands: arguments and printing. Each imports what it needs only when it runs, so that `--help` is quick."""

import sys

import typer

from ekiden.cli.bench import bench
from ekiden.cli.chat import chat
from ekiden.cli.disaggregated import disaggregated
from ekiden.cli.inspect import inspect
from ekiden.cli.serve import serve
from ekiden.cli.stress import stress
from ekiden.core.errors import EkidenError

app = typer.Typer(
    help="Ekiden, an LLM inference server. Every flag takes - or _ between its words.",
    context_settings={"token_normalize_func": lambda name: name.replace("-", "_")},
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(serve)
app.command()(disaggregated)
app.command()(chat)
app.command()(bench)
app.command()(inspect)
app.command()(stress)


def main() -> None:
    try:
        app(prog_name="ekiden")
    except EkidenError as error:
        sys.exit(f"error: {error}")
