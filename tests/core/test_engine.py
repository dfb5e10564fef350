"""The engine, scheduler and cache, on a fake model, with the pages audited after every step."""

import random
from collections import Counter, deque

import pytest
from msgspec import structs

from ekiden.core.config import parse_options
from ekiden.core.engine import Engine
from ekiden.core.handoff.messages import Ask, Identity
from ekiden.core.messages import Cancel
from tests.support.audit import audit_pages
from tests.support.driver import CLIENT, NO_DRAFTS, Driver, random_tokens, request
from tests.support.fake_model import FULL, LAYOUTS, VOCAB_SIZE, FakeRunner, fake_limits, serial_run
from tests.support.fake_store import FakeStore

BLOCK, SEEDS = 16, 80


class FakeWorker:
    """Runs each plan as late as a device may: only when its result is needed."""

    def __init__(self, pages, kv=None, windows=FULL, tier_pages=0, failure_rate=0.0, **options):
        self.options = parse_options(
            {
                "max_batch_size": 16,
                "speculative_config": NO_DRAFTS,
                **options,
                "kv_cache_config": {"tokens_per_block": BLOCK, **(kv or {})},
            }
        )
        self.runner, self.queued = FakeRunner(pages, BLOCK, windows), deque()
        self.limits = fake_limits(pages, BLOCK, windows)
        store = FakeStore([self.runner], random.Random(pages), tier_pages, failure_rate) if tier_pages else None
        self.engine = Engine(self.options, self.limits, store=store)

    def step(self, send_updates):
        if plan := self.engine.schedule(0.0):
            assert len(plan.tokens) <= self.options.step_tokens(on_cpu=False)
            self.queued.append(plan)
        audit_pages(self.engine)
        while len(self.queued) > (bool(plan) and not self.options.disable_overlap_scheduler):
            pool, oldest = self.engine.cache.pool, self.queued.popleft()
            assert all(pool.holders[page] == 1 for page in self.runner.written_pages(oldest))
            self.engine.commit(self.runner.run(oldest), 0.0)
            audit_pages(self.engine)
        send_updates()


def fake(pages=64, **options):
    return Driver(FakeWorker(pages, **options))


def tokens(seed, length):
    return random_tokens(seed, length, VOCAB_SIZE)


