"""Membership in a real etcd on loopback, with scripted workers."""

import base64
import json
import shutil
import socket
import time
import urllib.request
from contextlib import ExitStack
from functools import partial

import pytest

from ekiden.front.members.etcd import Entry
from ekiden.front.seal import make_sealer
from tests.fleet.helpers import etcd, needs_etcd, problems, worker_ids
from tests.front import helpers
from tests.front.helpers import CLUSTER_KEY, SCRIPTED_EKIDEN, disaggregated, eventually, free_port, frozen

pytestmark = [pytest.mark.slow, needs_etcd]

TIMEOUT_SEC = 3
FOLDER = b"/ekiden/relay/members"


def ask(port, method, **fields):
    body = json.dumps({name: base64.b64encode(value).decode() for name, value in fields.items()}).encode()
    with urllib.request.urlopen(f"http://127.0.0.1:{port}/v3/{method}", body) as response:
        return json.load(response)


def entries(port):
    return ask(port, "kv/range", key=FOLDER + b"/", range_end=FOLDER + b"0").get("kvs", [])


def section(*ports):
    uri = "etcd://" + ",".join(f"127.0.0.1:{port}" for port in ports)
    timing = {"heartbeat_interval_sec": 0.2, "inactive_timeout_sec": TIMEOUT_SEC}
    return {"cluster_uri": uri, "cluster_name": "relay", "minimal_instances": {"context_servers": 0}, **timing}


def member(folder, registry):
    (folder / "member.yaml").write_text(json.dumps({"disagg_cluster": registry}))
    model = helpers.write_model(folder / "model")
    return helpers.member(SCRIPTED_EKIDEN, folder, model, "GENERATION", "--config", folder / "member.yaml")


def test_a_fleet_outlasts_its_etcd(tmp_path):
    port = free_port()
    registry = section(free_port(), port)  # the first server is down throughout
    start_etcd = partial(etcd, tmp_path / "etcd", "127.0.0.1", port, free_port())
    with member(tmp_path, registry) as one, disaggregated(tmp_path, disagg_cluster=registry) as front:
        for server in (one, front):
            eventually(lambda server=server: f"etcd at 127.0.0.1:{port} cannot be reached" in problems(server))
        assert front.fetch("/health")[0] == 503

        with start_etcd() as process:
            [worker] = front.wait_for_workers(1)
            [entry] = entries(port)
            time.sleep(TIMEOUT_SEC + 1)
            assert entries(port) == [entry], "the lease is renewed, and nothing is written again"
            with frozen(process.pid):
                eventually(lambda: "does not answer" in problems(front))
                assert front.json("/v1/completions", {"prompt": [9]})["timings"]["worker"] == worker["id"]
        assert "lost worker" not in front.log()

        # With etcd gone for longer than a registration lasts, a link that breaks is still made again.
        with frozen(worker["pid"]):
            front.wait_for_workers(0)
            time.sleep(1)
        assert front.wait_for_workers(1)[0]["id"] == worker["id"]

        shutil.rmtree(tmp_path / "etcd")
        with start_etcd():
            eventually(lambda: entries(port) and not problems(front) and not problems(one))
            assert (worker_ids(front), front.log().count("lost worker")) == ({worker["id"]}, 1)
            one.process.kill()
            eventually(lambda: not entries(port) and "has left" in front.log() and not problems(front))


def test_only_entries_sealed_for_this_cluster_are_dialled(tmp_path):
    port = free_port()
    with ExitStack() as stack:
        stack.enter_context(etcd(tmp_path / "etcd", "127.0.0.1", port, free_port()))
        front = stack.enter_context(disaggregated(tmp_path, disagg_cluster=section(port)))
        bait, real = (stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(2))
        (host, bait_port), real_port = bait.getsockname(), real.getsockname()[1]
        good = make_sealer(CLUSTER_KEY).seal(Entry("relay", host, real_port))
        values = [
            b"",
            b"\xff.{",
            good.replace(b":%d}" % real_port, b":%d}" % bait_port),
            make_sealer("another key").seal(Entry("relay", host, bait_port)),
            make_sealer(CLUSTER_KEY).seal(Entry("another name", host, bait_port)),
            good,
        ]
        for number, value in enumerate(values):
            ask(port, "kv/put", key=FOLDER + b"/%d" % number, value=value)
        real.settimeout(60)
        for _ in range(2):  # the second call comes a retry later
            real.accept()[0].close()
        bait.setblocking(False)
        with pytest.raises(BlockingIOError):
            bait.accept()
        assert "not signed with this cluster's key" in problems(front)

        with disaggregated(tmp_path, disagg_cluster=section(front.port)) as confused:
            eventually(lambda: "does not answer as etcd" in problems(confused))
