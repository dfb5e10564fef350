"""Real workers, two fronts and etcd, each on a host of its own, while the network fails."""

import json
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from types import SimpleNamespace

import pytest

from tests.fleet.helpers import etcd, needs_etcd, problems, worker_ids
from tests.fleet.network import needs_namespaces, private_network
from tests.front import helpers
from tests.front.helpers import EKIDEN, eventually

pytestmark = [pytest.mark.slow, needs_etcd, needs_namespaces]

CONFIG = {
    "load_format": "dummy",
    "device": "cpu",
    "cpu_threads": 1,
    "kv_cache_config": {"max_tokens": 16384},
    "cache_transceiver_config": {"backend": "TCP"},
}
TIMING = {"heartbeat_interval_sec": 0.5, "inactive_timeout_sec": 3}


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fleet")
    model = helpers.write_model(folder / "model", num_hidden_layers=2, max_position_embeddings=1000)

    def start(*arguments):
        host = network.add_host()
        path = folder / f"{host.address}.yaml"
        path.write_text(json.dumps({**CONFIG, "hostname": host.address, "disagg_cluster": registry}))
        server = stack.enter_context(helpers.start((*host.prefix, *EKIDEN), folder, *arguments, "--config", path))
        server.host = host
        return server

    def member(role):
        server = start("serve", model, "--server_role", role, "--host", "0.0.0.0")
        server.url = f"http://{server.host.address}:8000"
        return server

    with private_network() as network, ExitStack() as running_etcd, ExitStack() as stack:
        store = network.add_host()
        registry = {"cluster_uri": f"etcd://{store.address}:2379", **TIMING}
        start_etcd = partial(etcd, folder / "etcd", store.address, 2379, 2380, store.prefix)
        members = [member(role) for role in ("CONTEXT", "GENERATION", "GENERATION")]
        running_etcd.enter_context(start_etcd())
        fronts = [start("disaggregated") for _ in range(2)]
        for front in fronts:
            front.wait_for_workers(3)

        @contextmanager
        def etcd_down():
            running_etcd.close()
            yield
            running_etcd.enter_context(start_etcd())

        yield SimpleNamespace(network=network, store=store, members=members, fronts=fronts, etcd_down=etcd_down)


@contextmanager
def stress(network, front, seed):
    """Yields its report, which is filled in at the end."""
    flags = ["--url", front.url, "--requests", "200", "--concurrency", "32", "--seed", str(seed), "--json"]
    report = {}
    with subprocess.Popen([*network.router.prefix, *EKIDEN, "stress", *flags], stdout=subprocess.PIPE) as process:
        try:
            yield report
            report |= json.loads(process.communicate()[0])
        finally:
            process.kill()
    assert report["passed"], report["failures"]


def test_stress_passes_through_a_partition_and_a_restart_of_etcd(fleet):
    network, fronts, (context, kept, cut) = fleet.network, fleet.fronts, fleet.members
    everyone, cut_id = worker_ids(fronts[0]), cut.worker()["id"]
    others = [fleet.store, *(one.host for one in (context, kept, *fronts))]
    with stress(network, fronts[0], 1) as first, stress(network, fronts[1], 2) as second:
        for front in fronts:
            eventually(lambda front=front: all(one["routed_requests"] for one in front.workers("generation")))
        with network.partition([cut.host], others):
            for front in fronts:
                front.wait_for_workers(2, without=[cut_id])
            eventually(lambda: "does not answer" in problems(cut))
            with fleet.etcd_down():
                eventually(lambda: all("cannot be reached" in problems(one) for one in (*fronts, kept)))
    for front, report in zip(fronts, (first, second), strict=True):
        assert report["moved_requests"] and report["fetched_tokens"]
        assert front.wait_for_workers(3) and worker_ids(front) == everyone
        assert front.log().count("lost worker") == 1


def test_a_worker_that_cannot_reach_its_peer_computes_instead(fleet):
    """It is told by the network, long before kv_transfer_timeout_ms, and does not try again at once."""
    front, (context, kept, _) = fleet.fronts[0], fleet.members
    front.wait_for_workers(3)
    body = {"prompt": list(range(10, 210)), "max_tokens": 8, "logprobs": 1, "ignore_eos": True}
    expected, before = context.json("/v1/completions", body)["choices"], kept.worker()
    with fleet.network.partition([context.host], [kept.host]):
        for number in range(4):  # the two generation workers take turns
            assert front.json("/v1/completions", {**body, "cache_salt": str(number)})["choices"] == expected
        assert "it cannot be reached" in kept.log() and len(front.workers()) == 3
        assert kept.worker()["missed_fetches"] == before["missed_fetches"] + 1
        assert kept.worker()["generated_tokens"] == before["generated_tokens"] + 16
        front.wait_until_clean()


def test_requests_outlast_their_fronts_loss_of_every_worker(fleet):
    front, other = fleet.fronts
    front.wait_for_workers(3)
    body = {"prompt": [10, 11], "max_tokens": 8, "ignore_eos": True, "return_token_ids": True}
    with ThreadPoolExecutor(6) as pool:
        with fleet.network.partition([front.host], [one.host for one in fleet.members]):
            replies = [pool.submit(front.json, "/v1/completions", body) for _ in range(6)]
            front.wait_for_workers(0)
            expected = other.json("/v1/completions", body)["choices"]
        assert [reply.result()["choices"] for reply in replies] == 6 * [expected]
    front.wait_for_workers(3)
    front.wait_until_clean()
