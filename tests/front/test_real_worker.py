"""The front joined to the real worker."""

import json
import subprocess
import time

import jsonschema
import openai
import psutil
import pydantic
import pytest

from ekiden import LLM, SamplingParams
from ekiden.front.hub import download
from tests.front.families import TOOLS
from tests.front.helpers import EKIDEN, SMOLLM, USES_COMPLETIONS, eventually, serve, write_model

pytestmark = [pytest.mark.slow, USES_COMPLETIONS]

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
POOL_TOKENS = 1024


@pytest.fixture(scope="module")
def smollm(tmp_path_factory):
    folder = tmp_path_factory.mktemp("smollm")
    (folder / "options.yaml").write_text(f"kv_cache_config: {{max_tokens: {POOL_TOKENS}}}")
    with serve(EKIDEN, folder, SMOLLM, "--config", folder / "options.yaml") as started:
        yield started


@pytest.fixture(scope="module")
def client(smollm):
    with smollm.client() as opened:
        yield opened


def test_a_streamed_chat(client):
    fields = {"model": SMOLLM, "messages": QUESTION, "temperature": 0, "max_tokens": 60}
    whole = client.chat.completions.create(**fields).choices[0]
    assert "Paris" in whole.message.content
    assert whole.finish_reason == "stop"
    chunks = client.chat.completions.create(**fields, stream=True)
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == whole.message.content


def test_a_reply_is_parsed_into_a_pydantic_model(client):
    class City(pydantic.BaseModel):
        name: str = pydantic.Field(max_length=20)
        is_capital: bool

    reply = client.chat.completions.parse(model=SMOLLM, messages=QUESTION, temperature=0, response_format=City)
    assert "Paris" in reply.choices[0].message.parsed.name


def test_a_model_that_knows_no_tools_makes_a_required_call(client):
    messages = [{"role": "user", "content": "What is the weather in Paris?"}]
    fields = {"model": SMOLLM, "temperature": 0, "tools": TOOLS[:1], "max_tokens": 60}
    called = client.chat.completions.create(
        messages=messages, tool_choice="required", parallel_tool_calls=False, **fields
    ).choices[0]
    [call] = called.message.tool_calls
    assert (called.finish_reason, call.function.name) == ("tool_calls", "weather")
    jsonschema.validate(json.loads(call.function.arguments), TOOLS[0]["function"]["parameters"])


def test_chat_prompts_equal_transformers(client, smollm, scripted):
    from transformers import AutoTokenizer

    messages = [*QUESTION, {"role": "assistant", "content": " Paris 😀\n"}, {"role": "user", "content": "日本は? 123"}]
    tokenizer = AutoTokenizer.from_pretrained(download(SMOLLM, None, ["*.json"]))
    expected = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    ids = {"return_token_ids": True}
    reply = client.chat.completions.create(model=SMOLLM, messages=messages, max_tokens=1, extra_body=ids)
    assert reply.choices[0].prompt_token_ids == expected
    assert smollm.json("/tokenize", {"messages": messages})["tokens"] == expected
    with LLM(SMOLLM) as llm:
        assert llm.chat(messages, SamplingParams(max_tokens=1)).prompt_token_ids == expected


def test_echo_of_an_output_gives_its_logprobs_again(client):
    fields = {"model": SMOLLM, "logprobs": 1, "echo": True, "extra_body": {"return_token_ids": True}}
    first = client.completions.create(prompt="The relay race", max_tokens=8, seed=1, **fields).choices[0]
    again = client.completions.create(prompt=first.prompt_token_ids + first.token_ids, max_tokens=0, **fields).choices[
        0
    ]
    assert (again.text, again.logprobs) == (first.text, first.logprobs)
    assert len(again.logprobs.tokens) == 3 + 8


def test_a_small_pool_cuts_the_context_and_refuses_what_cannot_fit(client, smollm):
    assert "cut from 8192 to that" in smollm.log()
    assert client.models.list().data[0].max_model_len == POOL_TOKENS
    with pytest.raises(openai.BadRequestError, match="KV pool"):
        client.completions.create(model=SMOLLM, prompt=[100] * 2000, stream=True)


def test_extreme_values_leave_a_bystander_unchanged(client, smollm):
    fields = {"model": SMOLLM, "prompt": "Once upon a time", "max_tokens": 48, "seed": 7, "logprobs": 0}
    alone = client.completions.create(**fields).choices[0]
    bystander = client.completions.create(**fields, stream=True)
    extremes = [
        {"temperature": 1e-5},
        {"temperature": 100, "top_k": 2**40},
        {"top_p": 0},
        {"min_p": 1, "seed": -(2**63)},
        {"repetition_penalty": 0.01, "temperature": 1e-5, "frequency_penalty": -2},
        {"repetition_penalty": 100, "logit_bias": {"0": 100, "49151": -100}, "min_tokens": 2},
        {"prompt": [49151], "max_tokens": 0},
    ]
    for extreme in extremes:
        reply = smollm.json(
            "/v1/completions", {"prompt": "Hi", "max_tokens": 2, "logprobs": 20, "echo": True, **extreme}
        )
        assert None not in reply["choices"][0]["logprobs"]["token_logprobs"][1:]
        json.dumps(reply, allow_nan=False)
    logprobs = [value for chunk in bystander for value in chunk.choices[0].logprobs.token_logprobs]
    assert logprobs == alone.logprobs.token_logprobs


def test_after_a_hang_up_the_server_is_clean_and_idle(client, smollm):
    before = smollm.worker()["generated_tokens"]
    endless = {"max_tokens": 1000, "extra_body": {"ignore_eos": True}}
    with client.completions.create(model=SMOLLM, prompt="Hi", stream=True, **endless) as stream:
        next(stream)
    eventually(lambda: smollm.worker()["running"] == smollm.worker()["pages_held"] == 0)
    assert smollm.worker()["generated_tokens"] < before + 1000
    processes = [psutil.Process(pid) for pid in (smollm.process.pid, smollm.worker()["pid"])]

    def uses_no_cpu():
        before = [process.cpu_times() for process in processes]
        time.sleep(1)
        return [process.cpu_times() for process in processes] == before

    eventually(uses_no_cpu, timeout_sec=30)


def test_ids_beyond_the_tokenizer(model):
    with LLM(model, load_format="dummy", kernels="reference") as llm:
        output = llm.generate("the", SamplingParams(logit_bias={1000: 100}, logprobs=2)).outputs[0]
    assert (output.token_ids, output.text) == ([1000] * 32, "")


def test_too_little_memory_is_one_line(tmp_path):
    model = write_model(tmp_path, hidden_size=2**16, num_attention_heads=512, num_hidden_layers=1000)
    command = [*EKIDEN, "serve", model, "--port", "0", "--load_format", "dummy"]
    ran = subprocess.run(command, capture_output=True, text=True)
    assert (ran.returncode, ran.stderr.count("\n")) == (1, 1), ran.stderr
    assert "too little memory" in ran.stderr
