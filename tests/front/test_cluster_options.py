"""A cluster's flags, file and key."""

import pytest
import yaml

from ekiden import LLM, StartupError, cli
from ekiden.core.cluster_config import Address, MinimalInstances, RouterConfig, Routing, parse_cluster
from ekiden.front.members.key import choose_key

FILE = """
hostname: localhost
port: 8000
backend: pytorch
max_retries: 1
free_gpu_memory_fraction: 0.25
kv_cache_config: {tokens_per_block: 16}
context_servers:
  num_instances: 2
  urls: ["localhost:8001", "http://[::1]:8003/"]
  router: {type: kv_cache_aware, tokens_per_block: 16}
  kv_cache_config: {max_tokens: 64}
generation_servers:
  urls:
  router: {type: load_balancing, use_tokens: true}
conditional_disagg_config: {max_local_prefill_length: 100}
"""


@pytest.fixture(autouse=True)
def no_key(monkeypatch, tmp_path):
    monkeypatch.delenv("EKIDEN_CLUSTER_KEY", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


def run(*arguments):
    cli.app(list(map(str, arguments)), standalone_mode=False)


def test_a_clusters_file():
    cluster = parse_cluster(yaml.safe_load(FILE))
    assert cluster.servers["context"].addresses() == [Address("localhost", 8001), Address("::1", 8003)]
    assert cluster.routing() == Routing(RouterConfig(), RouterConfig("load_balancing", use_tokens=True), 100)
    assert (cluster.registry, cluster.minimal_instances()) == (None, MinimalInstances(1, 0))
    inherited = {"free_gpu_memory_fraction": 0.25, "tokens_per_block": 16}
    assert cluster.member_values("generation")["kv_cache_config"] == inherited
    assert cluster.member_values("context")["kv_cache_config"] == {**inherited, "max_tokens": 64}


def test_a_member_in_both_sections_has_both_roles():
    cluster = parse_cluster({"context_servers": {"urls": ["a:1", "a:2"]}, "generation_servers": {"urls": ["a:2"]}})
    assert cluster.listed_roles() == {Address("a", 1): "context", Address("a", 2): "both"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "names no members"),
        ("context_server: {}", "did you mean 'context_servers'"),
        ("context_servers: [localhost:1]", "'context_servers' must hold"),
        ("context_servers: {url: [localhost:1]}", "did you mean 'urls'"),
        ("context_servers: {urls: localhost:1}", "context_servers.urls"),
        ("context_servers: {urls: [localhost]}", "host:port"),
        ("context_servers: {urls: ['localhost:99999']}", "host:port"),
        ("context_servers: {urls: ['localhost:1', 'http://localhost:1']}", "twice"),
        ("context_servers: {urls: ['localhost:1'], num_instances: 2}", "num_instances is 2"),
        ("context_servers: {router: {type: fastest}}", "context_servers.router.type"),
        ("context_servers: {router: {kind: round_robin}}", "kind"),
        ("generation_servers: {context_parallel_size: 2}", "context parallelism"),
        ("disagg_cluster: {cluster_uri: 'etcd://localhost:2379,localhost'}", "etcd://host:port"),
        ("disagg_cluster: {cluster_uri: 'etcd://root:secret@localhost:2379'}", "with no user"),
        ("disagg_cluster: {cluster_uri: 'etcd://localhost:1,0.0.0.0:1'}", "needs a key"),
        ("disagg_cluster: {heartbeat_interval_sec: 10}", "must be less"),
        ("disagg_cluster: {minimal_instances: {context: 1}}", "did you mean 'context_servers'"),
        ("disagg_cluster: {minimal_instances.context_servers: 1}", "unknown option"),
        ("port: high", "port"),
        ("hostname: 0.0.0.0\ndisagg_cluster: {}", "needs a key"),
        ("context_servers: {urls: ['0.0.0.0:1']}", "needs a key"),
    ],
)
def test_a_bad_file_is_named(tmp_path, text, message):
    (tmp_path / "disagg.yaml").write_text(text, encoding="utf-16")
    with pytest.raises(StartupError, match=message):
        run("disaggregated", "-c", tmp_path / "disagg.yaml")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--workers 0", "workers"),
        ("--prefill 2", "go together"),
        ("--workers 2 --prefill 1 --decode 1", "either"),
        ("--router fastest", "router"),
        ("--server_role PREFILL", "CONTEXT, GENERATION or BOTH"),
        ("--server_role CONTEXT --workers 2", "one worker"),
        ("--disagg_cluster_uri http://localhost:1", "needs --server_role"),
        ("--server_role CONTEXT --disagg_cluster_uri etcd://0.0.0.0:1", "needs a key"),
        ("--server_role CONTEXT --ray auto", "placed by Ray"),
        ("--ray local", "host:port"),
        ("--orchestrator_type slurm", "host:port"),
        ("--server_role CONTEXT --disagg_cluster_uri http://0.0.0.0:1", "needs a key"),
        ("--server_role CONTEXT --host 0.0.0.0", "needs a key"),
        ("--server-role CONTEXT --cluster-key short", "at least 16"),
    ],
)
def test_a_bad_flag_is_named(flags, message):
    with pytest.raises(StartupError, match=message):
        run("serve", "/missing", *flags.split())


def test_the_fronts_other_flags(tmp_path):
    (tmp_path / "disagg.yaml").write_text("num_workers: 2")
    with pytest.raises(StartupError, match="names no members"):
        run("disaggregated", "-c", tmp_path / "disagg.yaml", "-t", 600, "-r", 600, "-l", "info", "--no-telemetry")
    with pytest.raises(StartupError, match="etcd"):
        run("disaggregated", "-c", tmp_path / "disagg.yaml", "-m", "metadata.yaml")


def test_a_misspelt_keyword_is_named():
    with pytest.raises(StartupError, match="did you mean 'workers'"):
        LLM("/missing", worker=2)


def test_a_users_key_is_kept_and_must_be_private(tmp_path):
    assert choose_key(None, ["localhost", "127.0.0.2", "::1"]) == choose_key(None, [])
    [path] = (tmp_path / "ekiden").iterdir()
    path.chmod(0o644)
    with pytest.raises(StartupError, match="open to other users"):
        choose_key(None, [])
