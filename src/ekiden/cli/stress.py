"""`ekiden stress`."""

import secrets
from typing import Annotated

import msgspec
import typer
from typer import Option

from ekiden.cli.flags import Json


def stress(
    url: Annotated[str, Option(help="An Ekiden server that has no other clients.")],
    requests: Annotated[int, Option(min=1, help="How many requests to send.")] = 200,
    concurrency: Annotated[int, Option(min=1, help="Requests in flight.")] = 64,
    seed: Annotated[int | None, Option(min=0, help="Of the requests; new each time if not given.")] = None,
    api_key: Annotated[str | None, Option(envvar="EKIDEN_API_KEY", help="Sent as a bearer token.")] = None,
    json: Json = False,
) -> None:
    """Load a server with a mix of requests, and check what it answers.

    The exit code is 0 only if every request that was not cancelled succeeds, a sample of replies equals a serial rerun
    bit for bit, the cluster ends clean, and a disaggregated one has transferred pages.
    """
    import uvloop

    from ekiden.front.progress import ProgressBar
    from ekiden.tools.client import Client
    from ekiden.tools.stress import run

    seed = secrets.randbits(32) if seed is None else seed
    with ProgressBar() as bar:
        report = uvloop.run(run.stress(Client(url, api_key), requests, concurrency, seed, bar.update))
    print(msgspec.json.encode(report).decode() if json else report)
    if not report.passed:
        raise typer.Exit(1)
