import logging

import pytest

from ekiden.core.config import KvCacheConfig, parse_options
from ekiden.core.errors import StartupError


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"max_batchsize": 1}, "unknown option 'max_batchsize'; did you mean 'max_batch_size'"),
        ({"kv_cache_config": {"max_token": 1}}, "'kv_cache_config.max_token'; did you mean 'max_tokens'"),
        ({"kv_cache_config": {"tokens_per_block": 48}}, "48.*kv_cache_config.tokens_per_block"),
        ({"kv_cache_config": KvCacheConfig(free_gpu_memory_fraction=2)}, "free_gpu_memory_fraction"),
        ({"max_num_tokens": 0}, "max_num_tokens"),
        ({"lora_config": {"lora_dir": "x"}}, "LoRA"),
        ({"max_beam_width": 4}, "beam search"),
    ],
)
def test_bad_options_are_named(values, message):
    with pytest.raises(StartupError, match=message):
        parse_options(values)


def test_keys_that_tune_other_engines_or_leave_a_feature_off_are_accepted(caplog):
    caplog.set_level(logging.INFO, "ekiden")
    values = {"cuda_graph_config": {"max_batch_size": 8}, "max_beam_width": 1, "max_seq_len": None}
    assert parse_options(values) == parse_options({})
    assert caplog.messages == ["option 'cuda_graph_config' is not needed by Ekiden"]
