"""The commands: arguments and printing. Each imports what it needs only when it runs, so that `--help` is quick."""

import os
import sys

import typer

import ekiden
from ekiden.cli.bench import bench
from ekiden.cli.chat import chat
from ekiden.cli.disaggregated import disaggregated
from ekiden.cli.inspect import inspect
from ekiden.cli.serve import serve
from ekiden.cli.simulate import simulate
from ekiden.cli.stress import stress
from ekiden.core.errors import EkidenError

app = typer.Typer(
    help="Ekiden, an LLM inference server. Every flag takes - or _ between its words.",
    context_settings={
        "token_normalize_func": lambda name: name.replace("-", "_"),
        "help_option_names": ["-h", "--help"],
    },
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
_COMMANDS = (serve, disaggregated, chat, bench, simulate, inspect, stress)
for _command in _COMMANDS:
    app.command()(_command)


def with_command(arguments: list[str]) -> list[str]:
    """`trtllm-serve MODEL` names no command. A bare word that is no folder is left alone, as a misspelt one."""
    first = arguments[0] if arguments else "--help"
    if first == "--help" or first in (command.__name__ for command in _COMMANDS):
        return arguments
    return ["serve", *arguments] if first.startswith("--") or "/" in first or os.path.isdir(first) else arguments


def main() -> None:
    if sys.argv[1:] == ["--version"]:
        print(f"ekiden {ekiden.__version__}")
        return
    try:
        app(with_command(sys.argv[1:]), prog_name="ekiden")
    except EkidenError as error:
        sys.exit(f"error: {error}")
