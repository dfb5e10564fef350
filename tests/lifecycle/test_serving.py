"""A real cluster's health, listeners and clients, and its end."""

import json
import os
import random
import socket
import stat
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from ipaddress import ip_address
from pathlib import Path

import psutil
import pytest
import zmq

from tests.front.helpers import eventually, frozen
from tests.lifecycle.helpers import PATH, is_alive, seeded, tokens_of

pytestmark = pytest.mark.slow


def sockets_of(server, kind):
    front = psutil.Process(server.process.pid)
    return [one for process in (front, *front.children(recursive=True)) for one in process.net_connections(kind)]


def socket_paths(server):
    return {one.laddr for one in sockets_of(server, "unix") if one.laddr}


@pytest.mark.parametrize(
    ("path", "body"),
    [(PATH, seeded(1, 4000, 1)), ("/tokenize", {"prompt": " runners" * 260_000})],
    ids=["prefill", "text"],
)
def test_health_stays_green_during_long_work(cluster, path, body):
    with ThreadPoolExecutor(1) as pool:
        working, statuses = pool.submit(cluster.json, path, body), []
        while not working.done():
            # A pending request shows that the front answered in the midst of the work.
            if cluster.metric("ekiden_pending_requests"):
                statuses.append(cluster.fetch("/health")[0])
        assert working.result() and set(statuses) == {200}


def test_health_is_red_while_the_workers_are_frozen(cluster):
    with frozen(*(worker["pid"] for worker in cluster.workers())):
        eventually(lambda: cluster.fetch("/health")[0] == 503)
    cluster.wait_for_workers(2)
    assert cluster.fetch("/health")[0] == cluster.fetch("/health_generate")[0] == 200


@pytest.mark.parametrize("stream", [False, True])
def test_a_hang_up_stops_the_work(cluster, stream):
    def generated():
        return cluster.worker("generation")["generated_tokens"]

    before, connection = generated(), HTTPConnection("127.0.0.1", cluster.port)
    connection.request("POST", PATH, json.dumps({**seeded(2, 8, 4000), "n": 4, "stream": stream}))
    eventually(lambda: generated() > before)
    connection.close()
    cluster.wait_until_clean()
    assert generated() - before < 4 * 4000 and not cluster.metric("ekiden_pending_requests")


def test_every_listener_is_loopback_or_private(cluster):
    listeners = [one.laddr for one in sockets_of(cluster, "inet") if not one.raddr]
    assert listeners and all(ip_address(address.ip).is_loopback for address in listeners)
    folders = {Path(path).parent for path in socket_paths(cluster)}
    assert folders and all(stat.S_IMODE(folder.stat().st_mode) == 0o700 for folder in folders)


def test_junk_is_dropped(cluster):
    expected, ids = cluster.json(PATH, seeded(3))["choices"], [worker["id"] for worker in cluster.workers()]
    frames = [b"", b"\x91\x80", b"\x91" * 9999, *(random.Random(seed).randbytes(64) for seed in range(9))]
    paths = [path for path in socket_paths(cluster) if os.path.basename(path) == "worker"]
    with zmq.Context() as context:
        for path in paths:
            with socket.socket(socket.AF_UNIX) as raw, context.socket(zmq.DEALER) as dealer:
                raw.connect(path)
                raw.sendall(b"".join(frames))
                dealer.connect(f"ipc://{path}")
                for frame in frames:
                    dealer.send(frame)
    eventually(lambda: cluster.log().count("dropped a malformed message") == 2 * len(frames))
    assert cluster.json(PATH, seeded(3))["choices"] == expected
    assert [worker["id"] for worker in cluster.workers()] == ids


def test_latencies_are_counted_once_a_choice(cluster):
    names = ["time_to_first_token", "time_per_output_token", "request_duration", "queue_time", "transfer_time"]

    def read(suffix):
        return [cluster.metric(f"ekiden_{name}_seconds_{suffix}") for name in names]

    counts, sums = read("count"), read("sum")
    timings = cluster.json(PATH, seeded(4, max_tokens=11))["timings"]
    assert read("count") == [count + 1 for count in counts]
    first, each, whole, queue, transfer = (1000 * (now - then) for now, then in zip(read("sum"), sums, strict=True))
    expected = [timings["decode_ms"], timings["decode_ms"], timings["queue_ms"], timings["transfer_ms"]]
    assert [10 * each, whole - first, queue, transfer] == pytest.approx(expected, abs=0.01)
    assert cluster.worker()["pool_shares"] == {"full": 1.0}


def test_a_prefix_that_both_workers_hold_counts_as_cached_once(cluster):
    def read():
        return cluster.metric("ekiden_prompt_tokens_total"), cluster.metric("ekiden_cached_tokens_total")

    prompt, cached = read()
    usages = [cluster.json(PATH, seeded(6, length))["usage"] for length in (200, 400)]
    reused = sum(usage["prompt_tokens_details"]["cached_tokens"] for usage in usages)
    assert reused and read() == (prompt + 600, cached + reused)


def test_sigterm_lets_live_requests_finish(cluster):
    """The last test of this file, as it ends the cluster."""
    body, workers = seeded(5, max_tokens=300), [psutil.Process(worker["pid"]) for worker in cluster.workers()]
    expected = tokens_of([cluster.json(PATH, body)])
    with ThreadPoolExecutor(1) as pool:
        with frozen(*(worker.pid for worker in workers)):
            chunks, whole = cluster.stream(PATH, body), pool.submit(cluster.json, PATH, body)
            eventually(lambda: cluster.metric("ekiden_pending_requests") == 2)
            cluster.process.terminate()
            eventually(lambda: "draining" in cluster.fetch("/health")[1])
            assert cluster.fetch("/health")[0] == cluster.fetch(PATH, body)[0] == 503
            assert not cluster.json("/cluster_info")["is_ready"]
        assert tokens_of(chunks) == tokens_of([whole.result()]) == expected
    assert cluster.process.wait(30) == 0 and not any(map(is_alive, workers))
