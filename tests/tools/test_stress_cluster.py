"""`ekiden stress` against real workers."""

import json
import subprocess
import sys

import pytest

from tests.front import helpers

pytestmark = pytest.mark.slow

# While the file that $DAMAGE names exists, every page that a worker pulls has one bit flipped, always the same one.
DAMAGING_WORKER = """
import os, runpy
from ekiden.worker.memory.movers import HostMover
def copy(self, address, spans, copy=HostMover.copy):
    copy(self, address, spans)
    if os.path.exists(os.environ["DAMAGE"]):
        for _, start, _ in spans.tolist():
            self._view[start + 1] ^= 0x80
HostMover.copy = copy
runpy.run_module("ekiden.worker", run_name="__main__")
"""
EKIDEN = (
    sys.executable,
    "-c",
    "from ekiden import cli; from ekiden.front import launch; "
    f"launch.WORKER_COMMAND = {(sys.executable, '-c', DAMAGING_WORKER)}; cli.main()",
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("stress")


@pytest.fixture(scope="module")
def cluster(folder):
    model = helpers.write_model(folder / "model", num_hidden_layers=2, max_position_embeddings=1000)
    flags = ["--load_format", "dummy", "--device", "cpu", "--prefill", 1, "--decode", 1, "--port", 0]
    with helpers.start(EKIDEN, folder, "serve", model, *flags, DAMAGE=folder / "damage") as server:
        yield server


def stress(cluster, *flags):
    command = [
        *helpers.EKIDEN,
        "stress",
        "--url",
        cluster.url,
        "--requests",
        "60",
        "--concurrency",
        "64",
        "--seed",
        "1",
    ]
    return subprocess.run([*command, *flags], capture_output=True, text=True)


def test_a_sound_cluster_passes_twice_with_one_seed(cluster):
    result = stress(cluster, "--json")
    assert result.returncode == 0, result.stdout + result.stderr
    report = json.loads(result.stdout)
    assert report["verified"] == 48 and report["fetched_tokens"] and report["hung_up"] and report["validated"]
    assert 'route="/v1/chat/completions",status="200"' in cluster.fetch("/metrics")[1]
    again = stress(cluster)
    assert again.returncode == 0 and again.stdout.endswith("PASSED\n"), again.stdout + again.stderr


def test_a_corrupted_transfer_fails_though_it_spoils_the_rerun_alike(cluster, folder):
    (folder / "damage").touch()
    try:
        result = stress(cluster, "--json")
    finally:
        (folder / "damage").unlink()
    assert result.returncode == 1, result.stderr
    failures = json.loads(result.stdout)["failures"]
    assert all(failure.startswith("seed 1, request ") for failure in failures)
    assert any("computed without a transfer" in failure for failure in failures)
