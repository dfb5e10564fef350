import asyncio
import json
import os
import socket

import msgspec
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from ekiden.core.errors import EkidenError
from ekiden.tools.bench.remote import Server
from ekiden.tools.bench.roofline import Ceilings
from ekiden.tools.bench.run import bench_server
from ekiden.tools.bench.workload import Workload
from tests.tools.test_bench_figures import TOY

WORKLOAD = Workload(input_len=5, output_len=4, requests=3, concurrency=2)
TOKEN = {"choices": [{"text": "é"}], "usage": None}


def usage(prompt=5, completion=4, **more):
    return {"choices": [], "usage": {"prompt_tokens": prompt, "completion_tokens": completion, **more}}


def stream(*chunks, cut=False):
    """A handler that sends the chunks in pieces which end in the middle of lines."""
    data = ": a comment\n\n" + "".join(f"data: {json.dumps(chunk, ensure_ascii=False)}\r\n\r\n" for chunk in chunks)

    async def handle(request):
        response = web.StreamResponse()
        await response.prepare(request)
        encoded = f"{data}data: [DONE]\n\n".encode()
        for start in range(0, len(encoded), 7):
            await response.write(encoded[start : start + 7])
            await asyncio.sleep(0)
        if cut:
            request.transport.close()
        return response

    return handle


def reply(body, status=200):
    async def handle(request):
        return web.Response(body=msgspec.json.encode(body), status=status)

    return handle


GOOD = stream(*[TOKEN] * 4, usage())


def bench(complete, pages=None, api_key=None, **arguments):
    async def run():
        app = web.Application()
        app.router.add_post("/v1/completions", complete)
        for path, body in ({"/v1/models": {"data": [{"id": "mock"}]}} | (pages or {})).items():
            app.router.add_get(path, reply(body))
        async with TestServer(app, host="127.0.0.1") as mock:
            return await bench_server(Server(str(mock.make_url("/v1/")), api_key), WORKLOAD, 0, **arguments)

    return asyncio.run(run())


def ekiden_pages(device, pid):
    worker = {"pid": pid, "device": device, "device_name": "", "dtype": "bfloat16", "cpu_threads": 1}
    worker |= {"pages": 8, "max_seq_len": 512, "max_prompt_len": 512}
    return {"/server_info": {"spec": TOY}, "/cluster_info": {"workers": [worker]}}


def test_requests_are_greedy_streamed_and_within_the_vocabulary():
    bodies = []

    async def record(request):
        assert request.headers["Authorization"] == "Bearer key"
        bodies.append(await request.json())
        return await GOOD(request)

    bench(record, ekiden_pages("cuda:0", 1), api_key="key")
    assert max(max(body.pop("prompt")) for body in bodies) < TOY.vocab_size
    streamed = {"stream": True, "stream_options": {"include_usage": True}}
    assert bodies[-1] == {"model": "mock", "max_tokens": 4, "temperature": 0, "ignore_eos": True, **streamed}


@pytest.mark.parametrize("chunks", [2, 4, 5])
def test_tokens_are_counted_from_usage(chunks):
    report = bench(stream(*[TOKEN] * chunks, usage(prompt_tokens_details={"cached_tokens": 2})))
    assert report.output_tokens_per_s * report.duration_s == pytest.approx(3 * 4)
    assert report.cached_tokens == 3 * 2 and report.itl_ms


@pytest.mark.parametrize(
    ("handler", "message"),
    [
        (stream(*[TOKEN] * 4, usage(completion=3)), "for 4 tokens returned 3"),
        (stream(*[TOKEN] * 4, usage(prompt=6)), "6 tokens in a prompt of 5"),
        (stream(*[TOKEN] * 4), "no usage"),
        (stream(usage()), "no tokens"),
        (stream(TOKEN, {"error": {"message": "out of memory"}}), "out of memory"),
        (stream(TOKEN, "nonsense"), "unexpected chunk.*nonsense"),
        (stream(*[TOKEN] * 4, usage(), cut=True), "completions failed"),
        (reply({"error": {"message": "too long"}}, 400), "400.*too long"),
    ],
)
def test_a_bad_reply_fails_the_run(handler, message):
    with pytest.raises(EkidenError, match=message):
        bench(handler)


def test_one_of_several_models_must_be_chosen():
    pages = {"/v1/models": {"data": [{"id": "a"}, {"id": "b"}]}}
    with pytest.raises(EkidenError, match="served_model_name"):
        bench(GOOD, pages)
    assert bench(GOOD, pages, served_name="b")


def test_a_server_that_is_not_listening():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{reserved.getsockname()[1]}"
        with pytest.raises(EkidenError, match=f"{url}/v1/models failed"):
            asyncio.run(bench_server(Server(url), WORKLOAD, 0))


@pytest.mark.parametrize("pages", [{}, {"/server_info": "another server's"}, ekiden_pages("cpu", os.getpid())])
def test_the_limit_is_never_guessed(pages):
    assert bench(GOOD, pages).limit is None


def test_given_ceilings_need_a_known_model():
    ceilings = Ceilings(1, 1000)
    with pytest.raises(EkidenError, match="give MODEL"):
        bench(GOOD, ceilings=ceilings)
    given = bench(GOOD, ceilings=ceilings, spec=TOY).limit
    described = bench(GOOD, ekiden_pages("cuda:0", 1), ceilings=ceilings).limit
    # Reads bound both, and the worker runs this float32 checkpoint in bfloat16.
    assert described.output_tokens_per_s == pytest.approx(2 * given.output_tokens_per_s, rel=0.01)
