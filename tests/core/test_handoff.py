"""The handoff, one event at a time, between two engines joined by hand."""

from collections import deque

import pytest
from msgspec import structs

from ekiden.core.config import parse_options
from ekiden.core.engine import Engine
from ekiden.core.handoff import messages as handoff
from ekiden.core.handoff.fetcher import AVOID_SEC, STOP_SEC
from ekiden.core.intake import Limits
from ekiden.core.messages import Cancel, FetchOrder, Peer, PeerLost
from ekiden.core.plan import StepResult
from tests.support.audit import audit_pages
from tests.support.driver import CLIENT, NO_DRAFTS, Driver, random_tokens, request
from tests.support.fake_model import VOCAB_SIZE, FakeRunner, serial_run

BLOCK, TIMEOUT_SEC = 16, 60
PROMPT = random_tokens(0, 100, VOCAB_SIZE)


class Side:
    def __init__(self, name, pages=40, likeness=None, **options):
        parsed = parse_options(
            {
                "max_batch_size": 8,
                "speculative_config": NO_DRAFTS,
                **options,
                "kv_cache_config": {"tokens_per_block": BLOCK},
            }
        )
        identity = handoff.Identity(name, likeness or {"weights": "a"}, b"", ranks=2)
        self.engine = Engine(parsed, Limits(VOCAB_SIZE, pages, pages * BLOCK, pages * BLOCK), identity)
        self.runner, self.now = FakeRunner(pages, BLOCK), 0.0

    def step(self, flush):
        self.engine.tick(self.now)
        if plan := self.engine.schedule(self.now):
            self.engine.commit(self.runner.run(plan), self.now)
        audit_pages(self.engine)
        flush()


class Pair:
    """Actions wait in `pending` until `deliver` carries them out."""

    def __init__(self, owner=None, reader=None):
        self.sides = Side("owner", **{"max_num_tokens": 40, **(owner or {})}), Side("reader", **(reader or {}))
        self.owner, self.reader = map(Driver, self.sides)
        self.pending, self.log = deque(), []

    def submit(self, prompt=PROMPT, order=None, **sampling):
        submit = request(prompt, **{"max_tokens": 5, **sampling})
        submit.fetch = FetchOrder(Peer("owner", ""), **(order or {}))
        return self.reader.submit(submit), submit

    def step(self, drivers=None):
        for driver in drivers or (self.reader, self.owner):
            driver.step()
            self.pending += driver.engine.take_actions()

    def deliver(self, action, failing_rank=None):
        self.log.append(action)
        now = self.sides[1].now
        match action:
            case handoff.TellOwner(_, message):
                self.owner.engine.receive(b"reader", message, now)
            case handoff.TellReader(_, message):
                self.reader.engine.receive(b"", message, now)
            case handoff.StartRead(ticket, _, _, pairs):
                for source, target in pairs:
                    self.sides[1].runner.pages[target] = list(self.sides[0].runner.pages[source])
                for rank in range(2):
                    self.reader.engine.fetcher.on_read_ended(ticket, rank, rank != failing_rank, now)

    def deliver_all(self):
        while self.pending:
            self.deliver(self.pending.popleft())

    def run(self, until=lambda action: False, deliver=None):
        """To the end, or until the next action is one that `until` picks."""
        for _ in range(300):
            self.step()
            while self.pending:
                if until(self.pending[0]):
                    return
                (deliver or self.deliver)(self.pending.popleft())
            if self.reader.engine.idle and self.owner.engine.idle:
                assert self.reader.stats.pages_held == self.owner.stats.pages_held == 0
                return
        raise AssertionError("no end")

    def wait(self, seconds):
        for side in self.sides:
            side.now += seconds

    def sent(self, kind):
        return [action.message for action in self.log if carries(kind)(action)]

    def assert_plain(self, id_, submit):
        output = self.reader.outputs[id_]
        assert (output.tokens, output.prompt_scores) == serial_run(submit)
        return output


def carries(kind):
    return lambda action: isinstance(getattr(action, "message", action), kind)


