"""`ekiden disaggregated`."""

import functools
import logging
import signal
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import typer

from ekiden.cli.flags import ApiKey, ClusterKey, LogLevel, add_flags, flag, pop_given, start_logging
from ekiden.cli.yaml_file import read_yaml
from ekiden.core.cluster_config import parse_cluster
from ekiden.core.errors import StartupError

logger = logging.getLogger(__name__)

_THEIR_FLAGS = (
    flag("metadata_server_config_file", str, "-m"),
    flag("server_start_timeout", str, "-t"),
    flag("request_timeout", str, "-r"),
    flag("schedule_style", str, "-s"),
    flag("metrics_log_interval", str),
    flag("report_addr", str),
    flag("telemetry", bool),
    flag("no_telemetry", bool),
)


@functools.partial(add_flags, flags=_THEIR_FLAGS)
def disaggregated(
    config: Annotated[Path, typer.Option("-c", "--config", "--config_file", help="The cluster's YAML file.")],
    cluster_key: ClusterKey = None,
    api_key: ApiKey = None,
    log_level: LogLevel = None,
    **theirs: Any,
) -> None:
    """Serve the OpenAI API in front of members that were started separately."""
    from ekiden.front.members.key import choose_key
    from ekiden.front.network import listen

    start_logging(log_level)
    cluster = parse_cluster(read_yaml(config) | pop_given(theirs, _THEIR_FLAGS))
    hosts = [address.host for servers in cluster.servers.values() for address in servers.addresses()]
    if not hosts and not cluster.registry:
        raise StartupError(f"{config} names no members: give 'urls' in its sections, or 'disagg_cluster'")
    if registry := cluster.registry:
        hosts += [address.host for address in registry.addresses()] if registry.in_etcd else [cluster.front.hostname]
    key = choose_key(cluster_key, hosts)
    if keys := sorted({key for role in cluster.servers for key in cluster.member_values(role)}):
        logger.info("members take %s from this file only if it is their --config too", ", ".join(keys))
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt), listen(cluster.front.hostname, cluster.front.port) as listener:
        from ekiden.front.http.server import run_server
        from ekiden.front.members.roster import Roster

        roster = Roster(cluster, key)
        run_server(listener, roster.open_front(), roster.make_app, api_key)
