"""Clusters that a front launches: scripted workers as real processes, with real signals."""

import os
import signal
import time

import psutil
import pytest

from ekiden import LLM, RequestError, SamplingParams, StartupError, WorkerError
from ekiden.core.config import Options
from ekiden.core.messages import Hello, PeerLost
from ekiden.front import fleet, launch, prepare
from ekiden.front.model import load_model
from ekiden.front.params import Scheduling
from ekiden.front.text.tokenizer import Tokenizer
from tests.front.helpers import SCRIPTED_EKIDEN, TEXT, eventually, frozen, messages_received, serve, submits
from tests.routing.helpers import worker as worker_info

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("scripted", "nothing_is_left")]

PROMPT = list(range(10, 110))
TWICE = SamplingParams(max_tokens=2 * len(PROMPT))


@pytest.fixture(autouse=True)
def short_grace(monkeypatch):
    monkeypatch.setattr(launch, "EXIT_GRACE_SEC", 0.5)


def workers(llm, role=None):
    return [worker for worker in llm.cluster_info()["workers"] if role in (None, worker["role"])]


def ids(llm):
    return {worker["id"] for worker in workers(llm)}


def hold(llm, prompt=PROMPT, params=TWICE):
    """A stream that has stalled after one round of its prompt, and its worker."""
    result = llm.generate_async(prompt, params, streaming=True, cache_salt="hold")
    next(step for step in result if step.outputs[0].length == len(step.prompt_token_ids))
    return result, next(worker for worker in workers(llm) if worker["running"])


def commands(model):
    return [command for message in messages_received(model) for command in message]


def test_a_lone_worker_is_not_asked_for_its_cache(model):
    with LLM(model) as llm:
        assert llm.generate(PROMPT).timings.worker in ids(llm)
    assert (commands(model)[0], submits(model)[0].fetch) == (Hello(follow_cache=False), None)


def test_a_request_goes_to_a_decode_worker_and_names_a_prefill_worker(model):
    with LLM(model, prefill=1, decode=2) as llm:
        first, again = llm.generate(PROMPT), llm.generate(PROMPT)
        [context] = workers(llm, "context")
    assert [submit.fetch and submit.fetch.peer.id for submit in submits(model)] == [context["id"], None]
    assert first.timings.worker == again.timings.worker != context["id"]
    assert (first.timings.transfer_ms, again.timings.transfer_ms) == (3.0, 0.0)


def test_a_conversation_keeps_its_worker(model):
    with LLM(model, workers=3, router="conversation") as llm:
        names = [{"conversation_id": name} for name in "abcaabcc"]
        results = llm.generate([[9]] * len(names), conversation_params=names)
        with pytest.raises(RequestError, match="conversation_params"):
            llm.generate([9], conversation_params={"id": "a"})
    homes = {(name["conversation_id"], result.timings.worker) for name, result in zip(names, results, strict=True)}
    assert len(homes) == len({worker for _, worker in homes}) == 3


@pytest.mark.parametrize("count", [1, 2])
def test_a_killed_workers_stream_goes_on_and_the_worker_is_restarted(model, count):
    params = SamplingParams(max_tokens=200, temperature=1, seed=7, ignore_eos=True, logprobs=2, prompt_logprobs=1)
    with LLM(model, workers=count) as llm:
        plain = llm.generate(PROMPT, params)
        result, victim = hold(llm, params=params)
        os.kill(victim["pid"], signal.SIGKILL)
        assert result.result().outputs == plain.outputs
        assert result.timings.worker != victim["id"] and llm.cluster_info()["moved_requests"] == 1
        eventually(lambda: len(ids(llm) - {victim["id"]}) == count)
    assert commands(model).count(PeerLost(victim["id"])) == count - 1


def test_a_half_matched_stop_string_survives_a_move(model):
    with LLM(model, workers=2) as llm:
        result, victim = hold(llm, TEXT, SamplingParams(max_tokens=1000, stop="or notthe rel"))
        assert result.outputs[0].text == TEXT.removesuffix("or not")
        os.kill(victim["pid"], signal.SIGKILL)
        output = result.result().outputs[0]
    assert (output.text, output.stop_reason) == (TEXT.removesuffix("or not"), "or notthe rel")


def test_a_poisonous_request_takes_three_workers_at_most(model):
    with LLM(model, workers=4) as llm:
        before = ids(llm)
        with pytest.raises(WorkerError, match="3 workers have died"):
            llm.generate([9], cache_salt="poison")
        assert len(submits(model)) == 3 and ids(llm) & before
        assert llm.generate([9]).finished


def test_a_frozen_worker_is_given_up_and_rejoins_when_it_thaws(model, monkeypatch):
    monkeypatch.setattr(fleet, "FROZEN_TIMEOUTS", 100)
    with LLM(model, workers=2, inactive_timeout_sec=1) as llm:
        before, (result, victim) = ids(llm), hold(llm)
        with frozen(victim["pid"]):
            assert result.result().outputs[0].token_ids == 2 * PROMPT
            assert ids(llm) == before - {victim["id"]}
        eventually(lambda: ids(llm) == before)
        llm.generate([[9], [9]])
        eventually(lambda: not any(worker["running"] for worker in workers(llm)))


