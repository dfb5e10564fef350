import pytest

from ekiden.core.cluster_config import Routing
from ekiden.core.messages import CacheChanges, Cancel, Finished, Hello, PeerLost, Scored, Started, Stats, Update
from ekiden.core.routing.dispatcher import Dispatcher, Request
from tests.routing.helpers import PROMPT, submit, worker

SCORE = Scored(-1.0, 1, [], [])


def make(*ids):
    dispatcher = Dispatcher(Routing(), patience_sec=10)
    for id in ids:
        dispatcher.join(worker(id), "", 0)
    return dispatcher


def begin(dispatcher, now_sec=0, **sampling):
    request = Request(submit(**sampling))
    dispatcher.submit(request, now_sec)
    return request


def test_a_moved_request_carries_its_tokens_and_keeps_its_first_account_of_the_prompt():
    dispatcher = make("a", "b")
    request = begin(dispatcher, prompt_logprobs=1, seed=5)
    [first] = dispatcher.take_commands()["a"]
    started = Started(first.id, 16, 1.0, 2.0)
    update = Update(Stats(), [(first.id, [SCORE])], [started], ids=[first.id] * 2, tokens=[7, 8])
    dispatcher.on_update("a", update, 1)
    dispatcher.leave("a", 2)
    lost, second = dispatcher.take_commands()["b"]
    assert (lost, second.tokens, second.prompt_len) == (PeerLost("a"), [*PROMPT, 7, 8], len(PROMPT))
    assert (second.sampling.prompt_logprobs, second.sampling.seed, second.sampling.max_tokens) == (None, 5, 8)

    dispatcher.join(worker("a"), "", 2)
    dispatcher.on_update("a", update, 3)  # late, from before it thawed
    ending = Update(
        Stats(), [], [Started(second.id, 1002, 9.0, 9.0)], [second.id], [9], {}, [Finished(second.id, "stop")]
    )
    dispatcher.on_update("b", ending, 4)
    assert dispatcher.take_changed() == [request]
    assert (request.tokens, request.prompt_scores, request.started) == ([7, 8, 9], [SCORE], started)
    assert (request.worker, request.finished.reason, request.started_sec) == ("b", "stop", 1)
    assert not dispatcher.cancel(request)


def test_several_tokens_of_one_update_keep_their_order_and_their_scores():
    dispatcher = make("a")
    scored, plain = begin(dispatcher, logprobs=0), begin(dispatcher)
    one, other = (command.id for command in dispatcher.take_commands()["a"])
    scores = {index: Scored(-index, 1, [], []) for index in (3, 0, 1)}
    dispatcher.on_update("a", Update(Stats(), ids=[one, one, other, one], tokens=[5, 6, 7, 8], scores=scores), 1)
    assert (scored.tokens, [score.logprob for score in scored.scores]) == ([5, 6, 8], [0, -1, -3])
    assert (plain.tokens, plain.scores, dispatcher.take_changed()) == ([7], [], [scored, plain])


def test_a_request_moved_in_mid_prompt_is_scored_afresh_and_its_lost_time_counts_as_queueing():
    dispatcher = make("a", "b")
    request = begin(dispatcher, prompt_logprobs=1)
    dispatcher.on_update("a", Update(Stats(), [(request.attempt, [SCORE] * 500)]), 1)
    dispatcher.leave("a", 2)
    again = dispatcher.take_commands()["b"][-1]
    assert (again.tokens, again.sampling.prompt_logprobs) == (PROMPT, 1)
    dispatcher.on_update("b", Update(Stats(), [(again.id, [SCORE] * 999)], [Started(again.id, 512, 1.0, 2.0)]), 3)
    assert (len(request.prompt_scores), request.started.queue_ms) == (999, 2001.0)
    assert request.started.cached_tokens == 0, "the first attempt may have computed those"


def test_a_request_moves_twice_at_most():
    dispatcher = make(*"abcd")
    request = begin(dispatcher)
    for _ in range(3):
        assert not dispatcher.take_changed()
        dispatcher.leave(request.worker, 0)
    assert dispatcher.take_changed() == [request] and request.finished.reason == "error"
    assert dispatcher.take_commands() == {"d": [PeerLost(id) for id in "abc"]}


def test_a_last_move_waits_until_workers_that_were_cut_off_together_have_gone():
    dispatcher = Dispatcher(Routing(), patience_sec=10, pause_sec=3)
    for id in "abcd":
        dispatcher.join(worker(id), "", 0)
    request = begin(dispatcher)
    for now_sec, id in enumerate("abc"):
        dispatcher.leave(id, now_sec)
        dispatcher.expire(now_sec)
    assert (request.route, dispatcher.waiting, dispatcher.next_deadline_sec) == (None, 1, 4)
    dispatcher.expire(4)
    assert (request.worker, request.finished, dispatcher.waiting) == ("d", None, 0)


def test_without_a_worker_requests_wait_in_order_for_a_bounded_time():
    dispatcher = make()
    early, cancelled, late, later = (begin(dispatcher, now_sec, seed=now_sec) for now_sec in (0, 1, 5, 6))
    assert dispatcher.cancel(cancelled)
    dispatcher.join(worker("too small", longest=64), "", 7)
    assert dispatcher.next_deadline_sec == 10
    dispatcher.expire(12)
    assert dispatcher.take_changed() == [early] and early.finished.reason == "error"
    dispatcher.join(worker("a"), "", 13)
    assert [command.sampling.seed for command in dispatcher.take_commands()["a"]] == [5, 6]
    assert (late.finished, later.finished, dispatcher.next_deadline_sec) == (None, None, None)


@pytest.mark.parametrize("ending", ["invalid", "error", "cancel", "fail_all"])
def test_every_ending_frees_both_workers_and_blames_neither(ending):
    dispatcher = make("d")
    dispatcher.join(worker("p", "context"), "", 0)
    for _ in range(100):
        request = begin(dispatcher)
        assert dispatcher.take_commands()["d"][-1].fetch
        if ending == "cancel":
            dispatcher.cancel(request)
        elif ending == "fail_all":
            dispatcher.fail_all("closing")
        else:
            dispatcher.on_update("d", Update(Stats(), finished=[Finished(request.attempt, ending)]), 0)
        told = ending in ("cancel", "fail_all")
        assert dispatcher.take_commands() == ({"d": [Cancel(request.attempt)]} if told else {})
        assert dispatcher.take_changed() == ([] if ending == "cancel" else [request])
    assert [(one.requests, one.queued_tokens) for one in dispatcher.router.members.values()] == [(0, 0)] * 2


def test_requests_that_are_alike_stay_independent():
    dispatcher = make("a")
    first, second = begin(dispatcher), begin(dispatcher)
    dispatcher.cancel(first)
    dispatcher.on_update("a", Update(Stats(), ids=[first.attempt, second.attempt], tokens=[7, 8]), 0)
    assert (first.tokens, second.tokens) == ([], [8])


def test_a_gap_in_the_cache_changes_asks_for_a_snapshot_and_moves_nothing():
    dispatcher = make("a", "b")
    begin(dispatcher)
    dispatcher.take_commands()
    for version in (2, 3):
        dispatcher.on_update("a", Update(Stats(), cache_changes=CacheChanges(version, [], [])), 0)
    dispatcher.join(worker("a", cached=PROMPT, cache_version=3), "", 0)
    assert dispatcher.take_commands() == {"a": [Hello(follow_cache=True)]}
    assert (dispatcher.router.index.match(PROMPT, ""), dispatcher.router.members["a"].requests) == ({"a": 992}, 1)