STAGES = [handoff.Ask, handoff.Offer, handoff.StartRead, handoff.Release, handoff.Verdict]


def test_chunks_are_offered_as_they_are_computed_and_each_token_is_computed_once():
    pair = Pair()
    submitted = pair.submit(prompt_logprobs=0)
    pair.run()
    assert pair.assert_plain(*submitted).cached_tokens == 0
    assert [(offer.first_block, len(offer.pages)) for offer in pair.sent(handoff.Offer)] == [(0, 2), (2, 3), (5, 1)]
    assert (pair.owner.stats.computed_tokens, pair.owner.stats.generated_tokens) == (96, 0)
    assert (pair.reader.stats.fetched_tokens, pair.reader.stats.computed_tokens) == (96, 4)


@pytest.mark.parametrize(("here", "there", "cached"), [(33, 1, 32), (1, 70, 70), (33, 100, 96)])
def test_only_what_the_reader_lacks_is_fetched_and_reuse_on_either_side_counts(here, there, cached):
    pair = Pair()
    pair.reader.run([request([*PROMPT[: here - 1], 49], max_tokens=1)])
    pair.owner.run([request(PROMPT[:there], max_tokens=1)])
    submitted = pair.submit()
    pair.run()
    assert pair.assert_plain(*submitted).cached_tokens == cached
    assert pair.reader.stats.fetched_tokens == 96 - here // BLOCK * BLOCK


@pytest.mark.parametrize(
    ("order", "fetched"), [({"max_local_tokens": 100}, 0), ({"max_local_tokens": 99}, 96), ({"max_tokens": 50}, 48)]
)
def test_an_order_bounds_the_fetch(order, fetched):
    pair = Pair()
    submitted = pair.submit(order=order)
    pair.run()
    pair.assert_plain(*submitted)
    assert pair.reader.stats.fetched_tokens == fetched


def test_a_burst_on_one_prompt_fetches_it_once():
    pair = Pair()
    submitted = [pair.submit(seed=seed) for seed in range(5)]
    pair.run()
    for each in submitted:
        pair.assert_plain(*each)
    assert pair.reader.stats.fetched_tokens == 96


@pytest.mark.parametrize("stage", STAGES)
def test_cancelling_at_any_stage_ends_clean_without_waiting_for_a_deadline(stage):
    pair = Pair()
    id_, _ = pair.submit()
    pair.run(until=carries(stage))
    pair.reader.engine.receive(CLIENT, Cancel(id_), 0.0)
    pair.run()
    assert pair.reader.outputs[id_].tokens == []
    assert pair.reader.stats.fetched_tokens == 0


@pytest.mark.parametrize("stage", [stage for stage in STAGES if stage is not handoff.StartRead])
def test_a_lost_message_is_a_miss_and_the_silent_peer_is_avoided_for_a_while(stage):
    pair = Pair()
    submitted = pair.submit()
    pair.run(until=carries(stage))
    pair.pending.popleft()
    for _ in range(10):
        pair.step()
        pair.deliver_all()
    pair.wait(TIMEOUT_SEC + 1)
    pair.step([pair.reader])
    pair.run()
    pair.assert_plain(*submitted)
    assert (pair.reader.stats.missed_fetches, pair.reader.stats.fetched_tokens) == (1, 0)
    for seed, (pause_sec, fetched) in enumerate([(AVOID_SEC - 1, 0), (2, 96)]):
        pair.wait(pause_sec)
        pair.submit(random_tokens(seed + 1, 100, VOCAB_SIZE))
        pair.run()
        assert pair.reader.stats.fetched_tokens == fetched


def test_duplicate_late_and_reordered_messages_change_no_result_and_no_count():
    pair = Pair()
    submitted = pair.submit(prompt_logprobs=0)
    pair.run(until=carries(handoff.Offer))
    for _ in range(3):
        pair.step()
    pair.pending.reverse()
    assert len(pair.pending) == 3

    def with_echoes(action):
        for each in [action, *(earlier for earlier in [action, *pair.log[:9]] if hasattr(earlier, "message"))]:
            pair.deliver(each)

    pair.run(deliver=with_echoes)
    pair.assert_plain(*submitted)
    assert (pair.reader.stats.fetched_tokens, pair.reader.stats.missed_fetches) == (96, 0)
    assert (pair.owner.stats.computed_tokens, pair.owner.stats.reused_tokens) == (96, 0)
    assert sum(len(action.pairs) for action in pair.log if isinstance(action, handoff.StartRead)) == 6


