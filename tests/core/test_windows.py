"""Page groups, and how windows share the pool."""

import pytest

from ekiden.core.config import parse_options
from ekiden.core.engine import Engine
from ekiden.core.intake import Limits
from ekiden.core.layout import arrange_pages
from ekiden.core.messages import Sampling, Submit
from ekiden.core.plan import StepResult
from tests.core.test_engine import BLOCK, fake, tokens
from tests.support.driver import NO_DRAFTS, request
from tests.support.fake_model import serial_run

GEMMA_1B = tuple(None if layer % 6 == 5 else 512 for layer in range(26))


@pytest.mark.parametrize(
    ("windows", "size", "groups"),
    [((None,) * 32, 32, (None,)), (GEMMA_1B, 4, (None, *[512] * 6)), ((9, None) * 12 + (9,), 13, (None, 9))],
)
def test_layers_are_grouped_with_little_padding(windows, size, groups):
    layout = arrange_pages(windows)
    assert layout[:2] == (size, groups)
    assert len({place[:2] for place in layout.places}) == len(windows)
    assert tuple(groups[place.group] for place in layout.places) == windows


@pytest.mark.parametrize("overlap", [True, False])
def test_shares_follow_the_load_with_no_pause(overlap):
    windows = (None, 32, 32, 32)
    driver = fake(150, windows=windows, max_num_tokens=64, disable_overlap_scheduler=not overlap)
    submits = [request(tokens(seed, length), max_tokens=12) for seed, length in enumerate([20] * 4 + [300] * 4)]
    ids, shares = [driver.submit(submit) for submit in submits], []
    while not all(driver.outputs[id_].reason for id_ in ids):
        driver.step()
        shares.append(driver.stats.pool_shares["full"])
    assert shares[0] < 0.35 and shares[-1] > 0.6
    assert (driver.stats.preemptions, driver.stats.steps) == (0, len(shares) - overlap)
    assert [driver.outputs[id_].tokens for id_ in ids] == [serial_run(submit, windows)[0] for submit in submits]


def test_a_prefix_needs_only_the_window_before_its_end():
    driver, prompt = fake(30, windows=(None, 2 * BLOCK), max_num_tokens=BLOCK), tokens(0, 20 * BLOCK + 1)
    driver.run([request(prompt, max_tokens=1)])
    assert driver.run([request(prompt, max_tokens=1)])[0].cached_tokens == 20 * BLOCK
    # The window pages of the early blocks have been evicted, so their full pages are of no use.
    assert driver.run([request([*prompt[: 4 * BLOCK], 1], max_tokens=1)])[0].cached_tokens == 0


def test_a_sequence_can_be_longer_than_the_pool_if_every_layer_has_a_window():
    submit = request(tokens(0, 300), max_tokens=100)
    assert fake(6, windows=(20,)).run([submit])[0].tokens == serial_run(submit, (20,))[0]


@pytest.mark.slow
def test_a_pool_of_gemma_1b_holds_over_four_times_the_16k_sequences():
    def most_at_once(windows):
        """Both pools have the same bytes: room for three sequences if no page were released."""
        layout, pages = arrange_pages(GEMMA_1B)._replace(windows=windows), 3 * 7 * 257
        engine = Engine(parse_options({"speculative_config": NO_DRAFTS}), Limits(50, pages, 16448, 16448, layout))
        for id_ in range(24):
            engine.receive(b"", Submit(id_, tokens(id_, 16384), 16384, Sampling(max_tokens=64)), 0.0)
        most = 0
        while plan := engine.schedule(0.0):
            most = max(most, sum(end > 16384 for end in plan.ends))
            engine.commit(StepResult([0] * len(plan.slots)), 0.0)
        assert engine.idle and not engine.stats().preemptions
        return most

    assert (most_at_once((None,) * 7), most_at_once(arrange_pages(GEMMA_1B).windows)) == (3, 17)
