"""The OpenAI routes, on the scripted worker."""

import json
import socket

import openai
import pytest

from ekiden import SamplingParams
from tests.front import helpers
from tests.front.helpers import (
    BOS,
    CONFIG_EOS,
    END,
    EOS,
    TEXT,
    TOKENIZER_EOS,
    USES_COMPLETIONS,
    VOCAB_SIZE,
    eventually,
    submits,
)

pytestmark = USES_COMPLETIONS

HI = [{"role": "user", "content": "hi"}]
IDS = {"return_token_ids": True}


def complete(client, **fields):
    return client.completions.create(**{"model": "tiny", "prompt": TEXT, **fields})


def chat(client, **fields):
    return client.chat.completions.create(**{"model": "tiny", "messages": HI, **fields})


def post_raw(server, headers, body):
    connection = socket.create_connection(("127.0.0.1", int(server.url.rpartition(":")[2])))
    connection.sendall(f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\n{headers}\r\n\r\n{body}".encode())
    return connection


def refuse_constant(name):
    raise AssertionError(f"{name} is not JSON")


def test_a_completion(client):
    reply = complete(client, prompt="the relay", max_tokens=3)
    assert (reply.object, reply.model) == ("text_completion", "tiny")
    assert [(choice.text, choice.finish_reason) for choice in reply.choices] == [("the relay", "length")]
    usage = reply.usage
    assert (usage.prompt_tokens, usage.total_tokens, usage.prompt_tokens_details.cached_tokens) == (3, 6, 1)
    assert reply.timings.keys() == {"queue_ms", "prefill_ms", "transfer_ms", "decode_ms", "worker"}
    assert reply.timings["prefill_ms"] == 2.0 and reply.timings["worker"].startswith("scripted")
    assert complete(client).usage.completion_tokens == 16


def test_batches_and_n(client):
    reply = complete(client, prompt=[[9], [8, 7]], n=2, max_tokens=2, extra_body=IDS)
    assert [(choice.index, choice.token_ids) for choice in reply.choices] == list(
        enumerate([[9, 9]] * 2 + [[8, 7]] * 2)
    )
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (3, 8)


@pytest.mark.parametrize(
    "fields",
    [{}, {"stop": "伝 to 😀"}, {"stop": ["or never"]}, {"temperature": 1, "seed": 5, "n": 3}, {"echo": True}],
)
def test_a_streamed_completion_equals_the_whole_one(client, fields):
    fields = {"prompt": [TEXT, "駅"], "max_tokens": 70, "logprobs": 2, "extra_body": IDS, **fields}
    parts = [choice for chunk in complete(client, stream=True, **fields) for choice in chunk.choices]
    for whole in complete(client, **fields).choices:
        own = [part for part in parts if part.index == whole.index]
        assert "".join(part.text for part in own) == whole.text
        assert [token for part in own for token in part.token_ids] == whole.token_ids
        assert [part.finish_reason for part in own] == [None] * (len(own) - 1) + [whole.finish_reason]
        for name, column in whole.logprobs:
            assert [entry for part in own for entry in getattr(part.logprobs, name)] == column


@pytest.mark.parametrize("n", [1, 2])
def test_chunks_of_text_alone_join_to_the_whole_reply(client, n):
    fields = {"prompt": f'{TEXT} "\0\\', "max_tokens": 2000, "n": n, "extra_body": {"verbosity": "low"}}
    whole, chunks = complete(client, **fields), list(complete(client, stream=True, **fields))
    assert len({(chunk.id, chunk.created, chunk.model, chunk.object) for chunk in chunks}) == 1
    for choice in whole.choices:
        parts = [part for chunk in chunks for part in chunk.choices if part.index == choice.index]
        assert len(parts) > 2 and "".join(part.text for part in parts) == choice.text
        assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + ["length"]


@pytest.mark.slow
def test_tokens_pile_up_for_a_client_that_falls_behind(shared_model, tmp_path):
    name = "n" * 120_000  # it is in every chunk, so a few of them fill the sockets' buffers
    with helpers.serve(helpers.SCRIPTED_EKIDEN, tmp_path, shared_model, "--served-model-name", name) as server:
        chunks = server.stream("/v1/completions", {"prompt": [9, 8], "max_tokens": 4000, **IDS})
        eventually(lambda: server.worker()["generated_tokens"] == 4000)
        parts = [chunk["choices"][0]["token_ids"] for chunk in chunks]
    assert [token for part in parts for token in part] == [9, 8] * 2000
    assert max(map(len, parts)) > 500


def test_a_streamed_chat_equals_the_whole_one(client):
    fields = {"messages": [{"role": "user", "content": TEXT}], "logprobs": True, "top_logprobs": 3}
    whole = chat(client, **fields).choices[0]
    assert (whole.message.role, whole.message.content, whole.finish_reason) == ("assistant", f"[user] {TEXT}", "stop")
    entries = whole.logprobs.content
    assert b"".join(bytes(entry.bytes) for entry in entries).decode() == f"<s>[user] {TEXT}<|end|>"
    assert [top.logprob for top in entries[0].top_logprobs] == [-0.5, -1.0, -9999.0]
    parts = [chunk.choices[0] for chunk in chat(client, stream=True, **fields)]
    assert [part.delta.role for part in parts] == ["assistant"] + [None] * (len(parts) - 1)
    assert "".join(part.delta.content for part in parts) == whole.message.content
    assert [entry for part in parts for entry in part.logprobs.content] == entries


@pytest.mark.parametrize("create", [complete, chat])
def test_usage_comes_once_last_and_only_when_asked_for(client, create):
    chunks = list(create(client, n=2, stream=True))
    assert not any(chunk.usage for chunk in chunks)
    assert chunks[-1].timings["prefill_ms"] == 2.0
    *chunks, last = create(client, n=2, stream=True, stream_options={"include_usage": True})
    assert not any(chunk.usage for chunk in chunks)
    assert (last.choices, last.usage, last.timings["prefill_ms"]) == ([], create(client, n=2).usage, 2.0)


@pytest.mark.parametrize("eos", [EOS, END, CONFIG_EOS, TOKENIZER_EOS])
def test_every_eos_id_stops(client, eos):
    [choice] = complete(client, prompt=[9, eos, 9], extra_body=IDS).choices
    assert (choice.token_ids, choice.finish_reason) == ([9, eos], "stop")


def test_message_shapes(client, server):
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    said = chat(client).choices[0].message.model_dump()
    messages = [{"role": "developer", "content": parts}, said, {"role": "assistant", "content": None}]
    body = {"messages": messages, "chat_template_kwargs": {"mood": "!"}}
    tokens = server.json("/tokenize", body)["tokens"]
    expected = "<s>[system] a\nb<|end|>\n[assistant] [user] hi<|end|>\n[assistant] <|end|>\n[assistant!] "
    assert server.json("/detokenize", {"tokens": tokens})["prompt"] == expected
    assert chat(client, extra_body={**body, **IDS}).choices[0].prompt_token_ids == tokens


@pytest.mark.parametrize("max_tokens", [0, 2])
@pytest.mark.parametrize("stream", [False, True])
def test_echo_scores_every_prompt_token(client, max_tokens, stream):
    prompts = [[256, 128, END, 64], [VOCAB_SIZE - 1]]
    reply = complete(client, prompt=prompts, echo=True, logprobs=1, max_tokens=max_tokens, stream=stream)
    parts = [choice for chunk in (reply if stream else [reply]) for choice in chunk.choices]
    for index, prompt in enumerate(prompts):
        logprobs = [value for part in parts if part.index == index for value in part.logprobs.token_logprobs]
        assert logprobs == [None, *(-1 - token / 1024 for token in prompt[1:] + (prompt * 2)[:max_tokens])]


def test_a_long_echo(client):
    logprobs = complete(client, prompt=[256] * 3000, echo=True, logprobs=1, max_tokens=0).choices[0].logprobs
    assert logprobs.token_logprobs == [None] + [-1.25] * 2999


def test_echo_offsets_point_into_the_text(client):
    choice = complete(client, prompt="the relay passes", echo=True, logprobs=0, max_tokens=3).choices[0]
    assert choice.text == "the relay passesthe relay"
    assert choice.logprobs.tokens == ["<s>", "the", " relay", " passes", "<s>", "the", " relay"]
    assert choice.logprobs.text_offset == [0, 0, 3, 9, 16, 16, 19]
    assert choice.logprobs.top_logprobs[0] is None


def test_prompt_logprobs(client):
    first, second = complete(client, prompt=[9, 256], extra_body={"prompt_logprobs": 1}).choices[0].prompt_logprobs
    assert first is None
    assert {id: (entry["logprob"], entry["rank"]) for id, entry in second.items()} == {
        "257": (-0.5, 1),
        "256": (-1.25, 2),
    }


def test_our_own_fields_reach_the_worker(client, shared_model):
    ours = {"priority": 1, "cache_salt": "pepper", "top_k": 3, "top_p": None, "user": "me", "tools": []}
    ours |= {"echo": False, "add_special_tokens": False, "length_penalty": 1.0, "top_p_min": 0.0}  # TensorRT-LLM's, off
    chat(client, max_completion_tokens=2, logit_bias={"9": -5}, extra_body=ours)
    submit = submits(shared_model)[-1]
    assert (submit.priority, submit.cache_salt) == (1, "pepper")
    assert (submit.sampling.top_k, submit.sampling.max_tokens, submit.sampling.logit_bias) == (3, 2, ((9, -5),))


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("create", "field", "value"),
    [
        (complete, "prompt", [9] * 4096),
        (complete, "prompt", [[9], [-1]]),
        (complete, "prompt", [[9]] * 4097),
        (complete, "prompt", []),
        (complete, "temperature", -1),
        (complete, "temprature", 1),
        (complete, "suffix", "x"),
        (complete, "best_of", 2),
        (complete, "n", 129),
        (chat, "tools", [{"type": "function", "function": {"name": "two words"}}]),
        (chat, "response_format", {"type": "json_schema"}),
        (chat, "guided_decoding", {"regex": "("}),
        (chat, "messages", [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]),
        (chat, "messages", [{"role": "wizard", "content": "hi"}]),
        (chat, "messages", []),
        (chat, "top_logprobs", 2),
        (chat, "truncate_prompt_tokens", 2),
        (chat, "chat_template", "{{ 1 }}"),
        (chat, "chat_template_kwargs", {"chat_template": "{{ 1 }}"}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_field_is_a_400_that_names_it(client, create, field, value, stream):
    with pytest.raises(openai.BadRequestError, match=field) as caught:
        create(client, stream=stream, extra_body={field: value})
    assert (caught.value.param, caught.value.type) == (field, "invalid_request_error")


@pytest.mark.parametrize(
    ("path", "body", "status"),
    [
        ("/v1/completions", b"{", 400),
        ("/v1/completions", b"[]", 400),
        ("/v1/completions", b"{}", 400),
        ("/v1/completions", b'{"prompt": "\xff"}', 400),
        ("/v1/completions", b'{"prompt": "\\ud800"}', 400),
        ("/v1/completions", b'{"prompt": "a", "temperature": NaN}', 400),
        ("/v1/completions", b'{"prompt": "a", "temperature": 1e999}', 400),
        ("/v1/completions", b'{"prompt": ' + b"[" * 100_000, 400),
        ("/v1/completions", b'{"prompt": "a", "model": "other"}', 404),
        ("/v1/completions", b" " * (8 * 2**20 + 1), 413),
        ("/v1/completions", None, 405),
        ("/detokenize", b'{"tokens": [-1]}', 400),
        ("/nowhere", None, 404),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
def test_errors_have_openais_shape(server, path, body, status):
    got, text = server.fetch(path, body)
    assert (got, json.loads(text)["error"].keys()) == (status, {"message", "type", "param", "code"})


def test_boundary_values_give_a_4xx_or_valid_json(server):
    numbers = [0, -1, 1, 2**31, 2**63, 2**64, 10**30, 5e-324, 0.5, 1e308, True]
    others = ["", "x", [], [0], [2**64], [None], ["x", 1], [[]], {}, {"0": 100}, {"-1": 0}, [{}]]
    fields = [*SamplingParams.__struct_fields__, "priority", "cache_salt", "stream_options", "model", "prompt"]
    cases = [("/v1/completions", {"prompt": "a", "echo": True, "logprobs": 3}, field) for field in fields]
    chat_fields = ["messages", "top_logprobs", "max_completion_tokens", "chat_template_kwargs", "tool_choice"]
    cases += [("/v1/chat/completions", {"messages": HI, "logprobs": True}, field) for field in chat_fields]
    for path, body, field in cases:
        for value in numbers + others:
            status, text = server.fetch(path, {**body, "stop": "a", field: value})
            assert status in (200, 400, 404), (field, value, text)
            json.loads(text, parse_constant=refuse_constant)


def test_a_failure_in_the_worker(client):
    with pytest.raises(openai.InternalServerError, match="scripted error"):
        complete(client, prompt=[9], extra_body={"cache_salt": "error"})
    with pytest.raises(openai.APIError, match="scripted error"):
        list(complete(client, prompt=[9], stream=True, extra_body={"cache_salt": "error"}))


@pytest.mark.parametrize("stream", [False, True])
def test_hanging_up_cancels_the_work(server, stream):
    body = json.dumps({"prompt": [9], "n": 2, "cache_salt": "hold", "stream": stream})
    with post_raw(server, f"Content-Length: {len(body)}", body):
        eventually(lambda: server.worker()["running"] == 2)
    eventually(lambda: server.worker()["running"] == 0)


@pytest.mark.parametrize("headers", ["Content-Length: x", "Content-Length: 3\r\nContent-Encoding: gzip"])
def test_broken_http_gets_a_400_and_logs_no_traceback(server, headers):
    with post_raw(server, headers, "abc") as connection:
        assert b" 400 " in connection.recv(100)
    server.json("/health")
    assert "Traceback" not in server.log()


def test_a_long_body_gives_the_same_tokens(server):
    short = server.json("/tokenize", {"prompt": f" {TEXT}", "add_special_tokens": False})["tokens"]
    assert server.json("/tokenize", {"prompt": f" {TEXT}" * 1000})["tokens"] == [BOS, *short * 1000]


def test_a_huge_text_is_refused_by_its_beginning(client):
    with pytest.raises(openai.BadRequestError, match="over 131072 tokens"):
        complete(client, prompt="z" * 8_000_000)


def test_the_routes_that_describe_the_server(client, server):
    assert [(model.id, model.max_model_len) for model in client.models.list()] == [("tiny", 4096)]
    assert server.json("/health") == server.json("/health_generate") == {"status": "ok"}
    info = server.json("/server_info")
    assert (info["spec"]["vocab_size"], info["options"]["max_batch_size"]) == (VOCAB_SIZE, 2048)
    assert server.json("/version") == {"version": info["version"]}
    worker = server.worker()
    assert (worker["role"], worker["pages"]) == ("both", 256)
    for path in ("/metrics", "/prometheus/metrics"):
        metrics = server.fetch(path)[1]
        assert f'ekiden_generated_tokens_total{{worker="{worker["id"]}"}} {worker["generated_tokens"]}.0' in metrics
        for counter in ("drafted", "accepted", "reloaded"):
            assert (
                f'ekiden_{counter}_tokens_total{{worker="{worker["id"]}"}} {worker[f"{counter}_tokens"]}.0' in metrics
            )
        assert f'ekiden_pool_share{{window="512",worker="{worker["id"]}"}} {worker["pool_shares"]["512"]}' in metrics
        assert 'ekiden_http_responses_total{route="/health",status="200"}' in metrics
