"""Each family's calls and reasoning: how they are read, and what their grammars allow."""

import json
import random
from functools import cache

import jsonschema
import pytest
from llguidance import LLMatcher, LLTokenizer

from ekiden import RequestError, SamplingParams, StartupError
from ekiden.core.config import Options
from ekiden.core.messages import Finished
from ekiden.front.chat.conversation import Conversation
from ekiden.front.model import load_model
from ekiden.front.params import Scheduling, convert, parse_params
from ekiden.front.prepare import constrain, draft_grammar, encode_chat, make_choices
from tests.front.families import FAMILIES, TOOLS, WEATHER, tagged, write_family
from tests.front.helpers import EOS
from tests.routing.helpers import worker

pytestmark = pytest.mark.slow

HI = [{"role": "user", "content": "hi"}]
ODD = {"city": '駅"}\\</b>😀', "days": 2}
ODD_JSON = json.dumps(ODD, ensure_ascii=False)
BOTH = [("weather", ODD_JSON), ("time", "{}")]
XML = "<tool_call>\n<function=weather>\n<parameter=city>\n12\n</parameter>\n<parameter=days>\n2\n</parameter>\n"


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    @cache
    def load(family, **options):
        return load_model(str(write_family(tmp_path_factory.mktemp(family), family)), Options(**options), None)

    return load


def prompt_of(model, **fields):
    return encode_chat(model, convert({"messages": HI, "tools": TOOLS, **fields}, Conversation))


def begin(model, streaming=False, guide=None, **fields):
    prompt = prompt_of(model, **fields)
    params = parse_params({"max_tokens": None, "guided_decoding": guide})
    scheduling = Scheduling(priority=0.5, cache_salt="")
    draft = draft_grammar(model, prompt, params)
    [choice] = make_choices(model, [worker("a")], prompt, params, scheduling, streaming, draft)
    constrain([choice])
    return choice


def read(choice, tokens):
    """Reasoning, answer, calls and finish reason, joined from the deltas. Only EOS makes it stop."""
    deltas = []
    choice.listener = lambda choice: deltas.append(choice.take())
    for count, token in enumerate(tokens, start=1):
        choice.tokens.append(token)
        if count == len(tokens):
            choice.finished = Finished(0, "stop" if token == EOS else "length")
        if choice.incremental or choice.finished:
            choice.catch_up()
        if choice.finish_reason:
            break
    calls = []
    for call in (call for delta in deltas for call in delta.calls):
        calls += [(call.name, "")] if call.id else []
        calls[call.index] = (calls[call.index][0], calls[call.index][1] + "".join(call.pieces))
    joined = ("".join(getattr(delta, field) for delta in deltas) for field in ("reasoning", "text"))
    return *joined, calls, choice.finish_reason


def say(model, text):
    return [*model.tokenizer.encode(text, False), EOS]


