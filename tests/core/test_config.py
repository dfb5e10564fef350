import logging
from pathlib import Path

import pytest
import yaml

import ekiden
from ekiden import StartupError, llmapi
from ekiden.core.cluster_config import FleetOptions, split_options
from ekiden.core.config import KvCacheConfig, Options, SpeculativeConfig, parse_options
from ekiden.core.foreign import tables
from ekiden.core.foreign.translate import translate
from ekiden.core.schema import all_settings


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("max_batchsize: 1", "unknown option 'max_batchsize'; did you mean 'max_batch_size'"),
        ("kv_cache_config: {max_token: 1}", "'kv_cache_config.max_token'; did you mean 'max_tokens'"),
        ("host_cache_size: 1", "did you mean 'kv_cache_config.host_cache_size'"),
        ("max-model-len: 8", "vLLM's; Ekiden has 'max_seq_len'"),
        ("7: 1", "unknown option '7'"),
        ("kv_cache_config: {tokens_per_block: 48}", "tokens_per_block' takes one of 16, 32, 64, 128, not 48"),
        ("kv_cache_config: {free_gpu_memory_fraction: 2}", "free_gpu_memory_fraction"),
        ("kv_cache_config: {free_gpu_memory_fraction: nan}", "free_gpu_memory_fraction"),
        ("kv_cache_config: {host_cache_size: 1.5}", "host_cache_size"),
        ("kv_cache_config: {host_cache_size: 8GB}", "host_cache_size"),
        ("max_num_tokens: 0", "max_num_tokens"),
        ("max_num_tokens: true", "max_num_tokens"),
        ("kv_cache_config: {disk_cache_size: 1}", "needs a 'disk_cache_path'"),
        ("speculative_config: {decoding_type: Eagle}", "needs a 'speculative_model'"),
        ("speculative_config: {speculative_model: small}", "needs the decoding_type"),
        ("lora_config: {lora_dir: x}", "LoRA"),
        ("max_beam_width: 4", "beam search"),
        ("max_beam_width: '4'", "beam search"),
        ("enable_lora: true", "LoRA"),
        ("speculative_config: {relaxed_topk: 3, decoding_type: mtp}", "drafts by MTP"),
        ("speculative_config: {decoding_type: Medusa}", "drafts by Medusa"),
        ("speculative_config: {decoding_type: Eagle3, use_dynamic_tree: true}", "tree drafts"),
        ("speculative_config: {greedy_sampling: false}", "inexact acceptance"),
        ("cache_transceiver_config: {backend: mpi}", "MPI.*DEFAULT"),
        ("quant_config: {quant_algo: W4A16_AWQ}", "weights in W4A16_AWQ"),
        ("quant_config: {quant_algo: FP8, exclude_modules: [lm_head]}", "exclude_modules"),
        ("kv_cache_config: {max_gpu_total_bytes: 1e9}", "a cap in bytes"),
        ("env_overrides: {CUDA_VISIBLE_DEVICES: 0}", "CUDA_VISIBLE_DEVICES"),
        ("internal_request_auth_key: secret", "--cluster_key"),
    ],
)
def test_bad_options_are_named(text, message):
    with pytest.raises(StartupError, match=message):
        parse_options(yaml.safe_load(text))


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("dtype: BF16", "dtype: bfloat16"),
        ("load_format: DUMMY", "load_format: dummy"),
        ("max-batch-size: '8'\nenable_chunked_prefill: 'false'", "max_batch_size: 8\nenable_chunked_prefill: false"),
        ("kv_cache_config: {host_cache_size: 1e9}", "kv_cache_config: {host_cache_size: 1000000000}"),
        ("kv_cache_config: {host_cache_size: 1.5e+3}", "kv_cache_config: {host_cache_size: 1500}"),
        ("kv_cache_config: {tokens_per_block: '32'}", "kv_cache_config.tokens_per_block: 32"),
        ("kv_cache_free_gpu_memory_fraction: 0.5\nkv_cache_config:", "kv_cache_config.free_gpu_memory_fraction: 0.5"),
        ("cache_transceiver_config: {backend: tcp}", "cache_transceiver_config: {backend: TCP}"),
        (
            "quant_config: {quant_algo: W8A16, kv_cache_quant_algo: FP8}\nkv_cache_config: {dtype: auto}",
            "quantization: int8\nkv_cache_config: {dtype: fp8}",
        ),
        (
            "speculative_config: {decoding_type: DraftTarget, speculative_model_dir: small}",
            "speculative_config: {decoding_type: Draft_Target, speculative_model: small}",
        ),
        (
            "speculative_config: {decoding_type: AUTO, prompt_lookup_num_tokens: 3}",
            "speculative_config.max_draft_len: 3",
        ),
    ],
)
def test_spellings_of_one_thing(theirs, ours):
    assert parse_options(yaml.safe_load(theirs)) == parse_options(yaml.safe_load(ours)) != Options()


