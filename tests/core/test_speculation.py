"""Drafts from the history, and how many of them a step takes."""

from array import array

import pytest

from ekiden.core.speculation.drafters import _longest_repeat
from ekiden.core.speculation.pace import Pace
from tests.core.test_engine import fake, tokens
from tests.support.drafters import ScriptedDrafter
from tests.support.driver import request
from tests.support.fake_model import serial_run


@pytest.mark.parametrize(
    ("history", "found"),
    [
        ([1, 2, 3], (2, 0)),
        ([1, 2, 3, 9, 3, 8, 2, 3], (3, 2)),
        ([1, 2, 7, 1, 2, 8, 1, 2], (5, 2)),
        ([5] * 9, (8, 8)),
        ([1 << 8, 0, 1], (2, 0)),  # the same bytes, across two tokens
    ],
)
def test_the_longest_and_then_the_latest_repeat_is_found(history, found):
    assert _longest_repeat(array("i", history)) == found


@pytest.mark.parametrize("writes_pages", [False, True])
def test_a_stop_token_or_the_length_ends_a_request_amid_its_drafts(writes_pages):
    submits = [request(tokens(n, 9), max_tokens=n, logprobs=0, stop_token_ids=(3, 4)) for n in range(1, 40)]
    wanted = [serial_run(submit)[0] for submit in submits]
    driver = fake(speculative_config={"max_draft_len": 5, "adaptive": False})
    drafter = driver.engine._speculator.drafter = ScriptedDrafter(submits, wanted, writes_pages)
    outputs = driver.run(submits)
    assert [(output.tokens, len(output.scores)) for output in outputs] == [(each, len(each)) for each in wanted]
    assert {output.reason for output in outputs} == {"stop", "length"} and drafter.accepted == set(range(6))


def settled_count(chances, sequences, cost_of_draft, pace=None):
    """The usual number of drafts, once their cost has been seen."""
    pace, counts = pace or Pace(), []
    for _ in range(400):
        counts.append(pace.best_count(sequences, chances))
        pace.record(sequences, counts[-1], 1 + cost_of_draft * counts[-1])
    return sorted(counts[-100:])[50]


def test_drafts_are_taken_as_far_as_they_pay():
    likely = [0.9**depth for depth in range(1, 16)]
    assert settled_count(likely, 1, 0.002) == 15
    assert 3 <= settled_count(likely, 1, 0.3) <= 7
    assert settled_count([0.3, 0.1], 1, 0.6) == 0
    assert settled_count([0.9] * 3 + [0.4] * 29, 32, 0.025) == 3


def test_drafting_comes_back_after_a_slow_spell():
    pace = Pace()
    assert settled_count([0.5], 1, 3.0, pace) == 0
    assert [settled_count([0.5], 1, 0.01, pace) for _ in range(3)][-1] == 1