@pytest.mark.parametrize(
    ("family", "text", "reasoning", "answer", "calls"),
    [
        ("qwen", "<think>\nso <tool_call> 駅\n</think>\n\nYes. ", "so <tool_call> 駅", "Yes. ", []),
        ("qwen", " Not <think>now</think>", "", " Not <think>now</think>", []),
        ("qwen", f"<think>a</think>Wait.\n{tagged('weather', ODD)}\n{tagged('time', {})}\n", "a", "Wait.", BOTH),
        ("qwen", f"{tagged('time', {})} [sic]", "", " [sic]", BOTH[1:]),
        ("qwen", f'<tool_call>{{"arguments": {ODD_JSON}, "name": "weather"}}</tool_call>', "", "", BOTH[:1]),
        ("qwen", '<tool_call>{"name": "time", "arguments": "{}"}', "", "", BOTH[1:]),
        ("qwen", '<tool_call>{"name": "time", "arguments": {}\n</tool_call>', "", "", BOTH[1:]),
        ("qwen", 'a <tool_call> {"name": 1} b</tool_call>', "", 'a <tool_call> {"name": 1} b</tool_call>', []),
        ("thinker", f"a </thin\n</think>\n\n{tagged('time', {})}", "a </thin", "", BOTH[1:]),
        ("thinker", "<think>\nagain</think>b", "again", "b", []),
        ("coder", f"{XML}</function>\n</tool_call>", "", "", [("weather", '{"city": "12", "days": 2}')]),
        ("llama", f'<|python_tag|>{{"name": "weather", "parameters": {ODD_JSON}}}; {{"name": "time"}}', "", "", BOTH),
        ("llama", ' [{"name": "Ann", "parameters": {}}] ', "", ' [{"name": "Ann", "parameters": {}}] ', []),
        ("llama", 'Try {"name": "time", "parameters": {}}', "", 'Try {"name": "time", "parameters": {}}', []),
        (
            "mistral",
            f'[TOOL_CALLS] [{{"name": "weather", "arguments": {ODD_JSON}, "id": "x"}}, {{"name": "time"}}]',
            "",
            "",
            BOTH,
        ),
        ("mistral-small", f"So[TOOL_CALLS]weather[ARGS]{ODD_JSON}[TOOL_CALLS]time[CALL_ID]x[ARGS]{{}}", "", "So", BOTH),
        ("gemma", f"1 < 2 <tool\n{tagged('weather', ODD)}", "", "1 < 2 <tool", BOTH[:1]),
        ("gemma", '<tool_call>[{"name": "time", "arguments": {}}]</tool_call>', "", "", BOTH[1:]),
        ("gemma", "<think>a</think>b <tool_", "", "<think>a</think>b <tool_", []),
    ],
    ids=lambda value: value if value in list(FAMILIES) else "",
)
def test_a_reply_reads_the_same_streamed_or_whole_wherever_it_is_cut(load, family, text, reasoning, answer, calls):
    model = load(family)
    tokens = say(model, text)
    assert read(begin(model), tokens) == (reasoning, answer, calls, "tool_calls" if calls else "stop")
    for end in range(1, len(tokens) + 1):
        whole = read(begin(model), tokens[:end])
        assert read(begin(model, streaming=True), tokens[:end]) == whole
        assert (whole[-1] == "length") == (end < len(tokens))
        assert answer.startswith(whole[1]) or not whole[2]  # no syntax of a call is left over as text


@pytest.mark.parametrize("family", FAMILIES)
def test_any_jumble_of_markers_reads_the_same_streamed_or_whole(load, family):
    model, generator = load(family), random.Random(0)
    pieces = [*'{}[]",;:\\ \n<x', "<think>", "</think>", "<tool_call>", "</tool_call>", "[TOOL_CALLS]", "[ARGS]"]
    pieces += [
        '{"name": "time", "arguments": {',
        '{"name": "time"}',
        "<function=time>",
        "<parameter=a>",
        "</parameter>",
    ]
    for _ in range(150):
        tokens = say(model, "".join(generator.choices(pieces, k=generator.randrange(1, 12))))
        assert read(begin(model, streaming=True), tokens) == read(begin(model), tokens)


def test_arguments_are_streamed_as_they_come(load):
    model = load("qwen")
    choice = begin(model, streaming=True)
    choice.tokens += model.tokenizer.encode('<tool_call>\n{"name": "weather", "arguments": {"city": "Os', False)
    choice.advance()
    [call] = choice.take().calls
    assert (call.name, "".join(call.pieces)) == ("weather", '{"city": "Os')


def test_a_call_that_the_model_breaks_off_is_not_reported_as_whole(load):
    model = load("coder")
    assert read(begin(model), say(model, XML))[2:] == ([("weather", '{"city": "12", "days": 2')], "length")


