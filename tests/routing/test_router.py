from collections import Counter
from typing import get_args

import pytest

from ekiden.core.cluster_config import RouterConfig, RouterType, Routing
from ekiden.core.messages import FetchOrder, Peer
from ekiden.core.routing import index, policy
from ekiden.core.routing.router import Router
from tests.routing.helpers import PROMPT, submit, worker


def make(*workers, type="kv_cache_aware", use_tokens=False, max_local_tokens=0):
    config = RouterConfig(type, use_tokens)
    router = Router(Routing(config, config, max_local_tokens))
    for info in workers:
        router.join(info, f"at {info.id}")
    return router


def choose(router, tokens=PROMPT, conversation=None, finish=False):
    route = router.route(submit(tokens), conversation)
    if finish:
        route.finish()
    return route.worker.id


def loads(router):
    return {id: (one.requests, one.tokens, one.queued_tokens) for id, one in router.members.items()}


def test_round_robin_heeds_neither_load_nor_cache():
    router = make(worker("a"), worker("b", cached=PROMPT), worker("c"), type="round_robin")
    assert "".join(choose(router, finish=turn % 3 > 0) for turn in range(7)) == "abcabca"


@pytest.mark.parametrize(("use_tokens", "expected"), [(False, "abab"), (True, "abbb")])
def test_load_balancing_counts_requests_or_tokens(use_tokens, expected):
    router = make(worker("a"), worker("b"), type="load_balancing", use_tokens=use_tokens)
    assert "".join(choose(router, tokens) for tokens in (PROMPT, [1], [2], [3])) == expected


@pytest.mark.parametrize("type", ["kv_cache_aware", "conversation"])
def test_the_longest_prefix_attracts_until_its_worker_dies(type):
    router = make(worker("a", cached=PROMPT[:100]), worker("b", cached=PROMPT), worker("c"), type=type)
    assert [choose(router, conversation="talk", finish=True) for _ in range(3)] == ["b"] * 3
    router.leave("b")
    router.join(worker("b2"), "at b")
    assert choose(router, conversation="talk") == "a"


@pytest.mark.parametrize("type", get_args(RouterType))
def test_a_burst_on_one_prefix_spreads_and_its_load_returns_to_zero(type):
    router = make(worker("a", cached=PROMPT), worker("b"), worker("c"), type=type)
    routes = [router.route(submit()) for _ in range(120)]
    assert min(Counter(route.worker.id for route in routes)[id] for id in "abc") >= 5
    for route in 2 * routes:
        route.finish()
    assert set(loads(router).values()) == {(0, 0, 0)}


def test_conversations_outweigh_load_and_the_oldest_is_forgotten(monkeypatch):
    monkeypatch.setattr(policy, "MAX_CONVERSATIONS", 2)
    router = make(worker("a"), worker("b"), type="conversation")
    assert {choose(router, conversation="old") for _ in range(50)} == {"a"}
    assert [choose(router, conversation=name) for name in ("x", "old", "y", "z", "old")] == ["b", "a", "b", "b", "b"]


def test_a_context_worker_carries_the_load_until_the_prompt_is_done():
    router = make(worker("p", "context"), worker("warm", "context", cached=PROMPT[:800]), worker("d", "generation"))
    route = router.route(submit())
    assert (route.worker.id, route.fetch) == ("d", FetchOrder(Peer("warm", "at warm")))
    assert loads(router) == {"p": (0, 0, 0), "warm": (1, 1000, 200), "d": (1, 1000, 0)}
    route.start()
    assert loads(router) == {"p": (0, 0, 0), "warm": (0, 0, 0), "d": (1, 1000, 0)}


