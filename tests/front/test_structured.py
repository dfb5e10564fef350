"""Guides, tools and reasoning through the `openai` client and `LLM`, on the scripted worker."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pydantic
import pytest
from llguidance import LLMatcher, LLTokenizer

from ekiden import LLM, SamplingParams
from ekiden.front.params import GuidedDecodingParams
from ekiden.front.text.tokenizer import Tokenizer
from tests.front import helpers
from tests.front.families import TOOLS, tagged, write_family
from tests.front.helpers import END, EOS, submits
from tests.front.scripted_worker import saying

pytestmark = [pytest.mark.slow, helpers.USES_COMPLETIONS]

HI = [{"role": "user", "content": "hi"}]
REPLY = f"<think>\n駅 then\n</think>\n\nOK.\n{tagged('weather', {'city': '😀'})}\n{tagged('time', {})}"
TREE = {"type": "object", "properties": {"kids": {"type": "array", "items": {"$ref": "#"}}}, "required": ["kids"]}


@pytest.fixture(scope="module")
def shared_model(tmp_path_factory):
    return write_family(tmp_path_factory.mktemp("model"), "qwen")


@pytest.fixture(scope="module")
def tokenizer(shared_model):
    return Tokenizer(shared_model)


@pytest.fixture(scope="module")
def salt(tokenizer):
    return lambda text: saying([*tokenizer.encode(text, False), EOS])


def chat(client, stream=False, **fields):
    return client.chat.completions.create(model="tiny", messages=HI, stream=stream, extra_body=fields)


def gist(choice):
    message = choice.message
    calls = [(call.function.name, call.function.arguments) for call in message.tool_calls or ()]
    return getattr(message, "reasoning_content", ""), message.content or "", calls, choice.finish_reason


def schema(value):
    return {"type": "json_schema", "json_schema": {"name": "it", "strict": True, "schema": value}}


def test_calls_and_reasoning_stream_as_they_read_whole_wherever_max_tokens_cuts(client, tokenizer, salt):
    length = len(tokenizer.encode(REPLY, False)) + 1
    for max_tokens in range(1, length + 1):
        fields = {"tools": TOOLS, "cache_salt": salt(REPLY), "max_tokens": max_tokens, "logprobs": True}
        whole = chat(client, **fields)
        with client.chat.completions.stream(model="tiny", messages=HI, extra_body=fields) as stream:
            [joined] = stream.until_done().current_completion_snapshot.choices
        assert gist(joined) == gist(whole.choices[0])
        assert len(joined.logprobs.content) >= whole.usage.completion_tokens == max_tokens
        assert joined.finish_reason == ("tool_calls" if max_tokens == length else "length")
    assert gist(joined) == ("駅 then", "OK.", [("weather", '{"city": "😀"}'), ("time", "{}")], "tool_calls")
    assert len({call.id for call in joined.message.tool_calls}) == 2


@pytest.mark.parametrize("max_tokens", [50, 200])
def test_the_server_takes_its_own_message_back(client, server, salt, max_tokens):
    said = tagged("weather", {"city": "Llanfairpwllgwyngyll"})
    message = chat(client, tools=TOOLS, cache_salt=salt(said), max_tokens=max_tokens).choices[0].message
    [call] = message.tool_calls
    assert (message.content, call.type) == (None, "function")
    messages = [*HI, message, {"role": "tool", "tool_call_id": call.id, "content": [{"type": "text", "text": "Rain"}]}]
    reply = client.chat.completions.create(
        model="tiny", messages=messages, tools=TOOLS, max_tokens=1, extra_body={"return_token_ids": True}
    )
    prompt = server.json("/detokenize", {"tokens": reply.choices[0].prompt_token_ids})["prompt"]
    assert "(tool) Rain" in prompt and ("Llanfairpwllgwyngyll" in prompt) == (max_tokens == 200)


def test_prompts_with_tools_equal_transformers(server, shared_model):
    from transformers import AutoTokenizer

    def messages(arguments):
        call = {"type": "function", "id": "a", "function": {"name": "weather", "arguments": arguments}}
        return [*HI, {"role": "assistant", "content": "", "tool_calls": [call]}, {"role": "tool", "content": "Rain"}]

    theirs = AutoTokenizer.from_pretrained(shared_model)
    expected = theirs.apply_chat_template(messages({"city": "駅"}), tools=TOOLS, add_generation_prompt=True)
    ours = server.json("/tokenize", {"messages": messages('{"city":"駅"}'), "tools": TOOLS})
    assert ours["tokens"] == expected["input_ids"]


def test_python_gives_the_same(scripted, shared_model, client, salt):
    class Pet(pydantic.BaseModel):
        legs: int

    expected = gist(chat(client, tools=TOOLS, cache_salt=salt(REPLY)).choices[0])
    params, fields = SamplingParams(max_tokens=200), {"tools": TOOLS, "cache_salt": salt(REPLY)}
    with LLM(shared_model) as llm:
        [output] = llm.chat(HI, params, **fields).outputs
        calls = [(call.function.name, call.function.arguments) for call in output.tool_calls]
        assert (output.reasoning_content, output.text, calls, output.finish_reason) == expected
        stream = llm.chat_async(HI, params, streaming=True, **fields)
        assert "".join(step.outputs[0].reasoning_content_diff for step in stream) == output.reasoning_content
        assert stream.outputs == [output]
        assert '{"city": "😀"}' in llm.chat([*HI, output.message], params, **fields).prompt
        for given in (Pet, Pet.model_json_schema(), json.dumps(Pet.model_json_schema())):
            llm.generate("a", SamplingParams(max_tokens=1, guided_decoding=GuidedDecodingParams(json=given)))
    [grammar] = {submit.sampling.grammar for submit in submits(shared_model)[-3:]}
    assert '"legs"' in grammar


TAG = {"type": "tag", "begin": "<f=a>", "content": {"type": "json_schema", "json_schema": {"const": 1}}, "end": "</f>"}
PARTS = [
    {"type": "tag", "begin": "<think>", "content": {"type": "any_text"}, "end": "</think>"},
    {"type": "or", "elements": [{"type": "const_string", "value": "no"}, {"type": "regex", "pattern": "[0-9]"}]},
    {"type": "tags_with_separator", "tags": [TAG], "separator": ",", "at_least_one": True},
]


@pytest.mark.parametrize(
    ("response_format", "good", "bad"),
    [
        ({"type": "json_object"}, ['{"a": [1]}', '{\n  "a": 1\n}'], ["[]", '{"a":   1}', "{\n\n}", "{} "]),
        ({"type": "json_schema", "json_schema": {"name": "it", "strict": True}}, ['{"a": [1]}'], ["[]"]),
        (schema(TREE), ['{"kids": [{"kids": []}]}'], ['{"kids": [{}]}']),
        (
            schema({"type": "integer", "minimum": 2**53 + 1, "maximum": 2**63 - 1}),
            [f"{2**60}"],
            [f"{2**53}", f"{2**63}"],
        ),
        ({"type": "json", "schema": {"enum": ["駅"]}}, ['"駅"'], ['"a"']),
        ({"type": "regex", "regex": r"^\d+/x$"}, ["12/x"], ["12", "١/x"]),  # noqa: RUF001
        ({"type": "ebnf", "ebnf": 'root ::= "(" root* ")"'}, ["(()())"], ["(()"]),
        (
            {
                "type": "structural_tag",
                "triggers": ["<tool_call>"],
                "structures": [{"begin": "<tool_call>a", "schema": {"const": 1}, "end": "."}],
            },
            ["text", "so <tool_call>a1. and <tool_call>a1."],
            ["<tool_call>b", "<tool_call>a2."],
        ),
        (
            {"type": "structural_tag", "format": {"type": "triggered_tags", "triggers": ["<f="], "tags": [TAG]}},
            ["", "so <f=a>1</f>!"],
            ["so <f=b>"],
        ),
        (
            {"type": "structural_tag", "format": {"type": "sequence", "elements": PARTS}},
            ["<think>hm</think>7<f=a>1</f>,<f=a>1</f>"],
            ["<think>hm</think>no"],
        ),
    ],
    ids=lambda value: value["type"] if isinstance(value, dict) else "",
)
def test_what_a_response_format_allows(client, shared_model, tokenizer, response_format, good, bad):
    client.completions.create(model="tiny", prompt="a", n=2, extra_body={"response_format": response_format})
    [grammar] = {submit.sampling.grammar for submit in submits(shared_model)[-2:]}
    vocabulary = LLTokenizer(tokenizer.backend.to_str(), eos_token=EOS)

    def allows(text):
        matcher = LLMatcher(vocabulary, grammar, log_level=0)
        return matcher.consume_tokens(tokenizer.encode(text, False)) and matcher.is_accepting()

    assert [text for text in good + bad if allows(text)] == good


def chain(length):
    links = {f"{at}": {"type": "array", "items": {"$ref": f"#/$defs/{at + 1}"}} for at in range(length)}
    return {"$defs": {**links, f"{length}": {"type": "null"}}, "$ref": "#/$defs/0"}


@pytest.mark.parametrize(
    ("response_format", "cause"),
    [
        (schema({"type": "strin"}), "strin"),
        (schema({"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}), "uniqueItems"),
        (schema({"type": "object", "minProperties": 2}), "minProperties"),
        (schema({"type": "integer", "minimum": 2, "maximum": 1}), "Unsatisfiable"),
        (schema({"$ref": "#/$defs/none"}), "does not exist"),
        (schema({"enum": [2**53 + 1]}), "enum"),
        (schema({"oneOf": [{"type": "integer"}, {"type": "number"}]}), "may overlap"),
        (schema({"$ref": "#"}), "cycle"),
        (schema({**TREE, "properties": {"kids": {"type": "array", "minItems": 1, "items": {"$ref": "#"}}}}), "cycle"),
        (schema(chain(3000)), "too complex"),
        (schema({"enum": list(range(100_000))}), "over 262144 bytes"),
        (schema(json.loads('{"items": ' * 70 + "{}" + "}" * 70)), "64 deep"),
        ({"type": "regex", "regex": "(?=a)"}, "look-around"),
        ({"type": "regex", "regex": "a\\"}, "backslash"),
        ({"type": "regex", "regex": "(" * 9999 + ")" * 9999}, "nested"),
        ({"type": "ebnf", "ebnf": "root ::= root"}, "no output can match"),
        ({"type": "ebnf", "ebnf": "root ::= " + "(" * 9999}, "too complex"),
        ({"type": "structural_tag", "format": {"type": "triggered_tags", "triggers": ["x"], "tags": [TAG]}}, "trigger"),
        ({"type": "yaml"}, "yaml"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_guide_is_a_real_400_that_no_worker_sees(client, shared_model, response_format, cause):
    before = len(submits(shared_model))
    for stream in (True, False):
        with pytest.raises(openai.BadRequestError, match=cause) as caught:
            chat(client, stream, response_format=response_format)
        assert len(caught.value.message) < 1000
    assert len(submits(shared_model)) == before


def test_nothing_is_fetched_for_a_reference(client):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        with pytest.raises(openai.BadRequestError, match="must point into the schema"):
            chat(client, response_format=schema({"$ref": f"http://127.0.0.1:{listener.getsockname()[1]}/schema"}))
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_a_grammar_that_never_compiles_is_cut_off_and_holds_up_no_one(client, server):
    def trials():
        return [child for child in psutil.Process(server.process.pid).children() if child.pid != worker]

    worker = server.worker()["pid"]
    with ThreadPoolExecutor(1) as pool:
        hopeless = pool.submit(chat, client, guided_decoding={"grammar": "\n" * 130_000})
        [trial] = helpers.eventually(trials)
        helpers.eventually(lambda: "-S" in trial.cmdline())
        with helpers.frozen(trial.pid):
            assert chat(client, max_tokens=1).choices and chat(client, guided_decoding={"regex": "new"}).choices
        assert "too complex" in hopeless.exception().message
    assert not trials()


def test_a_grammar_that_a_worker_refuses_is_a_real_400_in_a_stream_too(client):
    with pytest.raises(openai.BadRequestError, match="scripted invalid"):
        chat(client, stream=True, guided_decoding={"json_object": True}, cache_salt="refuse")


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "other"}}}, "tool_choice"),
        ({"tools": TOOLS * 2}, "tools"),
        ({"tools": [{"type": "custom", "custom": {"name": "f"}}]}, "tools"),
        ({"tools": [{"function": {"name": "f", "parameters": {"not": {}}}}], "tool_choice": "required"}, "tools"),
        ({"guided_decoding": {"regex": "a", "json_object": True}}, "guided_decoding"),
        ({"guided_decoding": {"json": "{"}}, "guided_decoding"),
        ({"guided_decoding": {"regex": "a"}, "response_format": {"type": "json_object"}}, "response_format"),
    ],
)
def test_fields_that_do_not_fit_together(client, fields, param):
    with pytest.raises(openai.BadRequestError) as caught:
        chat(client, stream=True, **fields)
    assert caught.value.param == param


def test_only_a_whole_guided_output_says_stop(client, tokenizer, salt):
    def ending(**fields):
        [choice] = chat(client, guided_decoding={"json_object": True}, cache_salt=salt('{"a": 1}'), **fields).choices
        return choice.message.content, choice.finish_reason

    [colon] = tokenizer.encode(":", False)
    assert ending(stop=":") == ending(stop_token_ids=[colon]) == ('{"a"', "length")
    shown = {"skip_special_tokens": False, "include_stop_str_in_output": True, "stop_token_ids": [EOS, END]}
    assert ending(stop="never") == ending(**shown) == ('{"a": 1}', "stop")


def test_a_silent_stream_is_kept_alive(shared_model, tmp_path):
    *start, script = helpers.SCRIPTED_EKIDEN
    hasty = f"from ekiden.front.http import delivery; delivery.KEEP_ALIVE_SEC = 0.01; {script}"
    with helpers.serve((*start, hasty), tmp_path, shared_model) as server:
        with server.open("/v1/completions", {"prompt": [9], "stream": True, "cache_salt": "hold"}) as response:
            lines = filter(bytes.strip, response)
            assert next(line for line in lines if not line.startswith(b"data: {")) == b": keep-alive\n"
            assert next(lines) == b": keep-alive\n"
        server.wait_until_clean()
