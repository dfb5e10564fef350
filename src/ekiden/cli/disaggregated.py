"""`ekiden disaggregated`."""

import logging
import signal
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from ekiden.cli.flags import ApiKey, ClusterKey, LogLevel, read_yaml, start_logging
from ekiden.core.cluster_config import parse_cluster
from ekiden.core.errors import StartupError

logger = logging.getLogger(__name__)


def disaggregated(
    config: Annotated[Path, typer.Option("-c", "--config", "--config_file", help="The cluster's YAML file.")],
    cluster_key: ClusterKey = None,
    api_key: ApiKey = None,
    log_level: LogLevel = None,
) -> None:
    """Serve the OpenAI API in front of members that were started separately."""
    from ekiden.front.members.key import choose_key
    from ekiden.front.network import listen

    start_logging(log_level)
    cluster = parse_cluster(read_yaml(config))
    hosts = [address.host for servers in cluster.servers.values() for address in servers.addresses()]
    if not hosts and not cluster.registry:
        raise StartupError(f"{config} names no members: give 'urls' in its sections, or 'disagg_cluster'")
    key = choose_key(cluster_key, [*hosts, cluster.front.hostname] if cluster.registry else hosts)
    if keys := sorted({key for role in cluster.servers for key in cluster.member_values(role)}):
        logger.info("members take %s from this file only if it is their --config too", ", ".join(keys))
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt), listen(cluster.front.hostname, cluster.front.port) as listener:
        from ekiden.front.http.server import run_server
        from ekiden.front.members.roster import Roster

        roster = Roster(cluster, key)
        run_server(listener, roster.open_front(), roster.make_app, api_key)