@pytest.mark.parametrize("streaming", [False, True])
def test_without_parallel_calls_generation_ends_with_the_first(load, streaming):
    model = load("qwen")
    choice = begin(model, streaming, parallel_tool_calls=False)
    assert read(choice, say(model, tagged("weather", ODD) + tagged("time", {})))[2:] == (BOTH[:1], "tool_calls")
    assert model.tokenizer.decode(choice.tokens, False).endswith(ODD_JSON)


def test_with_tool_choice_none_the_model_is_shown_no_tools_and_none_are_read(load):
    model = load("qwen")
    choice = begin(model, tool_choice="none")
    assert choice.submit.tokens == begin(model, tools=None).submit.tokens != begin(model).submit.tokens
    assert read(choice, say(model, tagged("time", {}))) == ("", tagged("time", {}), [], "stop")


CONTINUED = {"messages": [*HI, {"role": "assistant", "content": "<think>So"}], "continue_final_message": True}


@pytest.mark.parametrize(
    ("options", "fields", "text", "reasoning"),
    [
        ({}, {"chat_template_kwargs": {"enable_thinking": False}}, "<think>a</think>b", ""),
        ({}, {"reasoning_effort": "none"}, "<think>a</think>b", ""),
        ({}, {"reasoning_effort": "high"}, "<think>a</think>b", "a"),
        ({}, CONTINUED, "a</think>b", "a"),
        ({"reasoning_parser": "none"}, {}, "<think>a</think>b", ""),
        ({"reasoning_parser": "deepseek-r1"}, {}, "a</think>b", "a"),
        ({"reasoning_parser": "deepseek-r1"}, {"reasoning_effort": "none"}, "a</think>b", ""),
    ],
)
def test_when_reasoning_is_split(load, options, fields, text, reasoning):
    model = load("qwen", **options)
    assert read(begin(model, tools=None, **fields), say(model, text))[:2] == (reasoning, "b" if reasoning else text)


def test_the_tool_parser_can_be_chosen(load):
    model = load("gemma", tool_parser="llama3_json")
    assert read(begin(model), say(model, '{"name": "time", "parameters": {}}'))[2] == BOTH[1:]
    with pytest.raises(StartupError, match="no tool_parser 'kimi_k2'"):
        load("gemma", tool_parser="kimi_k2")


@pytest.mark.parametrize("family", FAMILIES)
def test_every_template_takes_calls_and_results_back(load, family):
    calls = [
        {"id": "call_one", "type": "function", "function": {"name": "weather", "arguments": ODD_JSON}},
        {"id": "call_two", "type": "function", "function": {"name": "time", "arguments": '{"cut": '}},
    ]
    results = [{"role": "tool", "tool_call_id": call["id"], "content": f"from {call['id']}"} for call in calls]
    messages = [*HI, {"role": "assistant", "content": None, "tool_calls": calls}, *results, *HI]
    text = prompt_of(load(family), messages=messages).text
    assert "The forecast." in text and "from call_one" in text and "from call_two" in text
    assert ("(tools)" in text) == (family != "gemma")


def matcher_of(model, choice):
    tokenizer = LLTokenizer(model.tokenizer.backend.to_str(), eos_token=EOS)
    return LLMatcher(tokenizer, choice.submit.sampling.grammar, log_level=0)


def wander(model, choice, generator):
    """Random tokens that the grammar allows, with a liking for those that end things."""
    matcher, tokens = matcher_of(model, choice), []
    liked = [EOS, *model.tokenizer.added_tokens.values()]
    closing = model.tokenizer.encode("</think>", False)
    while tokens[-1:] != [EOS]:
        allowed = [token for token, bias in enumerate(matcher.compute_logit_bias()) if bias]
        step = [generator.choices(allowed, [20 if token in liked else 1 for token in allowed])[0]]
        if len(tokens) == 5 and matcher.validate_tokens(closing) == len(closing):
            step = closing
        assert step == [EOS] or matcher.consume_tokens(step), matcher.get_error()
        tokens += step
        if len(tokens) > 300:
            break
    return tokens


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("tool_choice", ["required", {"type": "function", "function": {"name": "weather"}}])
def test_whatever_a_forced_grammar_allows_is_valid_calls(load, family, tool_choice):
    model, generator, counts = load(family), random.Random(0), set()
    for _ in range(25):
        choice = begin(model, tool_choice=tool_choice)
        _, answer, calls, reason = read(choice, wander(model, choice, generator))
        if reason != "length":
            assert (answer, reason) == ("", "tool_calls")
            for name, arguments in calls:
                schema = {"weather": {**WEATHER, "additionalProperties": False}, "time": {"const": {}}}[name]
                jsonschema.validate(json.loads(arguments), schema)
            counts.add(len(calls))
    assert counts == {1} if tool_choice != "required" else 1 in counts


