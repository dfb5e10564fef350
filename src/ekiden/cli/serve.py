"""`ekiden serve`."""

import signal
import socket
from contextlib import suppress
from typing import Annotated, Any

import typer

from ekiden.cli.flags import MODEL_HELP, engine_flags
from ekiden.core.config import parse_options
from ekiden.core.errors import StartupError


@engine_flags
def serve(
    model: Annotated[str, typer.Argument(help=MODEL_HELP)],
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")] = 8000,
    served_model_name: Annotated[
        str | None, typer.Option("--served_model_name", help="The model's name in the API; MODEL if not given.")
    ] = None,
    *,
    options: dict[str, Any],
) -> None:
    """Serve a model over the OpenAI API."""
    from ekiden.front.launch import WorkerProcess

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt), _listen(host, port) as listener, WorkerProcess() as worker:
        # From here to `wait_ready` the worker is busy importing torch and loading, so the front's start costs no time.
        from ekiden.front.model import load_model

        loaded = load_model(model, parse_options(options), worker)
        from ekiden.front.http.server import run_server

        if loaded.tokenizer:
            loaded.tokenizer.template.warm_up()
        worker.wait_ready()
        run_server(listener, loaded, worker.address, served_model_name or model)


def _listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        reason = str(error.strerror).partition(" (while")[0]
        raise StartupError(f"cannot listen on {host}:{port}: {reason}; choose another --host or --port") from None
