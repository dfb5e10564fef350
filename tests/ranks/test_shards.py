"""Shares of a model, and the ranges between them."""

from itertools import product

import numpy as np
import pytest

from ekiden.core.config import parse_options
from ekiden.core.errors import StartupError
from ekiden.core.ranks.ranges import page_ranges
from ekiden.core.ranks.split import Split, shard_of
from ekiden.core.spec import apply_options, parse_spec

CONFIG = {"architectures": ["MixtralForCausalLM"], "vocab_size": 1003, "hidden_size": 96, "intermediate_size": 72}
CONFIG |= {"num_hidden_layers": 7, "num_attention_heads": 12, "num_key_value_heads": 3, "head_dim": 16}
SPEC = apply_options(parse_spec(CONFIG), parse_options({"kv_cache_config": {"max_attention_window": [9, 9, 10**6]}}))
SPLITS = [Split(), Split(2), Split(3), Split(5), Split(1, 3), Split(4, 2, 2), Split(2, 2, 2, by_sequence=True)]


def pool_of(split):
    return [shard_of(SPEC, split, rank) for rank in split.ranks_of(split.pools - 1)]


@pytest.mark.parametrize("split", SPLITS)
def test_every_weight_is_on_exactly_one_rank(split):
    shards = [shard_of(SPEC, split, rank) for rank in range(split.ranks)]
    heads = [(layer, head) for shard in pool_of(split) for layer, head in product(shard.layers, shard.heads)]
    experts = [cell for shard in shards for cell in product(shard.layers, shard.experts, shard.expert_mlp)]
    assert sorted(heads) == list(product(range(7), range(12)))
    assert sorted(experts) == list(product(range(7), range(8), range(72)))
    assert [token for shard in shards[: split.width] for token in shard.vocab] == list(range(1003))
    assert all({head // 4 for head in shard.heads} == set(shard.kv_heads) for shard in shards)
    assert shards[0].layers.stop == 7


def page_of(shard, group):
    """Each slab holds its layer, half and head."""
    layout = shard.layout(SPEC)
    page = np.full((layout.layers_per_page, 2, len(shard.kv_heads)), -1)
    for layer, place in zip(shard.layers, layout.places, strict=True):
        if place.group == group:
            page[place.in_page] = 100 * layer + np.add.outer([0, 10], shard.kv_heads)
    return page.ravel()


def test_ranges_rebuild_a_page_of_any_split_from_any_other():
    for theirs, ours, group in product(SPLITS, SPLITS, range(len(pool_of(Split())[0].layout(SPEC).windows))):
        for reader in pool_of(ours):
            page = np.full_like(page_of(reader, group), -1)
            for index, ranges in page_ranges(SPEC, pool_of(theirs), reader, group, 1).items():
                source = page_of(pool_of(theirs)[index], group)
                for start, target, size in ranges:
                    page[target : target + size] = source[start : start + size]
                assert theirs != ours or len(ranges) == 1
            assert (page == page_of(reader, group)).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tensor_parallel_size": 4, "moe_expert_parallel_size": 3}, "must be tensor_parallel_size"),
        ({"tensor_parallel_size": 4, "moe_expert_parallel_size": 4, "moe_tensor_parallel_size": 2}, "must be"),
        ({"tensor_parallel_size": 2, "kv_cache_config": {"host_cache_size": 10**9}}, "'host_cache_size' does not work"),
        ({"tensor_parallel_size": 13}, r"size \(72\) cannot be divided among 13 ranks"),
    ],
)
def test_what_cannot_be_split_is_refused_by_name(options, message):
    with pytest.raises(StartupError, match=message):
        split = Split.of(parse_options(options))
        [shard_of(SPEC, split, rank) for rank in range(split.ranks)]
