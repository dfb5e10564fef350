"""What TensorRT-LLM's options mean here, where they are not fields of the schema. Keys are dotted paths."""

from typing import NamedTuple


def _paths(prefix: str, names: str) -> list[str]:
    return [prefix + name for name in names.split()]


# These tune or report on internals that Ekiden does not have, and change no output. `*` stands for any text.
NOT_NEEDED = (
    *_paths(
        "",
        """allreduce_strategy attention_dp_config attn_backend autotuner_enabled backend batch_wait_*
        checkpoint_io_policy cp_config cuda_graph_* disable_flashinfer_sampling disable_mm_encoder enable_autotuner
        enable_early_first_token_response enable_in_graph_sampling enable_iter_*_stats enable_kv_pool_rebalance
        enable_layerwise_nvtx_marker enable_lm_head_tp_in_adp enable_locality_domains enable_low_latency_host_dispatch
        enable_min_latency enable_tqdm enable_trtllm_sampler fail_fast_on_attention_window_too_large
        garbage_collection_gen0_threshold gpus_per_node guided_decoding_backend iter_stats_max_iterations
        max_stats_len metrics_log_interval moe_backend moe_config no_telemetry num_input_processor_workers
        num_media_load_workers num_postprocess_workers num_serve_frontends nvfp4_gemm_config
        perf_metrics_max_requests postprocess_tokenizer_dir pp_partition prefill_capture_num_tokens
        prefill_cuda_graph_backend print_iter_log prometheus_metrics_config request_stats_max_iterations
        return_perf_metrics sampler_force_async_worker sampler_type schedule_style scheduler_config stream_interval
        telemetry telemetry_config tokenizer_mode torch_compile_* trust_remote_code use_cuda_graph use_cute_dsl_*
        use_fine_grained_sync use_kv_cache_manager_v2""",
    ),
    *_paths(
        "kv_cache_config.",
        """attention_dp_events_gather_period_ms avg_seq_len block_reuse_config copy_on_partial_reuse
        disk_prefetch_num_reqs enable_kv_pool_rebalance enable_swa_scratch_reuse event_buffer_max_size
        fp8_context_mla_kv_len_cap iteration_stats_interval kv_cache_event_hash_algo kv_pool_rebalance_* mamba_*
        max_util_for_resume onboard_blocks pool_ratio secondary_offload_min_priority use_kv_cache_manager_v2 use_uvm""",
    ),
    *_paths(
        "speculative_config.",
        """acceptance_* advanced_sampling_mode allow_advanced_sampling draft_len_schedule dynamic_tree_max_topK
        eagle3_one_model enable_global_pool enable_penalty global_pool_size is_keep_all is_public_pool is_use_oldest
        max_concurrency max_matching_ngram_size max_non_leaves_per_layer max_total_draft_tokens num_eagle_layers
        sa_config use_rejection_sampling""",
    ),
    *_paths(
        "cache_transceiver_config.",
        """agent_bounce_* enable_pipelined_transfer kv_cache_bounce_size_mb kv_transfer_poll_interval_ms
        kv_transfer_sender_future_timeout_ms max_tokens_in_buffer transceiver_runtime""",
    ),
    *_paths("router.", "load_cap load_weight max_batch_size max_num_tokens tokens_per_block track_routed_blocks"),
    *_paths("env_overrides.", "NCCL_* TLLM_* TRTLLM_* UCX_*"),
)

# Likewise, of `ekiden disaggregated` alone.
NOT_NEEDED_BY_FRONT = _paths(
    "",
    """gen_strip_message_history gen_tokids_ctxbytes max_retries node_id num_workers ray request_timeout
    server_keep_alive_timeout server_start_timeout""",
)

# Older and shorter names.
RENAMED = {
    "free_gpu_memory_fraction": "kv_cache_config.free_gpu_memory_fraction",
    "kv_cache_free_gpu_memory_fraction": "kv_cache_config.free_gpu_memory_fraction",
    "kv_cache_dtype": "kv_cache_config.dtype",
    "hf_revision": "revision",
    "orchestrator_type": "ray",
    "tp_size": "tensor_parallel_size",
    "pp_size": "pipeline_parallel_size",
    "cp_size": "context_parallel_size",
    "ep_size": "moe_expert_parallel_size",
    "cluster_size": "moe_cluster_parallel_size",
    "quant_config.quant_algo": "quantization",
    "quant_config.kv_cache_quant_algo": "kv_cache_config.dtype",
    "speculative_config.speculative_model_dir": "speculative_config.speculative_model",
    "speculative_config.prompt_lookup_num_tokens": "speculative_config.max_draft_len",
}

# Other words for a value. Letter case, `_` and `-` never matter.
SYNONYMS: dict[str, dict[str, str | None]] = {
    "dtype": {
        **dict.fromkeys(("bf16", "torch.bfloat16"), "bfloat16"),
        **dict.fromkeys(("fp16", "half", "torch.float16"), "float16"),
        **dict.fromkeys(("fp32", "float", "torch.float32"), "float32"),
    },
    "quantization": {"FP8_PER_CHANNEL_PER_TOKEN": "fp8", "W8A16": "int8", "NO_QUANT": None},
    "ray": {"ray": "auto", "rpc": None, "mpi": None},
    "kv_cache_config.dtype": {"fp8_e4m3": "fp8"},
    "speculative_config.decoding_type": {"AUTO": "SA", "Eagle": "Eagle3"},
}


class Lack(NamedTuple):
    feature: str
    advice: str = ""
    off: tuple[object, ...] = (False,)  # values that leave the feature off, beside None and an empty list or mapping


