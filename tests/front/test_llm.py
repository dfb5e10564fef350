"""The Python API, on the scripted worker."""

import asyncio
import gc
import io
import math
import signal
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import numpy as np
import pytest

from ekiden import LLM, Logprob, RequestError, SamplingParams, WorkerError
from ekiden.core.messages import Cancel, Submit
from ekiden.front.text.stops import StopStrings
from tests.front.helpers import (
    BOS,
    CONFIG_EOS,
    END,
    EOS,
    TEXT,
    TOKENIZER_EOS,
    VOCAB_SIZE,
    eventually,
    frozen,
    messages_received,
    submits,
    write_model,
)

HI = [{"role": "user", "content": "hi"}]


def running(llm):
    return llm.cluster_info()["workers"][0]["running"]


def test_every_form_of_prompt(llm):
    params = SamplingParams(max_tokens=3)
    for prompt in ([9, 8, 7], (9, 8, 7), np.array([9, 8, 7]), [np.int64(9), 8, 7], {"prompt_token_ids": [9, 8, 7]}):
        assert llm.generate(prompt, params).outputs[0].token_ids == [9, 8, 7]
    text, ids = llm.generate(["the relay", [9, 8]], [params, SamplingParams(max_tokens=5)])
    assert (text.prompt, text.prompt_token_ids[0], text.outputs[0].text) == ("the relay", BOS, "the relay")
    assert (ids.prompt, ids.outputs[0].token_ids, ids.cached_tokens) == (None, [9, 8, 9, 8, 9], 1)
    assert ids.finished and ids.outputs[0].finish_reason == "length"
    assert llm.generate([]) == []


def test_chat(llm):
    one = llm.chat(HI, chat_template_kwargs={"mood": "!"})
    assert one.prompt == "<s>[user] hi<|end|>\n[assistant!] "
    assert one.prompt_token_ids.count(BOS) == 1
    assert (one.outputs[0].text, one.outputs[0].finish_reason) == ("[user] hi", "stop")
    assert [r.prompt for r in llm.chat([HI, HI], continue_final_message=True)] == ["<s>[user] hi"] * 2


@pytest.mark.parametrize("eos", [EOS, END, CONFIG_EOS, TOKENIZER_EOS])
def test_every_eos_stops_unless_ignored(llm, eos):
    output = llm.generate([9, eos, 8]).outputs[0]
    assert (output.token_ids, output.finish_reason, output.stop_reason) == ([9, eos], "stop", None)
    assert llm.generate([9, eos, 8], SamplingParams(ignore_eos=True)).outputs[0].length == 32


def test_what_reaches_the_worker(llm, shared_model):
    def sent(**fields):
        llm.generate([9], SamplingParams(**fields), priority=0.25, cache_salt="pepper")
        return submits(shared_model)[-1]

    fields = {"max_tokens": 3, "min_tokens": 2, "temperature": 0.5, "top_p": 0.9, "top_k": 7, "min_p": 0.1, "seed": 4}
    fields |= {"repetition_penalty": 1.5, "presence_penalty": 0.25, "frequency_penalty": -0.5, "logprobs": 1}
    submit = sent(**fields, logit_bias={5: 2}, stop_token_ids=[77], ignore_eos=True)
    assert {name: getattr(submit.sampling, name) for name in fields} == fields
    assert (submit.sampling.logit_bias, submit.sampling.stop_token_ids) == (((5, 2.0),), (77,))
    assert (submit.priority, submit.cache_salt) == (0.25, "pepper")
    assert [sent(**case).sampling.temperature for case in ({}, {"top_k": 5}, {"temperature": 1e-30})] == [0, 1, 0]
    assert sent(seed=-1).sampling.seed == 2**64 - 1
    assert sent().sampling.seed != sent().sampling.seed


def test_a_forked_child_draws_seeds_of_its_own():
    script = "import os; from ekiden.front.prepare import _seeds; os.fork(); os.write(1, b'%a ' % _seeds.random())"
    assert len(set(subprocess.check_output([sys.executable, "-c", script]).split())) == 2