def test_a_worker_that_stays_frozen_is_replaced(model):
    with LLM(model, inactive_timeout_sec=0.5) as llm:
        result, victim = hold(llm)
        with frozen(victim["pid"]):
            assert result.result().outputs[0].token_ids == 2 * PROMPT
            assert not psutil.pid_exists(victim["pid"])


def test_a_request_waits_for_a_worker_only_so_long(model):
    with LLM(model, inactive_timeout_sec=0.5, rejoin_timeout_sec=0.1) as llm:
        result, victim = hold(llm)
        with frozen(victim["pid"]), pytest.raises(WorkerError, match=r"within 0\.1 seconds"):
            result.result()


def test_a_worker_that_cannot_restart_is_reported_until_it_can(model):
    with LLM(model) as llm:
        result, victim = hold(llm)
        (model / "broken").touch()
        os.kill(victim["pid"], signal.SIGKILL)
        for call in (result.result, lambda: llm.generate([9])):
            with pytest.raises(WorkerError, match="the model is broken"):
                call()
        info = llm.cluster_info()
        assert not info["is_ready"] and "the model is broken" in info["problems"]["worker 1 of 1"]
        (model / "broken").unlink()
        eventually(lambda: llm.cluster_info()["is_ready"])
        assert llm.generate([9]).finished and not llm.cluster_info()["problems"]


def test_one_failure_at_the_start_ends_every_worker(model):
    (model / "broken").touch()
    with pytest.raises(StartupError, match="the model is broken"):
        LLM(model, workers=3)


def test_a_long_step_evicts_no_one(model):
    with LLM(model, inactive_timeout_sec=1) as llm:
        assert llm.generate([9], cache_salt="long step").finished
        assert llm.cluster_info()["moved_requests"] == 0


def test_a_worker_lost_while_a_request_is_prepared_is_not_chosen(model, monkeypatch):
    def kill_meanwhile():
        os.kill(victim["pid"], signal.SIGKILL)
        eventually(lambda: victim["id"] not in ids(llm))

    with LLM(model, workers=2) as llm:
        warm = llm.generate(PROMPT).timings.worker
        [victim] = [worker for worker in workers(llm) if worker["id"] == warm]
        monkeypatch.setattr(prepare, "check_token_ids", lambda *given: given[2] == "prompt" and kill_meanwhile())
        assert llm.generate(PROMPT).timings.worker != victim["id"]
        assert llm.cluster_info()["moved_requests"] == 0


def test_a_burst_on_one_prefix_spreads_and_the_load_returns_to_zero(model):
    prompt = Tokenizer(model).encode(TEXT * 20, True)
    with LLM(model, workers=3) as llm:
        llm.generate(prompt)
        results = llm.generate([prompt] * 30)
        assert {result.timings.worker for result in results} == ids(llm)
        assert [worker["routed_requests"] for worker in workers(llm)] == [0, 0, 0]
    assert any(submit.fetch and submit.fetch.max_tokens for submit in submits(model))


def test_over_http_bad_requests_a_stalled_front_and_a_dead_prefill_worker(model, tmp_path):
    body = {"prompt": PROMPT, "max_tokens": 200, "return_token_ids": True}
    with serve(SCRIPTED_EKIDEN, tmp_path, model, "--prefill=1", "--decode=1", "--inactive-timeout-sec=1") as server:
        before = [worker["id"] for worker in server.workers()]
        assert {server.fetch("/v1/completions", {**body, "cache_salt": "invalid"})[0] for _ in range(100)} == {400}
        assert server.metric("ekiden_moved_requests_total") == 0

        chunks = server.stream("/v1/completions", {**body, "cache_salt": "long step"})
        received = next(chunks)["choices"][0]["token_ids"]
        decoder = psutil.Process(server.worker("generation")["pid"])
        with frozen(server.process.pid):
            time.sleep(2)  # twice the timeout
        assert received + [token for chunk in chunks for token in chunk["choices"][0]["token_ids"]] == 2 * PROMPT
        assert [worker["id"] for worker in server.workers()] == before and "lost worker" not in server.log()

        (model / "broken").touch()
        os.kill(server.worker("context")["pid"], signal.SIGKILL)
        eventually(lambda: server.metric("ekiden_problems") == 1)
        assert server.json("/v1/completions", body)["choices"][0]["token_ids"] == 2 * PROMPT
        assert server.metric("ekiden_local_prefills_total") == 1
        assert server.fetch("/health")[0] == 200 and not server.json("/cluster_info")["is_ready"]
        server.wait_until_clean()
    assert not decoder.is_running()


def test_a_replys_length_is_settled_before_a_worker_is_chosen(model):
    loaded = load_model(str(model), Options(), None)
    pools = [
        worker_info("small", longest=256),
        worker_info("big", longest=512),
        worker_info("p", "context", longest=1024),
    ]

    def room(length, max_tokens):
        prompt, scheduling = prepare.Prompt(None, [9] * length), Scheduling(priority=0.5, cache_salt="")
        params = SamplingParams(max_tokens=max_tokens)
        [choice] = prepare.make_choices(loaded, pools, prompt, params, scheduling, False, None)
        return choice.submit.sampling.max_tokens

    assert [room(100, None), room(100, 9999), room(300, None), room(600, None)] == [156, 412, 212, 424]
    with pytest.raises(RequestError, match="the KV pool holds 1024"):
        room(1024, 1)
