"""Tokens to text."""

import json
import random

import pytest

from ekiden import RequestError, SamplingParams
from ekiden.core.errors import StartupError
from ekiden.core.messages import Sampling, Submit
from ekiden.front.choice import Choice
from ekiden.front.text.tokenizer import Tokenizer
from tests.front.helpers import END, TEXT, VOCAB_SIZE, byte_fallback_tokenizer, byte_level_tokenizer, write_model


@pytest.fixture(scope="module", params=[byte_level_tokenizer, byte_fallback_tokenizer])
def tokenizer(request, tmp_path_factory):
    return Tokenizer(write_model(tmp_path_factory.mktemp("model"), request.param))


def run(tokenizer, tokens, streaming, ending="length", together=1, **fields):
    params = SamplingParams(**fields)
    submit = Submit(0, [0], 1, Sampling(max_tokens=len(tokens), min_tokens=params.min_tokens or 0))
    choice, pieces = Choice(submit, params, tokenizer, streaming), []
    choice.listener = lambda choice: pieces.append(choice.take().text)
    for count, token in enumerate(tokens, start=1):
        choice.tokens.append(token)
        choice.scores.append(count)
        if (choice.incremental and count % together == 0) or count == len(tokens):
            choice.advance(ending if count == len(tokens) else None)
        if choice.finish_reason:
            break
    return "".join(pieces), choice


def continuation(tokenizer, text):
    """Tokens that add exactly this text to a prompt."""
    return tokenizer.encode(f"x,{text}", False)[len(tokenizer.encode("x,", False)) :]


@pytest.mark.parametrize("streaming", [False, True])
def test_leading_space_and_split_characters_survive(tokenizer, streaming):
    assert run(tokenizer, continuation(tokenizer, f" {TEXT}"), streaming)[0] == f" {TEXT}"


@pytest.mark.parametrize("streaming", [False, True])
def test_a_character_cut_by_the_end_is_flushed(tokenizer, streaming):
    text, _ = run(tokenizer, continuation(tokenizer, "to 😀")[:-3], streaming)
    assert text == "to \ufffd"


@pytest.mark.parametrize("skip", [False, True])
def test_streamed_equals_whole_for_any_ids(tokenizer, skip):
    generator = random.Random(0)
    spelled = continuation(tokenizer, "駅伝😀ï")
    for _ in range(300):
        tokens = []
        for _ in range(generator.randrange(1, 8)):
            start = generator.randrange(len(spelled))
            tokens += generator.choice([spelled[start : start + 6], [generator.randrange(VOCAB_SIZE)], [END]])
        streamed, whole = (run(tokenizer, tokens, streaming, skip_special_tokens=skip) for streaming in (True, False))
        assert streamed[0] == whole[0], tokens


def test_ids_beyond_the_tokenizer_give_no_text(tokenizer):
    tokens = [*continuation(tokenizer, "a"), *[VOCAB_SIZE - 1] * 200, *continuation(tokenizer, " b")]
    assert run(tokenizer, tokens, streaming=True)[0] == "a b"


@pytest.mark.parametrize("keep", [False, True])
def test_every_substring_works_as_a_stop_string(tokenizer, keep):
    tokens = continuation(tokenizer, TEXT)
    for start in range(len(TEXT)):
        for stop in (TEXT[start : start + length] for length in (1, 2, 9)):
            text, choice = run(tokenizer, tokens, True, stop=[stop, "passes!"], include_stop_str_in_output=keep)
            assert text == TEXT[: TEXT.index(stop)] + stop * keep
            assert (choice.finish_reason, choice.stop_reason) == ("stop", stop)
            assert stop not in tokenizer.decode_continuation(choice.tokens[:-1], True)


@pytest.mark.parametrize("stop", ["伝 to", "n", "never"])
def test_tokens_that_come_together_count_as_if_they_came_one_by_one(tokenizer, stop):
    tokens = continuation(tokenizer, f"not {TEXT}")

    def outcome(together):
        text, choice = run(tokenizer, tokens, True, together=together, stop=stop, min_tokens=4)
        return text, choice.tokens, choice.scores, choice.finish_reason, choice.stop_reason

    assert outcome(2) == outcome(7) == outcome(len(tokens)) == outcome(1)


def test_text_held_for_a_stop_string_is_released_at_the_end(tokenizer):
    text, choice = run(tokenizer, continuation(tokenizer, TEXT), True, stop="or not at all")
    assert (text, choice.finish_reason) == (TEXT, "length")


def test_a_stop_string_waits_for_min_tokens(tokenizer):
    tokens = continuation(tokenizer, "x,y,z,w")
    assert run(tokenizer, tokens, True, stop=",", min_tokens=1)[0] == "x"
    assert run(tokenizer, tokens, True, stop=",", min_tokens=2)[0] == "x,y"


@pytest.mark.parametrize("streaming", [False, True])
def test_a_stop_token_is_shown_only_on_request(tokenizer, streaming):
    tokens = continuation(tokenizer, "x,")
    text, choice = run(tokenizer, tokens, streaming, "stop", stop_token_ids=tokens[-1:])
    assert (text, choice.stop_reason, choice.tokens) == ("x", tokens[-1], tokens)
    assert run(tokenizer, tokens, streaming, "stop", include_stop_str_in_output=True)[0] == "x,"


def test_token_bytes_join_to_the_text(tokenizer):
    assert b"".join(map(tokenizer.token_bytes, continuation(tokenizer, f" {TEXT}"))) == f" {TEXT}".encode()


def render(folder, override=None):
    return Tokenizer(folder, override).template.render([{"role": "user", "content": "hi"}])


def test_where_the_template_comes_from(tmp_path):
    named = [{"name": "tool_use", "template": "no"}, {"name": "default", "template": "listed {{ eos_token }}"}]
    folder = write_model(tmp_path, template=named)
    assert render(folder) == "listed <|tokenizer|>"
    (folder / "chat_template.jinja").write_text("file {{ messages[0].content }}", encoding="utf-8-sig")
    assert render(folder) == "file hi"
    (folder / "mine.jinja").write_text("mine")
    assert render(folder, str(folder / "mine.jinja")) == "mine"
    assert render(folder, "inline {{ bos_token }}") == "inline <s>"


def test_an_empty_template_is_refused_at_the_start(model):
    (model / "empty.jinja").touch()
    for given in ("", str(model / "empty.jinja")):
        with pytest.raises(StartupError, match="'chat_template' is empty"):
            Tokenizer(model, given)


@pytest.mark.parametrize("blank", ["", "\n"])
def test_a_checkpoints_blank_template_counts_as_none(model, blank):
    (model / "chat_template.jinja").write_text(blank)
    with pytest.raises(RequestError, match="no chat template"):
        Tokenizer(model).template.render([{"role": "user", "content": "hi"}])


def test_templates_run_in_a_sandbox(model):
    with pytest.raises(RequestError, match="unsafe"):
        render(model, "{{ messages.__class__.__mro__ }}")


def test_settings_saved_from_training_do_not_cut_prompts(model):
    expected = Tokenizer(model).encode(TEXT, True)
    saved = Tokenizer(model).backend
    saved.enable_truncation(4)
    saved.save(str(model / "tokenizer.json"))
    assert Tokenizer(model).encode(TEXT, True) == expected


def test_tokens_listed_only_in_the_tokenizer_config_are_added(model):
    size = Tokenizer(model).backend.get_vocab_size()
    (model / "tokenizer_config.json").write_text(json.dumps({"added_tokens_decoder": {size: {"content": "<think>"}}}))
    assert Tokenizer(model).encode("<think>", False) == [size]
