"""The limits on what is taken on, and a member's drain, with scripted workers."""

import json
from contextlib import ExitStack

import pytest

from ekiden import LLM
from ekiden.core.errors import RequestError
from ekiden.front.http.bodies import MAX_NESTING, Body
from tests.front.helpers import SCRIPTED_EKIDEN, disaggregated, eventually, frozen, member, serve, submits
from tests.lifecycle.helpers import HELD, PATH, tokens_of

pytestmark = pytest.mark.slow


def test_past_the_limit_is_a_429_that_costs_no_worker(model, tmp_path):
    with serve(SCRIPTED_EKIDEN, tmp_path, model, "--max_pending_requests", 3) as server:
        worker = server.worker()
        with ExitStack() as held:
            for n in (2, 1):
                assert held.enter_context(server.open(PATH, {**HELD, "n": n, "stream": True})).status == 200
            for path in (PATH, "/v1/chat/completions", "/tokenize") * 30:
                with server.open(path, b"not even JSON, so it was not read") as response:
                    assert (response.status, response.headers["Retry-After"]) == (429, "1")
                    assert json.load(response)["error"]["type"] == "rate_limit_error"
            assert server.fetch("/health")[0] == server.fetch("/health_generate")[0] == 200
        eventually(lambda: not server.metric("ekiden_pending_requests"))
        assert server.json(PATH, {"prompt": [9]})["timings"]["worker"] == worker["id"]
        assert not server.json("/cluster_info")["problems"]


def test_the_default_lets_ten_thousand_queue(model, tmp_path):
    with serve(SCRIPTED_EKIDEN, tmp_path, model) as server, ExitStack() as held:
        for _ in range(4):
            body = {**HELD, "prompt": [[9]] * 25, "n": 100, "stream": True}
            held.enter_context(server.open(PATH, body))
        assert server.metric("ekiden_pending_requests") == 10_000
        assert server.fetch(PATH, {"prompt": [9], "max_tokens": 1})[0] == 200


@pytest.mark.usefixtures("scripted")
def test_an_llm_is_not_limited(model):
    with LLM(model, max_pending_requests=1) as llm:
        assert all(result.finished for result in llm.generate([[9]] * 20))


def test_nesting_is_limited():
    def nested(depth):
        return b'{"wide": [[], {}], "metadata": %b}' % (b"[" * (depth - 1) + b"]" * (depth - 1))

    Body(nested(MAX_NESTING))
    for depth in (MAX_NESTING + 1, 100_000):
        with pytest.raises(RequestError):
            Body(nested(depth))


def test_a_draining_member_gets_nothing_new_and_finishes_what_it_has(model, tmp_path):
    body = {"prompt": [9, 10], "max_tokens": 50, "return_token_ids": True}
    with (
        member(SCRIPTED_EKIDEN, tmp_path, model, "GENERATION", EKIDEN_API_KEY="not-the-fronts") as leaver,
        member(SCRIPTED_EKIDEN, tmp_path, model, "GENERATION") as stayer,
        disaggregated(tmp_path, generation=[leaver, stayer], router="round_robin", inactive_timeout_sec=99) as front,
    ):
        front.wait_for_workers(2)
        staying = stayer.worker()["id"]
        [leaving] = [worker for worker in front.workers() if worker["id"] != staying]
        with frozen(leaving["pid"]):
            streams = [front.stream(PATH, body) for _ in range(2)]
            leaver.process.terminate()
            eventually(lambda: any(worker["draining"] for worker in front.workers()))
            assert {front.json(PATH, body)["timings"]["worker"] for _ in range(4)} == {staying}
            assert (leaver.fetch("/health")[0], front.fetch("/health")[0]) == (503, 200)
        replies = list(map(list, streams))
        assert [tokens_of(chunks) for chunks in replies] == [[9, 10] * 25] * 2
        assert {chunks[-1]["timings"]["worker"] for chunks in replies} == {staying, leaving["id"]}
        assert leaver.process.wait(30) == 0
        front.wait_for_workers(1)
        assert front.json("/cluster_info")["moved_requests"] == 0 and len(submits(model)) == 6
