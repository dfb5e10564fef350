"""Each sampling field does what its definition says, judged from transformers' logits."""

from collections import Counter

import pytest
import torch

from tests.support.backends import REFERENCE
from tests.support.checkpoints import random_model
from tests.support.driver import drive, random_tokens, request

PROMPT = random_tokens(0, 40)


@pytest.fixture(scope="module")
def driver(checkpoint):
    with drive(checkpoint("Llama"), **REFERENCE) as driver:
        yield driver


@pytest.fixture(scope="module")
def logits_before():
    """A function from an output to the raw logits that each of its tokens was drawn from."""
    model = random_model("Llama").requires_grad_(False)
    return lambda tokens: model(torch.tensor([PROMPT + tokens])).logits[0, len(PROMPT) - 1 : -1]


def test_penalties_and_bias(driver, logits_before):
    # The bias makes tokens repeat, so that the penalties decide.
    bias = dict.fromkeys(PROMPT[:3], 4.0) | {7: 5.0, 8: 4.5}
    penalties = {"repetition_penalty": 1.5, "presence_penalty": 0.7, "frequency_penalty": 0.25}
    [output] = driver.run([request(PROMPT, max_tokens=60, logit_bias=tuple(bias.items()), logprobs=0, **penalties)])
    assert max(Counter(output.tokens).values()) >= 4
    for position, raw in enumerate(logits_before(output.tokens)):
        logits, before = raw.clone(), output.tokens[:position]
        for token in {*PROMPT, *before}:
            logits[token] = logits[token] / 1.5 if logits[token] > 0 else logits[token] * 1.5
        for token, count in Counter(before).items():
            logits[token] -= 0.7 + 0.25 * count
        for token, value in bias.items():
            logits[token] += value
        assert output.tokens[position] == logits.argmax()
        assert output.scores[position].logprob == pytest.approx(float(raw.log_softmax(0)[logits.argmax()]), abs=1e-4)


def test_min_tokens_holds_back_the_stop_token_exactly_that_long(driver):
    eager = {"stop_token_ids": (9,), "logit_bias": ((9, 100.0),), "max_tokens": 20}
    at_once, held = driver.run([request(PROMPT, **eager), request(PROMPT, min_tokens=5, **eager)])
    assert (at_once.tokens, at_once.reason) == ([9], "stop")
    assert (held.tokens.index(9), len(held.tokens), held.reason) == (5, 6, "stop")


def test_top_logprobs_and_rank_are_of_the_raw_distribution(driver, logits_before):
    [output] = driver.run([request(PROMPT, max_tokens=10, temperature=3.0, top_k=50, logprobs=4)])
    assert max(score.rank for score in output.scores) > 4
    for token, score, logits in zip(output.tokens, output.scores, logits_before(output.tokens), strict=True):
        top = logits.log_softmax(0).topk(4)
        assert score.top_tokens == top.indices.tolist()
        assert score.top_logprobs == pytest.approx(top.values.tolist(), abs=1e-4)
        assert score.rank == 1 + (logits > logits[token]).sum()


def test_seeds_differ_and_a_resubmitted_history_continues_as_it_would_have(driver):
    first, second = (request(PROMPT, max_tokens=30, temperature=1.0, frequency_penalty=1.0, seed=s) for s in (1, 2))
    whole, other = driver.run([first, second])
    assert whole.tokens != other.tokens
    first.tokens += whole.tokens[:12]
    assert driver.run([first])[0].tokens == whole.tokens[12:]


@pytest.mark.parametrize(
    "extreme",
    [{"temperature": 1e-300}, {"temperature": 9.0, "top_p": 1e-300}, {"temperature": 9.0, "min_p": 1.0}],
)
def test_the_narrowest_settings_are_greedy(driver, extreme):
    greedy, narrow = driver.run([request(PROMPT, max_tokens=8), request(PROMPT, max_tokens=8, **extreme)])
    assert narrow == greedy


@pytest.mark.parametrize("extreme", [{"temperature": 1e300}, {"repetition_penalty": 1e-300}, {"top_k": 2**40}])
def test_values_past_float32_still_give_tokens(driver, extreme):
    assert driver.run([request(PROMPT, max_tokens=8, **{"temperature": 1.0, **extreme})])[0].reason == "length"
