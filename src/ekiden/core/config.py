"""The options of a worker: the keys of its YAML file and the keyword arguments of `LLM`."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from ekiden.core.foreign.translate import translate
from ekiden.core.schema import about, parse

Positive = Annotated[int, Meta(ge=1, le=2**31 - 1)]
Ranks = Annotated[int, Meta(ge=1, le=64)]
RanksOrAuto = Annotated[int, Meta(ge=-1, le=64)]  # as in TensorRT-LLM, -1 is unset
Bytes = Annotated[int, Meta(ge=0, le=2**60)]


class KvCacheConfig(Struct, frozen=True, kw_only=True):
    max_tokens: Annotated[Positive | None, about("Caps the KV pool. The smaller cap wins.")] = None
    free_gpu_memory_fraction: Annotated[
        float,
        Meta(gt=0, le=1),
        about("The KV pool's share of the GPU memory left after loading; on a CPU, of half the free memory."),
    ] = 0.9
    tokens_per_block: Annotated[Literal[16, 32, 64, 128], about("The unit of allocation, reuse and transfer.")] = 64
    dtype: Annotated[Literal["auto", "fp8"], about("How keys and values are stored.")] = "auto"
    max_attention_window: Annotated[
        Annotated[tuple[Positive, ...], Meta(min_length=1)] | None,
        about("How many tokens each layer sees: a list, repeated over the layers. Unset, the model's own windows."),
    ] = None
    enable_block_reuse: Annotated[bool, about("Reuse the cached blocks of a prefix seen before.")] = True
    enable_partial_reuse: Annotated[bool, about("Also reuse the matching part of a block.")] = True
    host_cache_size: Annotated[Bytes, about("Bytes of host memory for blocks that leave the pool.")] = 0
    disk_cache_size: Annotated[Bytes, about("Bytes of disk for blocks that leave memory.")] = 0
    disk_cache_path: Annotated[str | None, about("The folder of the disk cache.")] = None

    def __post_init__(self) -> None:
        if self.disk_cache_size and not self.disk_cache_path:
            raise ValueError("'disk_cache_size' needs a 'disk_cache_path'")


class SpeculativeConfig(Struct, frozen=True, kw_only=True):
    decoding_type: Annotated[
        Literal["SA", "NGram", "Draft_Target", "Eagle3"],
        about("The drafter. `SA` and `NGram` are the same one, which copies from the request's own tokens."),
    ] = "SA"
    max_draft_len: Annotated[
        Annotated[int, Meta(ge=0, le=32)] | None,
        about("Most tokens a draft. 0 turns speculation off. Unset, 15 for SA, 4 for Draft_Target, 3 for Eagle3."),
    ] = None
    adaptive: Annotated[bool, about("Fit the length of drafts to their measured acceptance and cost.")] = True
    speculative_model: Annotated[str | None, about("The hub name or folder of the drafter's model.")] = None

    def __post_init__(self) -> None:
        has_model = self.decoding_type in ("Draft_Target", "Eagle3")
        if self.max_draft_len != 0 and has_model and not self.speculative_model:
            raise ValueError(f"the decoding_type {self.decoding_type} needs a 'speculative_model'")
        if self.speculative_model and not has_model:
            raise ValueError("'speculative_model' needs the decoding_type Draft_Target or Eagle3")


class CacheTransceiverConfig(Struct, frozen=True, kw_only=True):
    backend: Annotated[
        Literal["DEFAULT", "TCP", "NIXL", "UCX"],
        about("How pages move. `DEFAULT` is shared memory on one host, else TCP. `NIXL` (or `UCX`) is for RDMA."),
    ] = "DEFAULT"
    kv_transfer_timeout_ms: Annotated[Positive, about("How long a peer may be silent before a fetch ends.")] = 60000


class Options(Struct, frozen=True, kw_only=True):
    # Read by the front.
    revision: Annotated[str | None, about("A branch, tag or commit of a hub model.")] = None
    tokenizer: Annotated[str | None, about("Take the tokenizer from this hub name or folder.")] = None
    chat_template: Annotated[str | None, about("A Jinja file, or the template itself, in place of the model's.")] = None
    skip_tokenizer_init: Annotated[bool, about("Load no tokenizer. Prompts are token ids, and text is empty.")] = False
    tool_parser: Annotated[str | None, about("The format of tool calls. Unset or `auto`, the model's own.")] = None
    reasoning_parser: Annotated[str | None, about("The format of reasoning. Unset or `auto`, the model's own.")] = None
    generation_config: Annotated[
        Literal["auto", "trtllm"] | None,
        about("`auto` takes sampling defaults from the model. Unset, `auto` over HTTP and `trtllm` in Python."),
    ] = None
    # Read by the worker.
    device: Annotated[
        str,
        Meta(pattern=r"^(auto|cpu|cuda(:\d+)?)$"),
        about("`cpu`, `cuda` or `cuda:N`. `auto` takes a GPU if there is one."),
    ] = "auto"
    kernels: Annotated[
        Literal["auto", "reference", "cpu", "cuda"], about("Numba, Triton or plain torch. `auto` follows the device.")
    ] = "auto"
    dtype: Annotated[
        Literal["auto", "bfloat16", "float16", "float32"],
        about("The type of activations and unquantized weights. `auto` is the checkpoint's."),
    ] = "auto"
    quantization: Annotated[
        Literal["fp8", "int8"] | None, about("Quantize the weights while loading. Unset, they stay as they are stored.")
    ] = None
    load_format: Annotated[
        Literal["auto", "dummy"], about("`dummy` uses random weights, and needs only `config.json`.")
    ] = "auto"
    cpu_threads: Annotated[
        Annotated[int, Meta(ge=1, le=1024)] | None, about("Threads of the CPU kernels. Unset, one a usable core.")
    ] = None
    tensor_parallel_size: Annotated[Ranks, about("Ranks that divide each layer between them.")] = 1
    pipeline_parallel_size: Annotated[Ranks, about("Stages that divide the layers between them.")] = 1
    moe_expert_parallel_size: Annotated[
        RanksOrAuto | None,
        about("Groups of a stage's ranks that divide the experts. Unset, 1, or all with attention DP."),
    ] = None
    moe_tensor_parallel_size: Annotated[
        RanksOrAuto | None, about("Ranks in each such group. Unset, it follows from the other two sizes.")
    ] = None
    enable_attention_dp: Annotated[
        bool, about("Give each rank of a stage its own requests and KV pool, rather than some of the heads.")
    ] = False
    max_batch_size: Annotated[int, Meta(ge=1, le=2**15), about("Most requests in one step.")] = 2048
    max_num_tokens: Annotated[
        Annotated[int, Meta(ge=1, le=2**18)] | None,
        about("Most tokens in one step, for which streams wait. Unset, 8192, or 512 on a CPU with chunked prefill."),
    ] = None
    max_seq_len: Annotated[
        Annotated[int, Meta(ge=2, le=2**31 - 1)] | None,
        about("Most tokens of prompt and output together. Unset, the model's context. It is cut to fit the KV pool."),
    ] = None
    enable_chunked_prefill: Annotated[
        bool, about("Spread a long prompt over steps. If false, it must fit `max_num_tokens`.")
    ] = True
    disable_overlap_scheduler: Annotated[bool, about("Finish each step before planning the next.")] = False
    watchdog_timeout_sec: Annotated[
        float, Meta(ge=0.1, le=10**7), about("End a worker that makes no progress for this long.")
    ] = 60.0
    kv_cache_config: KvCacheConfig = KvCacheConfig()
    speculative_config: SpeculativeConfig = SpeculativeConfig()
    cache_transceiver_config: CacheTransceiverConfig = CacheTransceiverConfig()

    def __post_init__(self) -> None:
        width, kv = self.tensor_parallel_size, self.kv_cache_config
        sharers = max(self.moe_tensor_parallel_size or 0, 0)
        if width % self.expert_groups or sharers not in (0, width // self.expert_groups):
            raise ValueError("moe_expert_parallel_size times moe_tensor_parallel_size must be tensor_parallel_size")
        if self.enable_attention_dp and min(self.max_batch_size, self.max_num_tokens or width) < width:
            raise ValueError("with enable_attention_dp, max_batch_size and max_num_tokens must give each rank one")
        for name, given in (
            ("speculative_model", self.speculative_config.speculative_model),
            ("host_cache_size", kv.host_cache_size),
            ("disk_cache_size", kv.disk_cache_size),
        ):
            if given and width * self.pipeline_parallel_size > 1:
                raise ValueError(f"'{name}' does not work with tensor or pipeline parallelism")

    @property
    def expert_groups(self) -> int:
        width = self.tensor_parallel_size
        groups, sharers = (max(size or 0, 0) for size in (self.moe_expert_parallel_size, self.moe_tensor_parallel_size))
        return groups or max(width // (sharers or (1 if self.enable_attention_dp else width)), 1)

    def step_tokens(self, on_cpu: bool) -> int:
        """A CPU is at full speed with a few hundred rows, and more would only make streams and cancellations wait."""
        return self.max_num_tokens or (512 if on_cpu and self.enable_chunked_prefill else 8192)


def parse_options(values: Mapping[str, Any]) -> Options:
    """Check options as a user gave them."""
    return parse(translate(values), Options)
