"""`ekiden serve`."""

import signal
from contextlib import suppress
from typing import Annotated, Any

import typer

from ekiden.cli.flags import MODEL_HELP, engine_flags
from ekiden.core.cluster_config import Layout, split_options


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
    from ekiden.front.fleet import Fleet
    from ekiden.front.network import listen

    layout, checked = split_options(options, Layout)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt), listen(host, port) as listener, Fleet(layout.roles(), layout) as fleet:
        # From here on the workers are busy importing torch and loading, so the front's start costs no time.
        from ekiden.front.model import load_model

        loaded = load_model(model, checked, fleet.load, served_model_name)
        from ekiden.front.http.routes import make_app
        from ekiden.front.http.server import run_server

        if loaded.tokenizer:
            loaded.tokenizer.template.warm_up()
        run_server(listener, fleet.open_front(loaded), make_app)
