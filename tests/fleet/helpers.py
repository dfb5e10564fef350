"""A real etcd, and skipping where something is missing."""

import os
import shutil
import subprocess
from contextlib import contextmanager

import pytest

from tests.front.helpers import eventually


def needs(present, what):
    return pytest.mark.skipif(not (present or os.environ.get("EKIDEN_TESTS_NEED_FLEET")), reason=f"needs {what}")


needs_etcd = needs(shutil.which("etcd"), "etcd; see scripts/setup_etcd")


@contextmanager
def etcd(folder, host, port, peer_port, prefix=()):
    """Once it serves. It keeps its data in `folder`, and ends by SIGKILL."""
    client, peer = f"http://{host}:{port}", f"http://127.0.0.1:{peer_port}"
    flags = {
        "data-dir": folder / "data",
        "listen-client-urls": client,
        "advertise-client-urls": client,
        "listen-peer-urls": peer,
        "initial-advertise-peer-urls": peer,
        "initial-cluster": f"default={peer}",
        "heartbeat-interval": 20,
        "election-timeout": 200,
    }
    folder.mkdir(exist_ok=True)
    command, log_path = [*prefix, "etcd", *(f"--{name}={value}" for name, value in flags.items())], folder / "log"
    with log_path.open("w") as log, subprocess.Popen(command, stdout=log, stderr=log) as process:
        try:
            eventually(lambda: "serving " in log_path.read_text() or process.poll() is not None)
            assert process.poll() is None, log_path.read_text()
            yield process
        finally:
            process.kill()


def problems(server):
    return " ".join(server.json("/cluster_info")["problems"].values())


def worker_ids(server):
    return {worker["id"] for worker in server.workers()}