def allows(model, text, **fields):
    matcher = matcher_of(model, begin(model, **fields))
    followed = all(matcher.compute_logit_bias()[one] and matcher.consume_token(one) for one in say(model, text)[:-1])
    return followed and matcher.is_accepting()


@pytest.mark.parametrize("family", FAMILIES)
def test_which_calls_a_grammar_allows(load, family):
    model = load(family)
    syntax = prompt_of(model).form.syntax
    thoughts = "a</think>\n\n" if family == "thinker" else ""
    good, bad = (thoughts + syntax.write([("weather", arguments)]) for arguments in ('{"city": "x"}', '{"days": 1}'))
    two = thoughts + syntax.write(BOTH[1:] * 2)
    assert allows(model, two, tool_choice="required")
    assert not allows(model, two, tool_choice="required", parallel_tool_calls=False)
    strict = {"tools": [{"type": "function", "function": {**TOOLS[0]["function"], "strict": True}}]}
    assert [allows(model, text, **strict) for text in (good, thoughts + "Just text.", bad)] == [True, True, False]
    guided = {"guide": {"json": {"type": "integer"}}}
    assert [allows(model, text, **guided) for text in (good, thoughts + "12", thoughts + "x")] == [True, True, False]


def allowed(mode, *names):
    tools = [{"type": "function", "function": {"name": name}} for name in names]
    return {"tool_choice": {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": tools}}}


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("mode", ["auto", "required"])
def test_the_model_is_shown_all_tools_and_can_call_only_the_allowed(load, family, mode):
    model, fields = load(family), allowed(mode, "time")
    assert prompt_of(model, **fields).tokens == prompt_of(model).tokens
    thoughts, syntax = "a</think>\n\n" if family == "thinker" else "", prompt_of(model).form.syntax
    replies = syntax.write(BOTH[1:]), syntax.write(BOTH[:1]), "Just text."
    assert [allows(model, thoughts + reply, **fields) for reply in replies] == [True, False, mode == "auto"]


@pytest.mark.parametrize(
    "fields", [allowed("auto", "other"), allowed("required"), {"tool_choice": {"type": "allowed_tools"}}]
)
def test_allowed_tools_that_cannot_be_met_are_refused(load, fields):
    with pytest.raises(RequestError, match="tool_choice"):
        prompt_of(load("qwen"), **fields)


@pytest.mark.parametrize(("family", "opening"), [("qwen", "<think>\n"), ("thinker", "")])
def test_a_guide_applies_to_the_answer_only(load, family, opening):
    model, fields = load(family), {"guide": {"regex": "[0-9]+"}}
    text = f"{opening}free {{ text\n</think>\n\n"
    assert [allows(model, text + answer, **fields) for answer in ("12", "x", "")] == [True, False, False]
    assert allows(model, "12", **fields) == (family == "qwen")
    quoted = json.dumps(tagged("time", {}))
    assert read(begin(model, guide={"json": {}}), say(model, text + quoted)) == ("free { text", quoted, [], "stop")


def test_only_requests_that_need_them_get_a_reader_or_a_grammar(load):
    assert prompt_of(load("llama"), tools=None).form is None
    assert draft_grammar(load("qwen"), prompt_of(load("qwen")), SamplingParams()) is None
