import json
import shutil
import socket
import subprocess
import sys
import time

import psutil
import pytest

from ekiden.tools.simulate.fit import fit, read_reports

EKIDEN = [sys.executable, "-m", "ekiden"]
ENGINE = ["--device", "cpu", "--kernels", "reference", "--load_format", "dummy"]
WORK = ["--input-len", "20", "--output_len", "5", "--requests", "4", "--seed", "1"]


def bench(*arguments):
    return subprocess.run([*EKIDEN, "bench", *map(str, arguments)], capture_output=True, text=True)


@pytest.fixture
def config_only(checkpoint, tmp_path):
    shutil.copy(checkpoint("Llama") / "config.json", tmp_path)
    return tmp_path


@pytest.fixture
def url(config_only):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with subprocess.Popen([*EKIDEN, "serve", config_only, "--port", str(port), *ENGINE]) as server:
        try:
            while server.poll() is None and not psutil.Process(server.pid).net_connections("tcp"):
                time.sleep(0.05)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.terminate()


@pytest.mark.slow
def test_in_process_with_a_shared_prefix(config_only):
    shared = ["--prefix-len", 128, "--concurrency", 1]
    result = bench(config_only, *ENGINE, *WORK, *shared, "--ceilings", 100, 1000, "--json")
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)
    assert report["total_tokens_per_s"] * report["duration_s"] == pytest.approx(4 * (128 + 20 + 5))
    assert report["cached_tokens"] == 3 * 128
    assert report["limit"]["ceilings"] == {"read_gb_per_s": 100, "matmul_gflop_per_s": 1000}
    assert report["setup"]["options"]["speculative_config"]["max_draft_len"] == 0
    (config_only / "fit").write_text(result.stdout)
    assert fit(read_reports([config_only / "fit"])).limits().pages == report["setup"]["pages"]


@pytest.mark.slow
def test_a_cluster_has_no_limit_to_measure(config_only):
    result = bench(config_only, *ENGINE, *WORK, "--prefill", 1, "--decode", 1, "--json")
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout)["limit"] is None


@pytest.mark.slow
def test_a_server_on_this_host_gets_measured_ceilings_and_replays_a_trace(url, tmp_path):
    result = bench("--url", url, *WORK)
    assert result.returncode == 0, result.stderr
    for expected in ("4 at a time", "(0 prompt tokens cached)", "First token", "GFLOP/s"):
        assert expected in result.stdout
    rows = [{"timestamp": 0, "input_length": 65, "output_length": 3, "hash_ids": [1, own]} for own in (2, 3)]
    rows.append({"timestamp": 0, "input_length": 10**7, "output_length": 1})
    (tmp_path / "trace").write_text("\n".join(map(json.dumps, rows)))
    summary = json.loads(bench("--url", url, "--trace", tmp_path / "trace", "--concurrency", 1, "--json").stdout)
    assert (summary["requests"], summary["too_long"], summary["hit_rate"]) == (2, 1, 64 / 130)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "give a MODEL"),
        (["--url", "nowhere"], "not a URL"),
        (["--url", "nowhere", "--max_batch_size", 4], "no effect: max_batch_size"),
        (["--requests", 0], "--requests"),
    ],
)
@pytest.mark.slow
def test_bad_input(arguments, message):
    result = bench(*arguments)
    assert result.returncode and message in result.stderr and "Traceback" not in result.stderr
