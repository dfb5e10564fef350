"""Workers placed by a real Ray, which has a network of its own with nothing but loopback."""

import os
import re
import subprocess
import sys
import tempfile
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from ekiden import LLM
from ekiden.core.errors import StartupError
from tests.fleet.helpers import needs
from tests.fleet.network import needs_namespaces, private_network
from tests.front import helpers
from tests.front.helpers import EKIDEN, eventually

needs_ray = needs(find_spec("ray"), "the extra 'ray'")

HEAD = """
import ray, sys
cluster = ray.init("local", num_cpus=2, num_gpus=2, include_dashboard=False, object_store_memory=80 << 20)
print(cluster.address_info["gcs_address"], flush=True)
sys.stdin.read()
"""
PROGRAM = """
import sys
from ekiden import LLM
llm = LLM(sys.argv[1], orchestrator_type="ray", device="cpu", load_format="dummy")
print(llm.cluster_info()["workers"][0]["pid"], flush=True)
sys.stdin.read()
"""
BODY = {"prompt": list(range(10, 210)), "max_tokens": 8, "logprobs": 1, "ignore_eos": True}


@pytest.fixture(scope="module")
def cluster():
    """Its GPUs exist only in Ray's books."""
    with private_network() as network, tempfile.TemporaryDirectory(dir="/tmp") as home:
        # Without this file Ray asks the clouds' metadata servers where it runs, even with usage stats off.
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
        environment = {
            "HOME": home,
            "TMPDIR": home,
            "XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:1",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # its address is loopback, and it looks for no other
            "RAY_enable_worker_prestart": "0",
            "RAY_raylet_start_wait_time_s": "120",
            "RAY_agent_register_timeout_ms": "120000",
        }
        prefix, pipe = network.router.prefix, subprocess.PIPE
        command = [*prefix, sys.executable, "-c", HEAD]
        with psutil.Popen(command, stdin=pipe, stdout=pipe, text=True, env=os.environ | environment) as head:
            address = head.stdout.readline().strip()
            assert address
            model = helpers.write_model(Path(home, "model"))
            yield SimpleNamespace(
                address=address, head=head, home=Path(home), prefix=prefix, model=model, environment=environment
            )


def start(cluster, folder, flags):
    arguments = ["serve", cluster.model, "--port", 0, "--load_format", "dummy", "--ray", cluster.address]
    return helpers.start((*cluster.prefix, *EKIDEN), folder, *arguments, *flags.split(), **cluster.environment)


def wait_until_nothing_is_left(cluster, processes):
    def alive(process):
        with suppress(psutil.NoSuchProcess):
            return process.status() != psutil.STATUS_ZOMBIE

    eventually(lambda: not any(map(alive, processes)) and not list(cluster.home.glob("ekiden-*")))


def worker_and_keeper(worker):
    process = psutil.Process(worker["pid"])
    return [process, process.parent()]


@pytest.mark.slow
@needs_ray
@needs_namespaces
class TestOnRay:
    def test_it_serves_replaces_a_lost_worker_and_leaves_nothing_after_sigkill(self, cluster, tmp_path):
        with start(cluster, tmp_path, "--prefill 1 --decode 1 --device cpu") as server:
            first = server.json("/v1/completions", BODY)
            assert server.worker("generation")["fetched_tokens"]
            assert "libtorch" not in Path(f"/proc/{server.process.pid}/maps").read_text()
            processes = [process for worker in server.workers() for process in worker_and_keeper(worker)]
            assert set(processes) <= set(cluster.head.children(recursive=True))
            shown = [server.log(), server.fetch("/server_info")[1], server.fetch("/cluster_info")[1]]
            shown += [word for process in processes for word in process.cmdline()]
            assert not re.search("[0-9a-f]{64}", " ".join(shown)), "that looks like the cluster key"

            lost = server.worker("generation")
            worker_and_keeper(lost)[1].kill()
            workers = server.wait_for_workers(2, without=[lost["id"]])
            assert server.json("/v1/completions", BODY)["choices"] == first["choices"]
            assert server.worker("generation")["fetched_tokens"] and "restarting it" in server.log()

            processes += [process for worker in workers for process in worker_and_keeper(worker)]
            server.process.kill()
            wait_until_nothing_is_left(cluster, processes)

    def test_a_program_finds_the_cluster_and_leaves_nothing_when_it_ends(self, cluster):
        command, pipe = [*cluster.prefix, sys.executable, "-c", PROGRAM, cluster.model], subprocess.PIPE
        environment = os.environ | cluster.environment
        with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, text=True, env=environment) as program:
            processes = worker_and_keeper({"pid": int(program.stdout.readline())})
            assert processes[0] in cluster.head.children(recursive=True)
            log = program.communicate()[1]
        assert program.returncode == 0 and "Traceback" not in log, log
        wait_until_nothing_is_left(cluster, processes)

    @pytest.mark.parametrize(
        ("flags", "message"),
        [
            ("--tp_size 2 --pp_size 2 --rejoin_timeout_sec 0.5", "no node with num_gpus=4 free"),
            ("--device cuda:7", "on 127.0.0.1: device 'cuda:7' is not available"),
            ("--ray 127.0.0.1:1", "cannot join the Ray cluster '127.0.0.1:1'"),
        ],
    )
    def test_a_failed_start_names_its_cause(self, cluster, tmp_path, flags, message):
        with start(cluster, tmp_path, flags) as server:
            assert server.process.wait() == 1 and message in server.log()
        wait_until_nothing_is_left(cluster, [])


def test_a_missing_ray_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(StartupError, match="needs the extra 'ray'"):
        LLM("/missing", orchestrator_type="ray")