def _sized(feature: str, advice: str = "") -> Lack:
    return Lack(feature, advice, off=(1, -1))


_FEATURES = {
    "context_parallel_size": _sized("context parallelism"),
    "moe_cluster_parallel_size": _sized("cluster parallelism of experts"),
    "dwdp_config": Lack("weight data parallelism"),
    "ray_*": Lack("control over Ray's workers", "`ray` places them with no further options"),
    "metadata_server_config_file": Lack(
        "TensorRT-LLM's older layout in etcd", "set `disagg_cluster.cluster_uri` to `etcd://host:port`"
    ),
    "disagg_coordinator_url": Lack("a separate coordinator", "several fronts can list the same members"),
    "enable_lora lora_config peft_cache_config": Lack("LoRA", "merge the adapter into the weights"),
    "max_beam_width": _sized("beam search"),
    "build_config calib_config": Lack("building a TensorRT engine", "remove it, and set `max_seq_len` and the like"),
    "force_dynamic_quantization quant_config.*": Lack("a choice of quantization scales, groups or layers"),
    "sparse_attention_config": Lack("sparse attention"),
    "kv_cache_compression_config": Lack("KV cache compression"),
    "kv_connector_config": Lack("a KV cache connector", "see `host_cache_size` and `disk_cache_size`"),
    "kv_cache_config.kv_events_config": Lack("publishing KV cache events"),
    "kv_cache_config.sink_token_length": Lack("attention sinks"),
    "kv_cache_config.max_gpu_total_bytes": Lack("a cap in bytes on the pool", "use `max_tokens` beside it", off=(0,)),
    "speculative_config.eagle_choices speculative_config.use_dynamic_tree": Lack("tree drafts"),
    "speculative_config.greedy_sampling": Lack("inexact acceptance of drafts", off=(True,)),
    "speculative_config.eagle3_layers_to_capture speculative_config.eagle3_model_arch": Lack(
        "other kinds of EAGLE-3 head", off=("llama3",)
    ),
    "max_input_len": Lack("a limit on the prompt alone", "use `max_seq_len`"),
    "model_kwargs": Lack("overriding the model's configuration", "edit a copy of `config.json`"),
    "tokenizer_revision": Lack("a tokenizer of another revision", "give its folder as `tokenizer`"),
    "checkpoint_format checkpoint_loader gms_config mx_config": Lack("other checkpoint loaders", off=("HF",)),
    "batched_logits_processor custom_module_dirs custom_tokenizer middleware post_processor_hook": Lack(
        "running your own code in the server"
    ),
    "gather_generation_logits": Lack("returning logits", "ask for `logprobs`"),
    "allow_request_chat_template": Lack("chat templates in requests"),
    "internal_request_auth_key": Lack("a key in the options", "give it as `--cluster_key`"),
    "env_overrides.*": Lack("setting variables", "set them before starting Ekiden", off=()),
    "encode_only encoder_* kv_cache_config.cross_kv_cache_fraction": Lack("encoder models"),
    "media_io_kwargs mm_encoder_only multimodal_config video_pruning_rate": Lack("multimodal input"),
    "enable_visual_gen visual_gen_args": Lack("image and video generation"),
    "enable_sleep_mode sleep_config": Lack("sleep mode"),
    "agent_percentage agent_types reorder_policy_config": Lack("agent scheduling", "requests take a `priority`"),
    "grpc grpc_protocol": Lack("gRPC"),
    "otlp_config otlp_traces_endpoint": Lack("OpenTelemetry tracing"),
    "enable_energy_metrics": Lack("energy metrics"),
    "perf_metrics_output_dir": Lack("files of request metrics", "replies carry `timings`"),
    "report_addr": Lack("writing the address to a file", "the log names it"),
}
LACKING = {path: lack for paths, lack in _FEATURES.items() for path in paths.split()}

# Values that ask for a feature: for each key, what to call the feature, and the values.
LACKING_VALUES = {
    "speculative_config.decoding_type": (
        Lack("drafts by {}"),
        ("MTP", "Medusa", "Lookahead", "PARD", "DFlash", "DSpark", "User_Provided", "SaveState"),
    ),
    "cache_transceiver_config.backend": (
        Lack("transfers by {}", "DEFAULT uses shared memory or TCP, and NIXL uses RDMA"),
        ("MPI", "MOONCAKE"),
    ),
    "kv_cache_config.dtype": (Lack("a KV cache in {}"), ("NVFP4", "INT8", "FP8_DS_MLA", "FP8_E5M2")),
    "quantization": (Lack("weights in {}"), ("NVFP4", "W4A16", "W4A16_AWQ", "W4A8_AWQ", "W4A16_GPTQ", "AWQ", "GPTQ")),
}

# These only get a pointer. The nearest name by spelling would be a wrong one.
VLLM_NAMES = {
    "max_model_len": "max_seq_len",
    "max_num_seqs": "max_batch_size",
    "max_num_batched_tokens": "max_num_tokens",
    "gpu_memory_utilization": "kv_cache_config.free_gpu_memory_fraction",
    "block_size": "kv_cache_config.tokens_per_block",
    "enable_prefix_caching": "kv_cache_config.enable_block_reuse",
    "data_parallel_size": "workers",
    "tool_call_parser": "tool_parser",
    "speculative_config.method": "speculative_config.decoding_type",
    "speculative_config.model": "speculative_config.speculative_model",
    "speculative_config.num_speculative_tokens": "speculative_config.max_draft_len",
}
