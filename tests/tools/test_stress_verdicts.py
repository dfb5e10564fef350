"""Each reason for which `ekiden stress` fails, against a mock server that has just that fault."""

import asyncio
import json
import math
import re
from random import Random

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from ekiden.core.errors import EkidenError
from ekiden.tools.client import Client
from ekiden.tools.stress import cluster, run
from ekiden.tools.stress.mix import KINDS, Limits, Mix
from ekiden.tools.stress.schemas import check_against, choose_schema

LIMITS = Limits(vocab_size=50, tokens_per_block=16, max_tokens=200, template_tokens=None, has_tokenizer=False)
SEED, REQUESTS = 7, 20
MIX = Mix(SEED, LIMITS)
VICTIM = next(one for one in map(MIX.request, range(REQUESTS)) if one.kind == "long")


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(cluster, "CLEAN_TIMEOUT_SEC", 0)


def worker(id, role):
    counters = dict.fromkeys(cluster.Worker.__struct_fields__, 0)
    return counters | {"id": id, "role": role, "tokens_per_block": 16, "max_prompt_len": 200, "fetched_tokens": 500}


class Mock:
    """A pair of workers whose model says token 1 for ever. `spoil` may change the first reply to `VICTIM`."""

    def __init__(self, spoil=None, transfers=True):
        self.spoil, self.transfers, self.bodies = spoil, transfers, []
        workers = [worker("a", "context"), worker("b", "generation")]
        self.info = {"is_ready": True, "workers": workers, "unplaced_requests": 0, "moved_requests": 0, "problems": {}}

    async def complete(self, request):
        self.bodies.append(body := await request.json())
        self.info["workers"][-1]["fetched_tokens"] += self.transfers
        count, prompt = body["max_tokens"], body["prompt"]
        choice = {"token_ids": [1] * count, "prompt_token_ids": prompt, "text": "a" * count, "finish_reason": "length"}
        choice["prompt_logprobs"] = [{token: {"logprob": -0.5}} for token in prompt]
        choice["logprobs"] = {"token_logprobs": [-0.5] * count} if "logprobs" in body else None
        choices = [choice | self.ending(body) | {"index": index} for index in range(body.get("n", 1))]
        if self.spoil and prompt == VICTIM.body["prompt"]:
            spoil, self.spoil = self.spoil, None
            if asyncio.iscoroutine(waiting := spoil(choices[0])):
                await waiting
        text = json.dumps({"choices": choices})
        return web.Response(text=f"data: {text}\n\ndata: [DONE]\n\n" if body.get("stream") else text)

    def ending(self, body):
        return {}

    async def status(self, request):
        pages = {"/cluster_info": self.info, "/server_info": {"spec": {"vocab_size": LIMITS.vocab_size}}}
        return web.json_response(pages.get(request.path), status=200 if request.path in pages else 400)

    def stress(self):
        async def serve():
            app = web.Application()
            app.router.add_post("/v1/completions", self.complete)
            app.router.add_route("*", "/{page}", self.status)
            async with TestServer(app, host="127.0.0.1") as server:
                return await run.stress(Client(str(server.make_url(""))), REQUESTS, 4, SEED)

        return asyncio.run(serve())


class StructuredMock(Mock):
    """It has a tokenizer, and `write` gives its text for a schema."""

    def __init__(self, write, finish_reason):
        super().__init__()
        self.write, self.finish_reason = write, finish_reason

    def ending(self, body):
        if "response_format" not in body:
            return {}
        text = self.write(body["response_format"]["json_schema"]["schema"])
        return {"text": text, "finish_reason": self.finish_reason}

    async def status(self, request):
        if request.path == "/tokenize" and "prompt" in await request.json():
            return web.json_response({"count": 1})
        return await super().status(request)


def valid(schema):
    values = {"ok": False, "n": -3, "size": None, "id": "A12", "note": 'é"\n', "bits": [0, 1]}
    return json.dumps({name: values[name] for name in schema["required"]})


def answer(error):
    def spoil(choice):
        raise error()

    return spoil


def only_failure(mock):
    report = mock.stress()
    assert not report.passed and "PASSED" not in str(report)
    [failure] = report.failures
    assert failure.startswith(f"seed {SEED}, ") and failure in str(report)
    return failure