def random_request(rng, longest):
    # Few stems, so that prompts share whole and partial blocks.
    length = rng.randint(1, longest // 2)
    stem = tokens(rng.randrange(3), rng.randint(0, length))
    return request(
        stem + tokens(rng.random(), length - len(stem)),
        priority=rng.choice([0.5, 0.5, 0.5, 0.1, 0.9]),
        max_tokens=rng.choice([0, 1, 5, min(150, longest - length)]),
        seed=rng.randrange(3),
        top_k=rng.choice([0, 2]),
        stop_token_ids=rng.choice([(), (), (7,)]),
        prompt_logprobs=rng.choice([None, None, None, 0]),
    )


def run_random_load(seed):
    rng = random.Random(seed)
    windows = rng.choice(LAYOUTS)
    driver = fake(
        rng.choice([6, 14, 30]) * len(windows),
        windows=windows,
        tier_pages=rng.choice([0, 0, 10, 200]),
        failure_rate=rng.choice([0, 0.1]),
        kv={"enable_block_reuse": rng.random() < 0.85, "enable_partial_reuse": rng.random() < 0.7},
        max_batch_size=rng.choice([1, 3, 16]),
        max_num_tokens=rng.choice([5, 40, 500]),
        enable_chunked_prefill=rng.random() < 0.8,
        speculative_config={"max_draft_len": rng.choice([0, 3, 20]), "adaptive": rng.random() < 0.3},
        disable_overlap_scheduler=rng.random() < 0.3,
    )
    if driver.engine._speculator:
        driver.engine._speculator.drafter.writes_pages = rng.random() < 0.5
    submits, cancelled = {}, set()
    while len(submits) < 14:
        if rng.random() < 0.2:
            submit = random_request(rng, min(driver.worker.limits.max_seq_len, 400))
            submits[driver.submit(submit)] = submit
        if submits and rng.random() < 0.05:
            cancelled.add(victim := rng.choice(list(submits)))
            driver.engine.receive(CLIENT, Cancel(victim), 0.0)
        driver.step()
    driver.drain()
    for id_, submit in submits.items():
        output, (wanted_tokens, wanted_scores) = driver.outputs[id_], serial_run(submit, windows)
        if id_ in cancelled:
            assert output.tokens == wanted_tokens[: len(output.tokens)]
        else:
            assert (output.tokens, output.prompt_scores) == (wanted_tokens, wanted_scores)
            assert output.reason in ("stop", "length")
    return driver.stats


@pytest.mark.slow
def test_random_load_gives_serial_results_and_loses_no_page():
    totals = Counter()
    for seed in range(SEEDS):
        try:
            stats = run_random_load(seed)
        except AssertionError as error:
            error.add_note(f"seed {seed}")
            raise
        totals.update(preempted=stats.preemptions, reused=stats.reused_tokens, overlapped=stats.overlapped_steps)
        totals.update(reloaded=stats.reloaded_tokens, accepted=stats.accepted_tokens)
    assert min(totals.values()) > 100, totals


def test_what_can_never_fit_is_refused_at_once_and_blocks_no_one():
    driver = fake(pages=4)
    too_long, fine = driver.submit(request(tokens(0, 65), max_tokens=1)), driver.submit(request([1], max_tokens=1))
    driver.step()
    assert driver.outputs[too_long].reason == "invalid"
    assert "64" in driver.outputs[too_long].message
    driver.drain()
    assert driver.outputs[fine].reason == "length"


@pytest.mark.parametrize(
    "bad",
    [
        request([], max_tokens=1),
        request([VOCAB_SIZE], max_tokens=1),
        request([-1], max_tokens=1),
        request([1], max_tokens=1, logit_bias=((VOCAB_SIZE, 1.0),)),
        request([1], max_tokens=1, stop_token_ids=(-1,)),
        request([1], max_tokens=1, logprobs=21),
        request([1], max_tokens=1, seed=-1),
        request([1], priority=float("nan"), max_tokens=1),
    ],
)
def test_a_faulty_front_cannot_harm_the_worker(bad):
    assert fake().run([bad])[0].reason == "invalid"


def test_four_prompts_of_two_fifths_of_the_pool_finish_with_few_preemptions():
    driver = fake(pages=50)
    submits = [request(tokens(seed, 320), max_tokens=200) for seed in range(4)]
    assert [output.tokens for output in driver.run(submits)] == [serial_run(submit)[0] for submit in submits]
    assert 1 <= driver.stats.preemptions <= 4


def test_output_is_cut_at_the_pool():
    [output] = fake(pages=4).run([request(tokens(0, 60), max_tokens=100)])
    assert (len(output.tokens), output.reason) == (4, "length")


A, B, C = (tokens(seed, BLOCK) for seed in range(3))


@pytest.mark.parametrize(
    ("prompt", "salt", "shared"),
    [
        ([*A, *B, *C, 1], "", 48),
        ([*A, *B, *C], "", 47),
        ([*A[:3], A[3] ^ 1, *A[4:], *B, *C, 1], "", 3),
        ([*A, *B[:9], B[9] ^ 1, *B[10:], *C, 1], "", 25),
        ([*A, *C, *B, 1], "", 16),
        ([*B, *A, *C, 1], "", 0),
        ([*A, *B, *C, 1], "another", 0),
    ],
)
def test_nothing_is_shared_past_a_difference(prompt, salt, shared):
    driver, submit = fake(), request(prompt, cache_salt=salt, max_tokens=3)
    driver.run([request([*A, *B, *C, 2], max_tokens=1)])
    [output] = driver.run([submit])
    assert (output.cached_tokens, output.tokens) == (shared, serial_run(submit)[0])


def test_a_conversation_reuses_its_own_answer():
    driver = fake()
    [answer] = driver.run([request(A, max_tokens=22)])
    assert driver.run([request([*A, *answer.tokens, *B], max_tokens=1)])[0].cached_tokens == 16 + 21


def test_a_burst_on_one_prefix_computes_it_once():
    driver = fake(max_num_tokens=50)
    driver.run([request([*tokens(0, 160), last], max_tokens=2) for last in range(8)])
    assert driver.stats.computed_tokens == 160 + 8


def test_eviction_takes_the_least_recently_used_history_from_its_end():
    driver, old, new = fake(pages=8), tokens(0, 64), tokens(1, 64)
    driver.run_each([request(prompt, max_tokens=1) for prompt in (old, new, tokens(2, 32))])
    assert driver.run([request(new, max_tokens=1)])[0].cached_tokens == 63
    assert driver.run([request(old, max_tokens=1)])[0].cached_tokens == 16


def test_a_higher_priority_overtakes_and_preempts_the_lowest_then_the_newest():
    driver = fake(max_batch_size=3)
    low_old, low_new, middle = (driver.submit(request(tokens(p, 9), priority=p, max_tokens=40)) for p in (0, 0, 0.5))
    for _ in range(5):
        driver.step()
    queued, urgent = (driver.submit(request([1], priority=priority, max_tokens=9)) for priority in (0, 1))
    while not driver.outputs[urgent].reason:
        driver.step()
    lengths = [len(driver.outputs[id_].tokens) for id_ in (middle, low_old, low_new, queued)]
    assert lengths[0] == lengths[1] > lengths[2] > lengths[3] == 0
    assert driver.stats.preemptions == 1
    driver.drain()
    assert driver.stats.computed_tokens <= 3 * 9 + 2, "the preempted request should have found its pages"


def test_a_long_prompt_does_not_hold_up_a_running_stream():
    driver = fake(max_num_tokens=20)
    stream = driver.submit(request([1], max_tokens=100))
    driver.step()
    driver.submit(request(tokens(0, 600), max_tokens=1))
    for _ in range(20):
        driver.step()
    assert len(driver.outputs[stream].tokens) == 20


def test_clients_with_the_same_request_id_are_independent():
    driver, submit = fake(), request(A, max_tokens=5)
    id_ = driver.submit(submit)
    driver.engine.receive(b"other", submit, 0.0)
    driver.engine.drop_client(b"other", 0.0)
    driver.drain()
    assert driver.outputs[id_].tokens == serial_run(submit)[0]


def test_a_long_prompt_leaves_a_token_for_streams_of_a_lower_rank():
    driver = fake(max_num_tokens=20)
    stream = driver.submit(request([1], priority=0, max_tokens=100))
    for _ in range(3):
        driver.step()
    driver.submit(request(tokens(0, 600), priority=1, max_tokens=1))
    for _ in range(20):
        driver.step()
    assert len(driver.outputs[stream].tokens) == 22


def test_no_one_waits_for_a_prefix_that_a_lower_priority_is_computing():
    driver = fake(pages=200, max_num_tokens=20)
    driver.submit(request(tokens(0, 100), priority=0, max_tokens=1))
    driver.step()
    driver.submit(request(tokens(1, 2000), max_tokens=1))
    urgent = driver.submit(request([*tokens(0, 100), 1], priority=1, max_tokens=1))
    for _ in range(8):
        driver.step()
    assert driver.outputs[urgent].reason == "length"


def test_with_chunking_off_the_uncached_part_of_a_prompt_runs_in_one_step():
    driver = fake(max_num_tokens=64, enable_chunked_prefill=False)
    driver.run([request(tokens(0, 64), max_tokens=1)])
    plans = driver.watch_plans()
    driver.run([request(prompt, max_tokens=2) for prompt in (tokens(1, 40), tokens(0, 64), tokens(2, 40))])
    assert [plan.counts for plan in plans] == [[40, 1], [1, 1, 40], [1]]


def test_a_prefix_that_lies_partly_in_the_pool_and_partly_in_a_tier_is_reused():
    driver, prompt = fake(100, windows=(None, 32), tier_pages=60, max_num_tokens=32), tokens(0, 40 * BLOCK + 1)
    driver.run([request(prompt, max_tokens=1)])
    driver.run_each([request(tokens(seed, 2 * BLOCK), max_tokens=1) for seed in range(1, 18)])
    [output] = driver.run([again := request(prompt, max_tokens=5)])
    assert output.cached_tokens == driver.stats.reloaded_tokens == 40 * BLOCK
    assert output.tokens == serial_run(again, (None, 32))[0]


def test_a_lease_whose_prompt_was_computed_during_its_load_is_still_offered_whole():
    driver, prompt = fake(12, tier_pages=100), tokens(0, 4 * BLOCK + 1)
    worker, store = driver.worker, driver.engine.tiers._store
    engine = driver.engine = worker.engine = Engine(worker.options, worker.limits, Identity("owner", {}, b""), store)
    driver.run_each([request(each, max_tokens=1) for each in (prompt[: 3 * BLOCK + 1], tokens(1, 11 * BLOCK + 5))])
    for reader in "AB":
        engine.receive(reader.encode(), Ask((reader, 0), "owner", {}, request(prompt, max_tokens=0), 0, True), 0.0)
    driver.step()
    while ("", 1) not in store.loads:
        driver.step()
    late = store.loads.pop(("", 1))
    for step in range(60):
        store.loads |= {("", 1): late} if step == 30 else {}
        driver.step()
    assert [(lease.next_block, lease.blocks) for lease in engine.lender.leases.values()] == [(4, 4)] * 2


@pytest.mark.parametrize("stages", [2, 4])
def test_a_long_prompt_in_a_pipeline_leaves_a_stream_its_turns(stages):
    worker = FakeWorker(200, pipeline_parallel_size=stages, max_num_tokens=20)
    engine, queued, ids = worker.engine, deque(), []
    engine.receive(CLIENT, request([1], priority=0.0, max_tokens=200), 0.0)
    for step in range(80):
        if step == 3:
            engine.receive(CLIENT, structs.replace(request(tokens(0, 2000), 1.0, max_tokens=1), id=1), 0.0)
        while len(queued) < stages and (plan := engine.schedule(0.0)):
            queued.append(plan)
        engine.commit(worker.runner.run(queued.popleft()), 0.0)
        ids += [id_ for update in engine.take_updates().values() for id_ in update.ids]
    assert ids.count(0) >= 80 // stages and 1 not in ids
