"""Schemas through handoffs and off dead workers."""

import json
import os
import signal

import jsonschema
import pytest

from ekiden import SamplingParams, WorkerError
from tests.cluster.helpers import BLOCK, outputs, start, total, wait_clean, workers
from tests.support.driver import random_tokens

pytestmark = pytest.mark.slow

FIELDS = {"name": {"type": "string", "maxLength": 6}, "age": {"type": "integer", "minimum": 0, "maximum": 99}}
PERSON = {"type": "object", "properties": FIELDS, "required": list(FIELDS), "additionalProperties": False}
SHAPES = [
    {},
    {"temperature": 1.0, "seed": 1, "n": 3},
    {"prompt_logprobs": 1, "repetition_penalty": 1.3},
    {"ignore_eos": True},
    {"min_tokens": 300},
    {"max_tokens": 1},
    {"stop": "{"},
]


def guided(schema, **fields):
    return SamplingParams(guided_decoding={"json": schema}, **{"max_tokens": 300, "logprobs": 1, **fields})


@pytest.fixture(scope="module")
def llm(model, backend):
    with start(model, backend, prefill=1, decode=2) as llm:
        yield llm


def test_a_schema_through_a_handoff(llm, plain):
    requests = [
        (random_tokens(f"{length} {index}", length), guided(PERSON, **shape))
        for length in (1, BLOCK + 1, 500)
        for index, shape in enumerate(SHAPES)
    ]
    wanted, before = outputs(plain, requests), total(llm, "fetched_tokens")
    assert outputs(llm, requests) == wanted
    for choice in (choice for choices in wanted[-len(SHAPES) : -2] for choice in choices):
        assert choice.finish_reason == "stop"
        jsonschema.validate(json.loads(choice.text), PERSON)
    wait_clean(llm, 3)
    assert total(llm, "fetched_tokens") > before and total(llm, "missed_fetches") == 0


def test_a_grammar_that_fails_on_the_way_leaves_nothing(llm):
    with pytest.raises(WorkerError, match="could not be followed"):
        llm.generate([5], SamplingParams(guided_decoding={"grammar": 'start: "a" start'}))
    wait_clean(llm, 3)


def test_a_stream_moved_off_a_dead_worker_keeps_its_place_in_the_schema(llm, plain):
    schema = {"type": "array", "items": PERSON, "minItems": 40, "maxItems": 40}
    prompt, params = random_tokens(0, 100), guided(schema, max_tokens=3900, temperature=1.0, seed=5)
    result = llm.generate_async(prompt, params, streaming=True)
    next(one for one in result if one.outputs[0].length > 12)
    [victim] = [worker for worker in workers(llm, "generation") if worker["routed_requests"]]
    os.kill(victim["pid"], signal.SIGKILL)
    assert result.result().outputs == plain.generate(prompt, params).outputs
    jsonschema.validate(json.loads(result.outputs[0].text), schema)
    assert llm.cluster_info()["moved_requests"] == 1
    wait_clean(llm, 3)
