"""`ekiden serve`."""

import logging
import signal
from contextlib import ExitStack, suppress
from typing import Annotated, Any

import typer
from msgspec import structs

from ekiden.cli.flags import MODEL_HELP, ApiKey, ClusterKey, engine_flags
from ekiden.core.cluster_config import FleetOptions, RegistryConfig, parse_role, split_options
from ekiden.core.errors import StartupError
from ekiden.core.messages import Peering

logger = logging.getLogger(__name__)


@engine_flags
def serve(
    model: Annotated[str, typer.Argument(help=MODEL_HELP)],
    host: Annotated[str, typer.Option(help="The address to listen on. Off loopback, set an API key.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port; the log names it.")] = 8000,
    served_model_name: Annotated[
        str | None, typer.Option("--served_model_name", help="The model's name in the API; MODEL if not given.")
    ] = None,
    server_role: Annotated[
        str | None, typer.Option("--server_role", help="CONTEXT, GENERATION or BOTH: be one member of a cluster.")
    ] = None,
    disagg_cluster_uri: Annotated[
        str | None,
        typer.Option("--disagg_cluster_uri", help="Register with a front, http://host:port, or in etcd://host:port."),
    ] = None,
    cluster_key: ClusterKey = None,
    api_key: ApiKey = None,
    *,
    options: dict[str, Any],
    registry: RegistryConfig,
) -> None:
    """Serve a model over the OpenAI API."""
    from ekiden.front.fleet import Fleet
    from ekiden.front.network import address_of, listen

    fleet_options, checked = split_options(options, FleetOptions)
    registry = structs.replace(registry, cluster_uri=disagg_cluster_uri or registry.cluster_uri)
    key = _member_key(fleet_options, host, registry, cluster_key) if server_role else None
    if disagg_cluster_uri and not server_role:
        raise StartupError("--disagg_cluster_uri needs --server_role")
    if (
        not server_role
        and "cache_transceiver_config" in options
        and len(fleet_options.roles()) == 1
        and not fleet_options.ray
    ):
        key = _key_without_role(host, cluster_key)
    roles = [parse_role(server_role)] if server_role else fleet_options.roles()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt), ExitStack() as stack:
        listener = stack.enter_context(listen(host, port))
        address = address_of(listener)
        fleet = stack.enter_context(Fleet(roles, fleet_options, Peering(host=address.host, key=key) if key else None))
        # From here on the workers are busy importing torch and loading, so the front's start costs no time.
        from ekiden.front.model import load_model

        loaded = load_model(model, checked, fleet.load, served_model_name)
        from ekiden.front.http.routes import make_app
        from ekiden.front.http.server import run_server
        from ekiden.front.members.member import Membership

        if loaded.tokenizer:
            loaded.tokenizer.template.warm_up()
        app_for = Membership(address, key, registry).make_app if key else make_app
        run_server(listener, fleet.open_front(loaded), app_for, api_key)


def _member_key(fleet_options: FleetOptions, host: str, registry: RegistryConfig, given: str | None) -> str:
    from ekiden.front.members.key import choose_key

    if fleet_options.ray:
        raise StartupError("a server with --server_role runs its worker itself; it cannot be placed by Ray")
    if len(fleet_options.roles()) > 1:
        raise StartupError("a server with --server_role has one worker; start one server for each member")
    return choose_key(given, [host, *(address.host for address in registry.addresses())])


def _key_without_role(host: str, given: str | None) -> str | None:
    """TensorRT-LLM marks a member by its `cache_transceiver_config` alone. Lone servers often have one too."""
    from ekiden.front.members.key import choose_key

    try:
        return choose_key(given, [host])
    except StartupError as error:
        logger.warning("this server cannot be a member of a cluster: %s", error)
        return None