def test_what_tunes_other_engines_is_logged_and_what_is_off_is_not(caplog):
    caplog.set_level(logging.INFO, "ekiden")
    text = """
    cuda_graph_config: {max_batch_size: 8}
    kv_cache_config: {event_buffer_max_size: 64, max_gpu_total_bytes: 0}
    env_overrides: {TRTLLM_ENABLE_PDL: 1}
    speculative_config: {eagle_choices: , use_dynamic_tree: false, greedy_sampling: true}
    max_beam_width: '1'
    moe_cluster_parallel_size: -1
    lora_config:
    max_seq_len:
    """
    assert split_options(yaml.safe_load(text), FleetOptions) == (FleetOptions(), Options())
    paths = ("cuda_graph_config", "kv_cache_config.event_buffer_max_size", "env_overrides.TRTLLM_ENABLE_PDL")
    assert caplog.messages == [f"option {path!r} is not needed by Ekiden" for path in paths]


def test_of_two_spellings_the_schemas_wins_and_says_so(caplog):
    options = parse_options({"free_gpu_memory_fraction": 0.1, "kv_cache_config": {"free_gpu_memory_fraction": 0.2}})
    assert options.kv_cache_config.free_gpu_memory_fraction == 0.2
    assert "'free_gpu_memory_fraction' is overruled" in caplog.text


def test_no_table_hides_a_key_of_the_schema():
    paths = [path for shape in (Options, FleetOptions) for path, _ in all_settings(shape) if path != "router"]
    for path in paths:
        assert "marker" in str(translate({path: "marker"})), path
    assert set(tables.RENAMED.values()) <= {*paths, *tables.LACKING}
    assert set(tables.VLLM_NAMES.values()) <= set(paths)


def test_tensorrt_llms_classes():
    cache = llmapi.KvCacheConfig(max_tokens=64, onboard_blocks=True)
    cache.enable_block_reuse = False
    options = parse_options(
        {
            "kv_cache_config": cache,
            "speculative_config": llmapi.EagleDecodingConfig(speculative_model_dir=Path("head"), eagle3_one_model=True),
            "quant_config": llmapi.QuantConfig(quant_algo=llmapi.QuantAlgo.FP8),
            "cuda_graph_config": llmapi.CudaGraphConfig(batch_sizes=[1, 2]),
        }
    )
    assert options == Options(
        kv_cache_config=KvCacheConfig(max_tokens=64, enable_block_reuse=False),
        speculative_config=SpeculativeConfig(decoding_type="Eagle3", speculative_model="head"),
        quantization="fp8",
    )
    with pytest.raises(StartupError, match="drafts by MTP"):
        parse_options({"speculative_config": llmapi.MTPDecodingConfig(num_nextn_predict_layers=1)})
    with pytest.raises(StartupError, match="did you mean 'max_tokens'"):
        parse_options({"kv_cache_config": llmapi.KvCacheConfig(max_token=1)})
    assert all(getattr(llmapi, name) is getattr(ekiden, name) for name in ekiden.__all__)
