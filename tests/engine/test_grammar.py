"""Requests with grammars, on a real engine and a small random model."""

import json
import re

import jsonschema
import pytest
from llguidance import LLMatcher, LLParserLimits

from ekiden.worker.grammars import vocabulary
from ekiden.worker.runner.grammar import Grammar, next_masks
from tests.support.backends import REFERENCE, cases
from tests.support.driver import drive, random_tokens, request
from tests.support.features import EACH_AND_ALL, STYLES, run_with
from tests.support.grammars import END, EOS, from_schema, save_model_with_tokenizer
from tests.support.schemas import random_schema

pytestmark = pytest.mark.slow

regex = LLMatcher.grammar_from_regex
FLAGS = from_schema({"type": "array", "items": {"type": "boolean"}, "minItems": 3, "maxItems": 3})
ROW = {"type": "object", "properties": {"a": {"type": "string", "maxLength": 9}, "b": {"enum": [1, "two"]}}}
ROWS = from_schema({"type": "array", "items": ROW | {"required": ["a", "b"]}, "minItems": 30})


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model_with_tokenizer(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def driver(model):
    with drive(model, **REFERENCE) as driver:
        yield driver


def ask(grammar, seed=0, length=9, **sampling):
    defaults = {"max_tokens": 40, "stop_token_ids": (EOS, END), "temperature": 1.0}
    return request(random_tokens(seed, length, 500), grammar=grammar, seed=seed, **defaults | sampling)


@pytest.mark.parametrize("options", cases("bfloat16", interpreted=False))
def test_a_hundred_schemas(model, options):
    schemas = [random_schema(seed) for seed in range(100) for _ in range(3)]
    submits = [ask(from_schema(schema), seed, max_tokens=200) for seed, schema in enumerate(schemas)]
    with drive(model, **options) as driver:
        outputs = driver.run(submits)
    assert {output.reason for output in outputs} <= {"stop", "length"}
    ended = [(driver.text(one), schema) for one, schema in zip(outputs, schemas, strict=True) if one.reason == "stop"]
    assert len(ended) > 270 and len({text for text, _ in ended}) > 150
    for text, schema in ended:
        jsonschema.Draft202012Validator(schema, format_checker=jsonschema.FormatChecker()).validate(json.loads(text))


@pytest.mark.parametrize("options", cases("bfloat16", interpreted=False))
def test_the_same_tokens_on_every_path(model, options):
    grammars = [ROWS, None, FLAGS, regex("[a-z ]+"), ROWS, from_schema(random_schema(3)), ROWS, regex("(é|日){5}")]
    submits = [
        ask(grammar, length=length, logprobs=2, **STYLES[index % len(STYLES)] | {"seed": index})
        for index, (grammar, length) in enumerate(zip(grammars, [150, 1, 64, 65, 31, 140, 600, 5], strict=True))
    ]
    with drive(model, kv={"tokens_per_block": 16}, **options) as driver:
        plain = driver.plain(submits)
        assert {output.reason for output in plain} == {"stop", "length"}
        for features in EACH_AND_ALL:
            assert run_with(driver, features, submits) == plain, features


@pytest.mark.parametrize("options", cases("bfloat16", interpreted=False))
def test_output_goes_on_alike_from_any_of_its_tokens(model, options):
    """As it must after a move, also from the middle of a character."""
    for grammar, sampling in [(ROWS, {}), (regex("(é|日|a){6,20}"), {"min_tokens": 20, "logit_bias": ((EOS, 50),)})]:
        with drive(model, **options) as driver:
            [whole] = driver.run([ask(grammar, **sampling)])
            resumed = [ask(grammar, **sampling) for _ in whole.tokens]
            for cut, submit in enumerate(resumed):
                submit.tokens += whole.tokens[:cut]
            for cut, output in enumerate(driver.run(resumed)):
                assert (output.tokens, output.reason) == (whole.tokens[cut:], whole.reason)


@pytest.mark.parametrize("options", cases("bfloat16", interpreted=False))
def test_logprobs_are_of_the_raw_distribution(model, options):
    with drive(model, **options) as driver:
        free, guided = (ask(grammar, logprobs=5, logit_bias=((7, 3.0),)) for grammar in (None, FLAGS))
        [free], [guided] = driver.run([free]), driver.run([guided])
    assert guided.scores[0].top_logprobs == free.scores[0].top_logprobs
    assert guided.scores[0].rank > 5


@pytest.mark.parametrize(
    "sampling",
    [
        {},
        {"stop_token_ids": ()},
        {"stop_token_ids": (END,)},
        {"stop_token_ids": (1000,)},  # the tokenizer lacks it
        {"min_tokens": 40},
        {"logit_bias": ((EOS, -100.0), (END, -100.0)), "temperature": 1e-3, "top_k": 1},
        {"logit_bias": ((EOS, 100.0), (END, 100.0))},
    ],
)
def test_a_request_stops_exactly_when_its_grammar_is_finished(driver, sampling):
    [output] = driver.run([submit := ask(FLAGS, **sampling)])
    assert output.reason == "stop" and output.tokens[-1] in (submit.sampling.stop_token_ids or [EOS])
    assert [type(item) for item in json.loads(driver.text(output))] == [bool] * 3


@pytest.mark.parametrize(("sampling", "count"), [({}, 2), ({"min_tokens": 4}, 4), ({"stop_token_ids": ()}, 6)])
def test_where_a_grammar_could_go_on_the_request_decides(driver, sampling, count):
    [output] = driver.run([ask(regex("@{2,6}"), logit_bias=((EOS, 100.0),), **sampling)])
    assert (driver.text(output), output.tokens[-1], output.reason) == ("@" * count, EOS, "stop")


def test_a_stop_token_that_is_text_is_drawn_only_as_text(driver):
    [at] = driver.tokenizer.encode("@").ids
    fields = {"stop_token_ids": (at,), "logit_bias": ((at, 100.0),)}
    submits = [ask(regex("#{1,3}"), **fields), ask(regex("#{1,3}@"), **fields)]
    outputs = driver.run([*submits, ask(regex("#{1,3}@"), min_tokens=9, **fields)])
    assert [(driver.text(output), output.reason) for output in outputs] == [
        (text, "stop") for text in ("###", "#@", "###@")
    ]


def test_a_grammar_may_end_with_a_stop_token_of_its_own(driver):
    [output] = driver.run([ask(f'start: "@" <[{END}]>')])
    assert (driver.text(output), output.tokens[1:], output.reason) == ("@", [END], "stop")


@pytest.mark.parametrize("size", [500, 896, 900, 1200])
def test_the_model_may_have_fewer_or_more_tokens_than_its_tokenizer(tmp_path, size):
    with drive(save_model_with_tokenizer(tmp_path, tokens=900, vocab_size=size), **REFERENCE) as driver:
        outputs = driver.run([ask(regex("[^@]{9,}"), seed, temperature=9.0, max_tokens=9) for seed in range(60)])
        tokens = {token for output in outputs for token in output.tokens}
        assert min(size, 900) - 20 < max(tokens) < min(size, 900)
        [lacking] = driver.run([ask('start: "@" <[898]>')])
    assert (lacking.reason, "the model does not have" in lacking.message) == (
        ("error", True) if size < 899 else ("stop", False)
    )


@pytest.mark.parametrize("grammar", ["start: nothing", regex("("), from_schema({"$ref": "#"}), "start: start"])
def test_a_grammar_that_cannot_begin_is_invalid(driver, grammar):
    [output] = driver.run([ask(grammar)])
    assert (output.reason, output.tokens) == ("invalid", []) and "cannot be compiled" in output.message


def test_a_history_that_breaks_the_grammar_ends_the_request(driver):
    submit = ask(FLAGS)
    submit.tokens += driver.tokenizer.encode("[1").ids
    [output] = driver.run([submit])
    assert (output.reason, output.tokens) == ("error", []) and "could not be followed" in output.message


def test_passing_a_limit_ends_that_request_alone_though_others_share_its_lexer(driver, monkeypatch):
    monkeypatch.setattr(vocabulary, "LIMITS", LLParserLimits(max_lexer_states=100, verbose_errors=False))
    grammar = regex("#[a-z]{900}|@[0-9]+")
    submits = [ask(grammar, seed, max_tokens=120, min_tokens=120) for seed in range(6)]
    for submit, first in zip(submits, "@#@#@@", strict=True):
        submit.tokens += driver.tokenizer.encode(first).ids
    outputs = driver.run(submits)
    assert [output.reason for output in outputs] == ["length", "error", "length", "error", "length", "length"]
    assert outputs[1].tokens and "too many states" in outputs[1].message
    assert all(re.fullmatch("[0-9]+", driver.text(output)) for output in outputs if output.reason == "length")


def test_the_masks_after_drafts_are_those_after_the_same_tokens_kept(driver):
    for grammar in (ROWS, FLAGS, regex("@{2,9}")):
        submit = ask(grammar, min_tokens=4, max_tokens=25)
        [output] = driver.run([submit])
        tokens, wanted = output.tokens, []
        plain, drafting = (Grammar(driver.compile(grammar), submit) for _ in range(2))
        for token in tokens:
            wanted += next_masks([(plain, ())]).tolist()
            plain.observe(token)
        for at, token in enumerate(tokens):
            assert next_masks([(drafting, tokens[at:-1][:4])]).tolist() == wanted[at : at + 5]
            for forbidden in (1, 1000, EOS):
                masks = next_masks([(drafting, [forbidden, token]), (plain, ())]).tolist()
                assert len(masks) == 4 and masks[0] == wanted[at] and all(map(any, masks))
            drafting.observe(token)
        assert drafting.error is None


@pytest.mark.slow
def test_a_lexer_spoilt_in_the_middle_of_drafts_does_not_end_a_bystander(driver, monkeypatch):
    def bystander(**config):
        driver.compile.cache_clear()
        submits = [ask(regex("#@{900}|%(~!){30}"), seed, max_tokens=150) for seed in range(2)]
        for submit, first in zip(submits, "#%", strict=True):
            submit.tokens.append(driver.tokenizer.token_to_id(first))
        return driver.restart(speculative_config=config).run(submits)[1]

    for limit in range(80, 112, 4):
        monkeypatch.setattr(vocabulary, "LIMITS", LLParserLimits(max_lexer_states=limit, verbose_errors=False))
        assert bystander(max_draft_len=15, adaptive=False) == bystander(max_draft_len=0)