def test_seeds_and_n(llm):
    def draw(seed, n):
        result = llm.generate([9], SamplingParams(temperature=1, seed=seed, n=n, ignore_eos=True))
        return [tuple(output.token_ids) for output in result.outputs]

    assert draw(1, 3) == draw(1, 3)
    assert draw(1, 3)[0] == draw(1, 1)[0]
    assert len({*draw(1, 3), *draw(2, 3)}) == 6


def test_logprobs(llm):
    output = llm.generate([256, 512], SamplingParams(max_tokens=2, logprobs=1, prompt_logprobs=0)).outputs[0]
    assert output.logprobs[0] == {257: Logprob(-0.5, 1), 256: Logprob(-1.25, 2)}
    assert output.cumulative_logprob == -2.75
    assert output.prompt_logprobs == [None, {512: Logprob(-1.5, 2)}]
    scored = llm.generate([256, 512], SamplingParams(max_tokens=0, prompt_logprobs=0)).outputs[0]
    assert (scored.token_ids, scored.prompt_logprobs) == ([], output.prompt_logprobs)


def test_streams_add_up_to_the_whole_result(llm):
    params = SamplingParams(max_tokens=200, n=2, temperature=1, seed=3, logprobs=1, ignore_eos=True)
    whole = llm.generate(TEXT, params)

    def diffs(result):
        return [(output.text_diff, output.token_ids_diff, output.logprobs_diff) for output in result.outputs]

    async def follow():
        assert (await llm.generate_async(TEXT, params)).outputs == whole.outputs
        assert llm.generate(TEXT, params).outputs == whole.outputs  # blocking, inside a running loop
        return [diffs(result) async for result in llm.generate_async(TEXT, params, streaming=True)]

    stream = llm.generate_async(TEXT, params, streaming=True)
    for steps in ([diffs(result) for result in stream], asyncio.run(follow())):
        for output in whole.outputs:
            texts, tokens, logprobs = zip(*(step[output.index] for step in steps), strict=True)
            assert "".join(texts) == output.text
            assert [token for part in tokens for token in part] == output.token_ids
            assert [position for part in logprobs for position in part] == output.logprobs
    assert stream.outputs == whole.outputs


def test_several_threads(llm):
    def work(token):
        result = llm.generate_async([token], SamplingParams(max_tokens=20), streaming=token % 2 == 0)
        return result.result().outputs[0].token_ids

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(work, range(10, 210))) == [[token] * 20 for token in range(10, 210)]


def test_a_stop_string_beats_a_later_failure(llm):
    assert llm.generate("a b", SamplingParams(stop="b"), cache_salt="error").outputs[0].text == "a "


def test_a_stop_string_cancels_the_work(llm, shared_model):
    result = llm.generate(TEXT, SamplingParams(stop=" passes", max_tokens=1000, logprobs=0), cache_salt="hold")
    output = result.outputs[0]
    assert (output.text, output.stop_reason, len(output.logprobs)) == ("the relay", " passes", output.length)
    eventually(lambda: [Cancel(submits(shared_model)[-1].id)] in messages_received(shared_model))


def test_timeout_and_abort(llm):
    result = llm.generate_async("the relay", streaming=True, cache_salt="hold")
    next(step for step in result if step.outputs[0].text == "the relay")
    with pytest.raises(TimeoutError):
        result.result(timeout=0.01)
    assert running(llm) == 1
    result.abort()
    assert result.result().outputs[0].finish_reason == "cancelled"
    assert result.aborted()
    eventually(lambda: running(llm) == 0)


def test_cancelling_the_task_that_waits_aborts_the_request(llm):
    result = llm.generate_async([9], cache_salt="hold")
    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(result.aresult(), 0.01))
    assert result.result().outputs[0].finish_reason == "cancelled"
    eventually(lambda: running(llm) == 0)


