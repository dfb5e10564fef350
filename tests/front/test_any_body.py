"""No request body gives a 5xx, a hang or bad JSON, or disturbs another client."""

import copy
import json
import os
import random
from collections import Counter

import pytest

from tests.front.families import TOOLS, WEATHER, write_family
from tests.front.helpers import TEXT

pytestmark = pytest.mark.slow

SEED, BODIES = int(os.environ.get("EKIDEN_TEST_SEED", "0")), int(os.environ.get("EKIDEN_TEST_BODIES", "600"))

CALL = {"id": "a", "type": "function", "function": {"name": "weather", "arguments": '{"city": "x"}'}}
MESSAGES = [
    {"role": "developer", "content": [{"type": "text", "text": "a"}]},
    {"role": "assistant", "content": None, "reasoning_content": "b", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "a", "name": "weather", "content": "c"},
]
TAG = {"type": "tag", "begin": "<tool_call>", "content": {"type": "any_text"}, "end": "."}
COMMON = {
    "model": "tiny",
    "stream": True,
    "stream_options": {"include_usage": True, "continuous_usage_stats": True},
    "n": 2,
    "temperature": 1,
    "top_p": 0.5,
    "top_k": 5,
    "seed": 1,
    "stop": ["to"],
    "stop_token_ids": [9],
    "min_tokens": 1,
    "ignore_eos": True,
    "logit_bias": {"9": 1},
    "prompt_logprobs": 1,
    "skip_special_tokens": False,
    "return_token_ids": True,
    "priority": 1,
    "conversation_params": {"conversation_id": "a"},
}
CHAT = {
    "tools": TOOLS,
    "parallel_tool_calls": False,
    "reasoning_effort": "low",
    "logprobs": True,
    "chat_template_kwargs": {"enable_thinking": False},
    "continue_final_message": True,
}
# Each new grammar takes a process, so few bodies get one of these.
GUIDES = [
    {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "weather"}}},
    {"response_format": {"type": "json_schema", "json_schema": {"schema": WEATHER}}},
    {"guided_decoding": {"grammar": 'root ::= "a"'}},
    {"guided_decoding": {"structural_tag": {"format": {"type": "triggered_tags", "triggers": ["<"], "tags": [TAG]}}}},
]
ROUTES = [
    ("/v1/chat/completions", {"messages": MESSAGES, "max_tokens": 12}, COMMON | CHAT),
    ("/v1/completions", {"prompt": [TEXT, [9]], "max_tokens": 12}, COMMON | {"echo": True, "logprobs": 3}),
    ("/tokenize", {"messages": MESSAGES}, {"tools": TOOLS, "add_generation_prompt": False}),
    ("/detokenize", {"tokens": [9, 200]}, {"skip_special_tokens": True}),
]
ODD = [
    0,
    -1,
    1,
    21,
    2**31,
    2**64,
    10**30,
    5e-324,
    1e308,
    True,
    None,
    "",
    "x",
    "\0\x7f駅",
    "\ud800",
    "<think>",
    "x" * 300,
]
ODD += [[], [0], [None], ["x", 1], [[]], [{}], {}, {"": None}, {"type": []}, {"$ref": "#"}, {"$ref": 1}, "{{ 1 }}"]


@pytest.fixture(scope="module")
def shared_model(tmp_path_factory):
    return write_family(tmp_path_factory.mktemp("model"), "qwen")


def places(node):
    for key in node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
        yield node, key
        yield from places(node[key])


def make_request(generator):
    [(path, needed, optional)] = generator.choices(ROUTES, [5, 3, 1, 1])
    body = needed | {key: value for key, value in optional.items() if generator.random() < 0.3}
    guided = path == "/v1/chat/completions" and generator.random() < 0.1
    guide = copy.deepcopy(generator.choice(GUIDES)) if guided else {}
    body = copy.deepcopy(body)
    for _ in range(generator.randrange(3)):
        if found := list(places(guide or body)):
            node, key = generator.choice(found)
            if generator.random() < 0.15:
                del node[key]
            else:
                node[key] = copy.deepcopy(generator.choice(ODD))
    return path, body | guide


def refuse_constant(name):
    raise AssertionError(f"{name} is not JSON")


def test_any_body_gets_a_4xx_or_a_valid_reply(server):
    fields = {"prompt": TEXT, "max_tokens": 4000, "temperature": 1, "seed": 3, "ignore_eos": True}
    alone = server.json("/v1/completions", fields)["choices"][0]["text"]
    bystander = server.stream("/v1/completions", fields)
    generator, statuses = random.Random(SEED), Counter()
    for _ in range(BODIES):
        path, body = make_request(generator)
        status, text = server.fetch(path, body)
        assert status in (200, 400, 404), (path, body, text)
        statuses[status] += 1
        events = [text]
        if text.startswith("data: "):
            *events, done = (event.removeprefix("data: ") for event in text.split("\n\n")[:-1])
            assert done == "[DONE]"
        for event in events:
            assert ("error" in json.loads(event, parse_constant=refuse_constant)) == (status != 200), (body, event)
    assert min(statuses[200], statuses[400]) > BODIES / 4
    assert "".join(chunk["choices"][0]["text"] for chunk in bystander) == alone
    server.wait_until_clean()