def test_one_rank_that_fails_fails_the_fetch():
    pair = Pair()
    submitted = pair.submit()
    pair.run(deliver=lambda action: pair.deliver(action, failing_rank=1))
    pair.assert_plain(*submitted)
    assert (pair.reader.stats.computed_tokens, pair.sent(handoff.Release)) == (100, [])


@pytest.mark.parametrize(
    ("owner", "reason"), [({"pages": 5}, "from 1 to 80 tokens"), ({"likeness": {"weights": "b"}}, "weights differs")]
)
def test_an_owner_that_cannot_serve_refuses_and_the_reader_computes(owner, reason):
    pair = Pair(owner)
    submitted = pair.submit()
    pair.run()
    pair.assert_plain(*submitted)
    assert [reason in verdict.reason for verdict in pair.sent(handoff.Verdict)] == [True]
    assert (pair.owner.stats.computed_tokens, pair.reader.stats.computed_tokens) == (0, 100)


def test_an_ask_for_an_earlier_incarnation_is_refused():
    pair = Pair()
    pair.submit()
    pair.run(until=carries(handoff.Ask))
    ask = pair.pending.popleft()
    pair.deliver(ask._replace(message=structs.replace(ask.message, owner="the one before")))
    pair.run()
    assert (pair.sent(handoff.Offer), pair.reader.stats.missed_fetches) == ([], 1)


def test_an_ask_outlasts_the_timeout_in_a_live_owners_queue():
    pair = Pair({"max_batch_size": 1})
    pair.owner.submit(request([1], max_tokens=60))
    submitted = pair.submit()
    while not pair.reader.stats.fetched_tokens:
        pair.wait(TIMEOUT_SEC / 10)
        pair.step()
        pair.deliver_all()
        assert not pair.reader.stats.missed_fetches
    assert pair.sides[1].now > 5 * TIMEOUT_SEC
    pair.run()
    pair.assert_plain(*submitted)


def test_a_frozen_reader_pins_only_part_of_the_pool_and_only_until_it_is_given_up():
    pair = Pair({"pages": 20}, {"pages": 100})
    for seed in range(5):
        pair.submit(random_tokens(seed, 100, VOCAB_SIZE))
    pair.step([pair.reader])
    pair.deliver_all()
    for _ in range(20):
        pair.step([pair.owner])
    assert (pair.owner.stats.pages_held, pair.owner.stats.waiting) == (12, 3)
    pair.owner.engine.receive(CLIENT, PeerLost("reader"), 0.0)
    assert pair.owner.engine.idle and pair.owner.stats.pages_held == 0


def test_pages_of_a_copy_that_will_not_stop_are_quarantined_and_the_request_goes_on():
    pair = Pair()
    submitted = pair.submit()
    pair.run(until=carries(handoff.StartRead))
    stuck = pair.pending.popleft()
    pair.reader.engine.receive(CLIENT, PeerLost("owner"), 0.0)
    pair.step()
    assert pair.reader.stats.computed_tokens == 0
    pair.wait(STOP_SEC + 1)
    for _ in range(9):
        pair.step()
    pair.assert_plain(*submitted)
    assert pair.reader.stats.pages_held == 6
    assert not any(isinstance(action, handoff.Exit) for action in pair.pending)
    pair.wait(TIMEOUT_SEC + 1)
    pair.step()
    assert any(isinstance(action, handoff.Exit) for action in pair.pending)
    pair.deliver(stuck)
    assert pair.reader.stats.pages_held == 0