def test_ctrl_c_cancels_the_batch(llm):
    def interrupt():
        eventually(lambda: running(llm) == 3)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    with ThreadPoolExecutor(1) as pool, pytest.raises(KeyboardInterrupt):
        pool.submit(interrupt)
        llm.generate([[9]] * 3, cache_salt="hold")
    signal.signal(signal.SIGINT, previous)
    eventually(lambda: running(llm) == 0)


def test_a_long_call_shows_progress_on_a_terminal(scripted, model, monkeypatch):
    def stop_once_shown():
        try:
            eventually(lambda: "Generated 4 tokens" in terminal.getvalue(), timeout_sec=30)
        finally:
            llm.shutdown()

    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", terminal)
    with LLM(model) as llm, ThreadPoolExecutor(1) as pool, pytest.raises(WorkerError):
        pool.submit(stop_once_shown)
        llm.generate([[9], [9]], SamplingParams(max_tokens=3), cache_salt=[None, "hold"])
    assert "Generated 4 tokens" in terminal.getvalue()
    assert "1/2" in terminal.getvalue()


@pytest.mark.parametrize(("salt", "error"), [("error", WorkerError), ("invalid", RequestError)])
def test_a_failed_request_raises_and_cancels_its_batch(llm, salt, error):
    with pytest.raises(error, match=f"scripted {salt}"):
        llm.generate([[9], [9]], cache_salt=[salt, "hold"])
    with pytest.raises(error):
        list(llm.generate_async([9], streaming=True, cache_salt=salt))
    eventually(lambda: running(llm) == 0)


def test_a_finished_request_is_freed_without_the_collector(llm):
    gc.disable()
    try:
        result = weakref.ref(llm.generate([9]))
        eventually(lambda: result() is None, timeout_sec=10)
        assert not gc.isenabled()
    finally:
        gc.enable()
    llm.generate([9])
    assert gc.isenabled()


def test_two_batches_at_once_leave_the_collector_on(llm, monkeypatch):
    def off_until_asked():
        gc.enable()  # as by the other thread, whose batch has just been sent
        return False

    with monkeypatch.context() as patch:
        patch.setattr(gc, "isenabled", off_until_asked)
        llm.generate([9])
    was_on = gc.isenabled()
    gc.enable()
    assert was_on


