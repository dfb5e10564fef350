import random

import pytest

from ekiden.core.messages import CacheChanges
from ekiden.core.pages import block_keys
from ekiden.core.routing.index import PrefixIndex
from tests.routing.helpers import PROMPT, worker


def test_a_match_is_whole_blocks_short_of_the_last_token_under_one_salt():
    index = PrefixIndex()
    index.load(worker("a", cached=PROMPT, block=16))
    index.load(worker("b", cached=PROMPT[:200], block=64))
    assert index.match(PROMPT, "") == {"a": 992, "b": 192}
    assert index.match(PROMPT[:64], "") == {"a": 48}
    assert index.match(PROMPT, "salt") == index.match(PROMPT[16:], "") == index.match([0], "") == {}


def test_a_gap_is_reported_once_and_mended_by_a_snapshot():
    index, keys = PrefixIndex(), block_keys(PROMPT, "", 16)
    index.load(worker("a", cache_version=5))
    versions = [(5, keys), (6, keys[:1]), (6, keys), (8, keys), (7, keys), (9, keys)]
    in_order = [index.apply("a", CacheChanges(version, stored, [])) for version, stored in versions]
    assert in_order == [True, True, True, False, True, True]
    assert index.match(PROMPT, "") == {"a": 16}
    index.load(worker("a", cached=PROMPT[:48], cache_version=9))
    assert index.apply("a", CacheChanges(10, [], keys[2:])) and index.match(PROMPT, "") == {"a": 32}


@pytest.mark.parametrize("seed", range(5))
def test_it_agrees_with_plain_sets_through_joins_changes_and_departures(seed):
    rng, index, caches = random.Random(seed), PrefixIndex(), {}
    prompts = [PROMPT[: rng.randrange(100)] + [-number] * 100 for number in range(6)]
    for _ in range(400):
        id, prompt = str(rng.randrange(8)), rng.choice(prompts)
        if id not in caches or rng.random() < 0.05:
            info = worker(id, cached=prompt, block=rng.choice([16, 32]))
            caches[id] = [info.tokens_per_block, set(info.cached_blocks), 0]
            index.load(info)
        elif rng.random() < 0.1:
            del caches[id]
            index.forget(id)
        else:
            block, held, _ = caches[id]
            stored = block_keys(prompt, "", block)[: rng.randrange(12)]
            removed = [key for key in sorted(held) if key not in stored and rng.random() < 0.2]
            caches[id][1:] = (held | set(stored)) - set(removed), caches[id][2] + 1
            assert index.apply(id, CacheChanges(caches[id][2], stored, removed))
        asked = rng.choice(prompts)
        expected = {
            id: block * [*(key in held for key in block_keys(asked[:-1], "", block)), False].index(False)
            for id, (block, held, _) in caches.items()
        }
        assert index.match(asked, "") == {id: tokens for id, tokens in expected.items() if tokens}