def test_a_429_is_retried_and_no_check_can_hit_the_cache():
    mock = Mock(answer(web.HTTPTooManyRequests))
    report = mock.stress()
    assert report.passed and report.retries == 1 and report.verified == 16
    assert report.completed + report.hung_up == REQUESTS
    assert len({body["cache_salt"] for body in mock.bodies}) == 1 + 2 * report.verified


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (answer(web.HTTPServiceUnavailable), "answered 503"),
        (lambda choice: choice["token_ids"].pop(), "tokens and got"),
        (lambda choice: choice.update(finish_reason=None), "finish_reason None"),
        (lambda choice: choice.update(index=1), "choices and got"),
        (lambda choice: choice.update(logprobs=None), "got 0 logprobs"),
        (lambda choice: choice["token_ids"].__setitem__(0, 2), "serial rerun in its tokens"),
        (lambda choice: choice.update(text="b"), "serial rerun in its text"),
        (lambda choice: choice["logprobs"]["token_logprobs"].__setitem__(0, math.nextafter(-0.5, 0)), "its logprobs"),
    ],
)
def test_one_bad_reply_fails_and_is_named(spoil, reason):
    assert re.search(rf"request {VICTIM.number} \(long.*{reason}", only_failure(Mock(spoil)))


def test_structured_replies_pass_whole_or_cut_short():
    report = StructuredMock(valid, "stop").stress()
    assert report.passed and report.validated >= report.kinds["structured"] == 2
    report = StructuredMock(lambda schema: valid(schema)[:-2], "length").stress()
    assert report.passed and not report.validated
    for schema in (choose_schema(Random(seed)) for seed in range(20)):
        for cut in range(1, len(text := valid(schema))):
            check_against(schema, text[:cut], is_whole=False)


@pytest.mark.parametrize(
    ("write", "finish_reason", "reason"),
    [
        (lambda schema: "{}", "stop", "breaks its schema"),
        (lambda schema: json.dumps(dict.fromkeys(schema["required"], 100)), "length", "breaks its schema"),
        (lambda schema: valid(schema)[:-1], "stop", "not a JSON object"),
        (lambda schema: "{aaaa", "length", "not a JSON object"),
        (lambda schema: '"aaaa', "length", "not a JSON object"),
    ],
)
def test_a_reply_that_breaks_its_schema_fails(write, finish_reason, reason):
    failures = StructuredMock(write, finish_reason).stress().failures
    assert len(failures) == 2 and all(re.search(rf"\(structured.*{reason}", failure) for failure in failures)


@pytest.mark.slow
def test_a_request_that_hangs_is_named(monkeypatch):
    def hang(choice):
        monkeypatch.setattr(run, "STALL_SEC", 1)
        return asyncio.Event().wait()

    assert re.search(f"no progress.*request {VICTIM.number} ", only_failure(Mock(hang)))


@pytest.mark.parametrize("name", ["running", "waiting", "pages_held", "routed_requests"])
def test_a_worker_that_is_not_clean(name):
    mock = Mock(lambda choice: mock.info["workers"][0].update({name: 3}))
    assert f"did not end clean: worker a has {name} = 3" in only_failure(mock)


@pytest.mark.parametrize("change", [{"is_ready": False}, {"unplaced_requests": 1}, {"problems": {"a": "gone"}}])
def test_a_front_that_is_not_clean(change):
    mock = Mock(lambda choice: mock.info.update(change))
    assert "did not end clean" in only_failure(mock)


def test_only_a_disaggregated_cluster_must_transfer():
    assert "no worker fetched" in only_failure(Mock(transfers=False))
    mock = Mock(transfers=False)
    mock.info["workers"] = [worker("a", "both")]
    assert mock.stress().passed


def test_a_restarted_worker_counts_from_zero():
    restarted = worker("c", "generation") | {"fetched_tokens": 16}
    mock = Mock(lambda choice: mock.info["workers"].__setitem__(1, restarted), transfers=False)
    report = mock.stress()
    assert report.passed and (report.fetched_tokens, report.workers_joined) == (16, 1)


@pytest.mark.parametrize(
    "limits", [LIMITS, Limits(9, 16, 33, 3, True), Limits(9, 128, 129, 90, True), Limits(9, 64, 2**17, 30, True)]
)
def test_the_mix_is_seeded_and_within_the_limits(limits):
    requests = list(map(Mix(SEED, limits).request, range(300)))
    assert requests[:9] == list(map(Mix(SEED, limits).request, range(9))) != list(map(Mix(0, limits).request, range(9)))
    assert {request.kind for request in requests[:10]} == set(KINDS) - (
        set() if limits.has_tokenizer else {"structured"}
    )
    for body in (request.body for request in requests):
        length = (
            len(body["prompt"]) if "prompt" in body else len(body["messages"][0]["content"]) + limits.template_tokens
        )
        blocks = math.ceil((length + body["max_tokens"]) / limits.tokens_per_block)
        assert blocks * limits.tokens_per_block < limits.max_tokens


def test_a_server_with_no_room_is_refused():
    with pytest.raises(EkidenError, match="too few"):
        Mix(SEED, LIMITS._replace(max_tokens=20))