def test_ctrl_c_while_the_front_is_woken_leaves_it_usable(llm, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(llm._background._loop, "call_soon_threadsafe", Mock(side_effect=KeyboardInterrupt))
        llm.generate_async([9])
    assert llm.generate_async([8], SamplingParams(max_tokens=1)).result(timeout=30).outputs[0].token_ids == [8]


def test_a_fault_in_one_requests_text_strands_no_other(llm, monkeypatch):
    monkeypatch.setattr(StopStrings, "feed", Mock(side_effect=ZeroDivisionError))
    with frozen(llm.cluster_info()["workers"][0]["pid"]):  # so that one update ends both
        faulty = llm.generate_async([9], SamplingParams(max_tokens=1, stop="x"))
        healthy = llm.generate_async([8], SamplingParams(max_tokens=1))
        llm._background.wait_until_sent()
    assert healthy.result(timeout=30).outputs[0].token_ids == [8]
    with pytest.raises(WorkerError, match="internal error"):
        faulty.result(timeout=30)


def test_a_batch_is_checked_whole_and_sent_as_one_message(llm, shared_model):
    before = len(submits(shared_model))
    with pytest.raises(RequestError, match=f"token id {VOCAB_SIZE}"):
        llm.generate([[9], [VOCAB_SIZE]])
    llm.generate([[9]] * 50)
    assert len(submits(shared_model)) == before + 50
    assert sum(isinstance(command, Submit) for command in messages_received(shared_model)[-1]) == 50


@pytest.mark.parametrize(
    ("field", "value"),
    [
        *((field, value) for field in ("temperature", "top_p", "min_p") for value in (math.nan, math.inf, -1)),
        *((f"{kind}_penalty", math.nan) for kind in ("repetition", "presence", "frequency")),
        *(("logit_bias", bias) for bias in ({1: math.nan}, {1: -math.inf}, {VOCAB_SIZE: 1}, {"x": 1})),
        ("max_tokens", -1),
        ("min_tokens", 33),
        ("n", 0),
        ("logprobs", 21),
        ("stop", [""]),
        ("stop_token_ids", [-1]),
        ("use_beam_search", True),
        ("best_of", 2),
        ("bad", ["word"]),
        ("end_id", "eos"),
        ("guided_decoding", {"regex": "("}),
    ],
)
def test_a_bad_field_is_named(llm, field, value):
    with pytest.raises(RequestError, match=field) as caught:
        llm.generate("a", SamplingParams(**{field: value}))
    assert caught.value.param == field


def test_fields_that_tensorrt_llm_has_only_in_python(llm, shared_model):
    params = SamplingParams(add_special_tokens=False, end_id=77, pad_id=0, best_of=1, logprobs=True)
    assert llm.generate("a", params).prompt_token_ids == llm.generate("a").prompt_token_ids[1:]
    special, plain = (submit.sampling for submit in submits(shared_model)[-2:])
    assert (special.logprobs, special.stop_token_ids) == (1, (*plain.stop_token_ids, 77))
    llm.generate("a", SamplingParams(end_id=-1, logprobs=False))
    sampling = submits(shared_model)[-1].sampling
    assert (sampling.logprobs, sampling.stop_token_ids) == (None, ())


@pytest.mark.slow
def test_the_models_own_defaults_and_transformers_tokenizer(scripted, tmp_path):
    model = write_model(tmp_path / "model", generation={"temperature": 0.25, "top_k": 5})
    with LLM(model, generation_config="auto", chat_template="{{ messages[0].content }}?") as llm:
        result = llm.chat(HI, SamplingParams(top_k=2))
        assert llm.tokenizer.apply_chat_template(HI, return_dict=False) == result.prompt_token_ids
    sampling = submits(model)[-1].sampling
    assert (sampling.temperature, sampling.top_k) == (0.25, 2)


@pytest.mark.parametrize("prompt", [[[]], [1.5], 7, None, "\ud800", {"text": "a"}, [[2**70]]])
def test_a_bad_prompt(llm, prompt):
    with pytest.raises(RequestError, match="prompt"):
        llm.generate(prompt)


@pytest.mark.parametrize("keywords", [{"priority": 2}, {"priority": [0.5]}, {"cache_salt": "\ud800"}])
def test_a_bad_keyword(llm, keywords):
    with pytest.raises(RequestError, match=next(iter(keywords))):
        llm.generate(["a", "b"], **keywords)


@pytest.mark.parametrize(
    ("options", "longest", "cause"),
    [
        ({"max_seq_len": 64}, 63, "context"),
        ({"kv_cache_config": {"max_tokens": 64}}, 63, "KV pool"),
        ({"enable_chunked_prefill": False, "max_num_tokens": 64}, 64, "chunked prefill"),
    ],
)
def test_a_long_prompt_names_the_limit(scripted, model, options, longest, cause):
    with LLM(model, **options) as llm:
        with pytest.raises(RequestError, match=cause):
            llm.generate([9] * (longest + 1))
        output = llm.generate([9] * longest, SamplingParams(max_tokens=5, min_tokens=5)).outputs[0]
        assert (output.length, output.finish_reason) == (1 if longest == 63 else 5, "length")
        assert llm.generate([9] * 64, SamplingParams(max_tokens=0)).finished


def test_without_a_tokenizer(scripted, model):
    (model / "tokenizer.json").unlink()
    with LLM(model, skip_tokenizer_init=True) as llm:
        output = llm.generate([9, END]).outputs[0]
        assert (output.text, output.token_ids) == ("", [9, END])
        for call in (
            lambda: llm.generate("a"),
            lambda: llm.chat(HI),
            lambda: llm.generate([9], SamplingParams(stop="a")),
        ):
            with pytest.raises(RequestError, match="needs a tokenizer"):
                call()
