"""What real workers leave in their records."""

import os
import signal
import struct
from concurrent.futures import ThreadPoolExecutor

import pytest

from ekiden import SamplingParams
from ekiden.front import launch
from tests.cluster.helpers import outputs, seeded, start, workers
from tests.flight.helpers import Faults, inspect, process
from tests.front.helpers import eventually
from tests.support.backends import CPU, REFERENCE
from tests.support.driver import drive, random_tokens, request

pytestmark = pytest.mark.slow

ONE_THREAD = {**CPU, "cpu_threads": 1}


def test_inspect_names_the_step_and_phase_after_sigstop_and_sigkill(model, root, tmp_path, monkeypatch):
    faults = Faults(tmp_path)
    monkeypatch.setattr(launch, "WORKER_COMMAND", faults.command)
    with ThreadPoolExecutor(1) as pool, start(model, ONE_THREAD, workers=2) as llm:
        # The prompt's second chunk, which is long enough to run on the worker's second thread.
        faults.order("hang", 400)
        reply = pool.submit(outputs, llm, [seeded(0, 450)])
        assert faults.struck("hang") == 2
        [pid] = [worker["pid"] for worker in workers(llm) if worker["routed_requests"]]
        assert process(root, pid)["state"] == "alive"
        for sent, state in ((signal.SIGSTOP, "stopped"), (signal.SIGKILL, "ended")):
            os.kill(pid, sent)
            eventually(lambda state=state: process(root, pid)["state"] == state)
            assert f"pid {pid}): {state} in step 2, phase compute" in inspect()
            steps = [(one["step"], one["tokens"], one["committed"]) for one in process(root, pid)["steps"]]
            assert steps == [(1, 200, True), (2, 200, False)]
        assert "SIGKILL" in process(root, pid)["ending"]
        assert len(reply.result()[0][0].token_ids) == 8
        lost = {"kind": "lost", "worker": process(root, pid)["header"]["id"], "values": {"moved_requests": 1}}
        front = process(root, os.getpid())
        assert [one["kind"] for one in front["workers"][:2]] == ["joined", "joined"]
        assert lost.items() <= front["workers"][2].items()


def test_both_sides_record_a_transfer_and_neither_a_token(model, root):
    with start(model, ONE_THREAD, prefill=1, decode=1) as llm:
        result = llm.generate("a secret of the relay, " * 5, SamplingParams(max_tokens=12, ignore_eos=True))
        pids = {worker["role"]: worker["pid"] for worker in workers(llm)}
    reader, owner = (process(root, pids[role]) for role in ("generation", "context"))
    assert [one["kind"] for one in reader["transfers"]] == ["ask", "offer", "read", "read_ended", "release", "verdict"]
    assert [one["kind"] for one in owner["transfers"]] == ["ask", "offer", "release", "verdict"]
    assert owner["transfers"][1]["values"]["pages"] == (len(result.prompt_token_ids) - 1) // 16
    assert list(reader["start_up_ms"]) == ["imports", "launch", "back end", "weights", "kernels"]
    assert "let it go" in reader["ending"]

    stored = b"".join(path.read_bytes() for path in root.glob("*/*"))
    assert b"secret" not in stored
    for tokens in (result.prompt_token_ids[1:5], result.prompt_token_ids[-4:], result.outputs[0].token_ids[:4]):
        spellings = [struct.pack(f"<4{width}", *tokens) for width in "HIQ"]
        spellings += [comma.join(map(str, tokens)).encode() for comma in (",", ", ")]
        assert not any(spelling in stored for spelling in spellings)


@pytest.mark.parametrize("backend", [REFERENCE, ONE_THREAD], ids=["reference", "cpu"])
def test_a_back_end_shows_progress_only_while_it_computes(model, backend):
    with drive(model, dtype="bfloat16", **backend) as driver:
        runner = driver.worker.runner
        driver.submit(request(random_tokens(0, 20), max_tokens=1))
        runner.forward(driver.engine.schedule(0.0))
        before = runner.ops.progress()
        assert runner.ops.progress() == before
        runner.ops.replay(runner._batch)
        assert runner.ops.progress() != before