def test_small_leases_do_not_starve_a_large_one():
    pair = Pair(reader={"pages": 400, "max_batch_size": 64})
    for seed in range(60):
        pair.submit(random_tokens(seed, 4 * BLOCK + 1, VOCAB_SIZE), max_tokens=1)
        if seed == 2:
            large, _ = pair.submit(random_tokens("large", 28 * BLOCK + 1, VOCAB_SIZE), max_tokens=1)
        pair.step()
        pair.deliver_all()
    assert pair.reader.outputs[large].reason == "length"
    assert pair.reader.stats.missed_fetches == 0


def test_a_frozen_reader_leaves_the_owner_a_slot_and_loses_all_its_leases_at_once():
    pair = Pair({"max_batch_size": 4, "pages": 400}, {"max_batch_size": 20, "pages": 400})
    for seed in range(20):
        pair.submit(random_tokens(seed, BLOCK + 1, VOCAB_SIZE))
    pair.step([pair.reader])
    pair.deliver_all()
    local = pair.owner.submit(request([1], max_tokens=2))
    for _ in range(5):
        pair.step([pair.owner])
    assert pair.owner.outputs[local].reason == "length"
    pair.wait(TIMEOUT_SEC + 1)
    pair.step([pair.owner])
    assert pair.owner.engine.idle


def test_what_the_owner_computed_before_the_reader_was_preempted_is_not_reuse():
    pair = Pair(reader={"max_batch_size": 1})
    submitted = pair.submit()
    pair.run(until=carries(handoff.Release))
    pair.reader.submit(request([1], priority=1, max_tokens=1))
    pair.step()
    pair.run()
    assert (pair.reader.stats.preemptions, pair.owner.stats.reused_tokens) == (1, 96)
    assert pair.assert_plain(*submitted).cached_tokens == 0


def test_a_request_that_shares_little_of_a_fetch_does_not_wait_for_it():
    pair = Pair()
    pair.submit()
    short = pair.reader.submit(request([*PROMPT[:BLOCK], 1, 2], max_tokens=1))
    pair.step([pair.reader])
    assert pair.reader.outputs[short].reason == "length"


def test_a_lease_does_not_wait_for_the_owners_own_fetch_of_the_same_blocks():
    pair = Pair()
    own = request(PROMPT, max_tokens=1)
    own.fetch = FetchOrder(Peer("a third worker, which never answers", ""))
    pair.owner.submit(own)
    pair.owner.step()
    pair.owner.engine.take_actions()
    submitted = pair.submit()
    for _ in range(12):
        pair.step()
        pair.deliver_all()
    pair.assert_plain(*submitted)
    assert pair.reader.stats.fetched_tokens == 96


@pytest.mark.parametrize(("owner", "wait_sec"), [("busy", 0.6), ("silent", 2.1)])
def test_a_fetch_that_only_saves_work_does_not_wait_long(owner, wait_sec):
    pair = Pair({"max_batch_size": 1})
    pair.owner.submit(request([1], max_tokens=600))
    pair.step()
    submitted = pair.submit(order={"max_tokens": 48})
    for pause_sec in (0, wait_sec, *[0] * 7):
        pair.wait(pause_sec)
        pair.step()
        if owner == "busy":
            pair.deliver_all()
    pair.assert_plain(*submitted)


def test_an_owner_offers_nothing_of_a_step_that_gave_nan(monkeypatch):
    pair = Pair()
    monkeypatch.setattr(pair.sides[0].runner, "run", lambda plan: StepResult([-1] * len(plan.slots)))
    submitted = pair.submit()
    pair.run()
    pair.assert_plain(*submitted)
    assert (pair.sent(handoff.Offer), pair.owner.engine.cache.pool.published) == ([], {})


def test_a_worker_exits_when_too_much_of_its_pool_is_quarantined():
    pair = Pair(reader={"pages": 20})
    pair.submit()
    pair.run(until=carries(handoff.StartRead))
    pair.reader.engine.receive(CLIENT, PeerLost("owner"), 0.0)
    pair.wait(STOP_SEC + 1)
    pair.step()
    assert any(isinstance(action, handoff.Exit) for action in pair.pending)