@pytest.mark.parametrize(
    ("cached", "length", "max_local_tokens", "sampling", "fetches"),
    [
        (0, 16, 0, {}, False),
        (0, 17, 0, {}, True),
        (992, 1000, 0, {}, False),
        (992, 1000, 0, {"prompt_logprobs": 0}, True),
        (800, 1000, 200, {}, False),
        (800, 1000, 199, {}, True),
    ],
)
def test_no_fetch_is_ordered_where_it_is_pointless(cached, length, max_local_tokens, sampling, fetches):
    router = make(worker("p", "context"), worker("d", "generation", PROMPT[:cached]), max_local_tokens=max_local_tokens)
    order = FetchOrder(Peer("p", "at p"), None, max_local_tokens)
    assert router.route(submit(PROMPT[:length], **sampling)).fetch == (order if fetches else None)
    assert router.local_prefills == 0


def test_either_side_does_all_the_work_when_the_other_cannot():
    router = make(worker("p", "context", longest=512), worker("d", "generation"))
    assert (router.route(submit()).fetch, router.local_prefills) == (None, 1)
    assert router.route(submit(PROMPT[:512])).fetch
    router.leave("p")
    assert (router.route(submit(PROMPT[:512])).fetch, router.local_prefills) == (None, 2)
    route = make(worker("p", "context"), worker("q", "context")).route(submit())
    assert (route.worker.id, route.fetch) == ("p", None)


def test_a_context_worker_with_the_same_pages_is_preferred():
    router = make(worker("odd", "context", block=64), worker("p", "context"), worker("d", "generation"))
    assert {router.route(submit()).fetch.peer.id for _ in range(3)} == {"p"}


@pytest.mark.parametrize(
    ("holder", "queued_tokens", "max_tokens"),
    [
        (worker("b", cached=PROMPT[:800]), 0, 800),
        (worker("b", cached=PROMPT[:800]), 600, None),
        (worker("b", cached=PROMPT[:300]), 0, None),
        (worker("b", cached=PROMPT[:800], block=32), 0, None),
    ],
)
def test_a_much_longer_prefix_is_fetched_from_a_peer_that_is_not_busy(holder, queued_tokens, max_tokens):
    router = make(worker("a", cached=PROMPT[:100]), holder, type="round_robin")
    router.members["b"].queued_tokens = queued_tokens
    assert router.route(submit()).fetch == (max_tokens and FetchOrder(Peer("b", "at b"), max_tokens))


def test_a_long_prefix_is_worth_one_step_of_a_busy_peer():
    prompt = list(range(4000))
    router = make(worker("a"), worker("b", cached=prompt[:3200]))
    router.members["b"].queued_tokens = 100_000
    assert router.route(submit(prompt)).fetch == FetchOrder(Peer("b", "at b"), 3200)


@pytest.mark.parametrize(
    ("load", "expected"),
    [
        ({"queued_tokens": 1500}, "warm"),
        ({"queued_tokens": 1700}, "cold"),
        ({"tokens": 13_000}, "cold"),
        ({"requests": 7}, "cold"),
    ],
)
def test_a_prefix_is_weighed_against_the_load(load, expected):
    router = make(worker("cold"), worker("warm", cached=PROMPT[:800]))
    for name, value in load.items():
        setattr(router.members["warm"], name, value)
    assert choose(router) == expected


def test_only_workers_that_hold_the_whole_reply_are_candidates():
    router = make(worker("small", cached=PROMPT, longest=1007), worker("unchunked", max_prompt_len=999), worker("big"))
    assert {choose(router) for _ in range(5)} == {"big"}
    router.leave("big")
    assert router.route(submit()) is None
    assert router.route(submit(max_tokens=7)).worker.id == "small"


def test_one_worker_needs_no_hashing(monkeypatch):
    monkeypatch.delattr(index, "block_keys")
    assert choose(make(worker("a", cached=PROMPT))) == "a"


def test_a_draining_worker_is_neither_chosen_nor_fetched_from():
    router = make(worker("a", cached=PROMPT), worker("b"), worker("c", role="context", cached=PROMPT))
    router.members["a"].draining = router.members["c"].draining = True
    route = router.route(submit())
    assert (route.worker.id, route.fetch) == ("b", None)
