"""One simulated worker: its model, its memory and its speed."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import msgspec
from msgspec import structs

from ekiden.core.cluster_config import FleetOptions, split_options
from ekiden.core.config import Options, SpeculativeConfig
from ekiden.core.errors import EkidenError
from ekiden.core.intake import Limits
from ekiden.core.layout import arrange_pages
from ekiden.core.schema import overlay
from ekiden.core.spec import ModelSpec, apply_options, parse_spec
from ekiden.tools.bench.roofline import BYTES_PER_ELEMENT, Demand
from ekiden.tools.simulate.costs import Rates

# An H100 SXM reads 3.2 TB/s and sustains 690 TFLOP/s in bfloat16. These are the parts of that which the kernels reach.
H100_RATES = Rates(weight_bytes=2.85e12, matmul_flop=600e12, kv_bytes=3e12, attention_flop=400e12, sequences=500e3)
H100_BYTES = 82e9  # what the CUDA context and a step's buffers leave
DEFAULT_MODEL = "Llama-3.1-8B"
_DEFAULT_CONFIG: dict[str, Any] = {
    "architectures": ["LlamaForCausalLM"],
    "torch_dtype": "bfloat16",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
}
# Most of a run's time goes into keeping track of blocks.
COARSE_BLOCK_TOKENS = 512


class Machine(NamedTuple):
    description: str
    spec: ModelSpec  # with the options applied
    options: Options
    on_cpu: bool
    pool_bytes: float
    rates: Rates
    transfer_gb_per_s: float = 25.0  # into one worker

    @property
    def demand(self) -> Demand:
        return Demand(self.spec, self.spec.dtype)

    @property
    def block_tokens(self) -> int:
        return self.options.kv_cache_config.tokens_per_block

    @property
    def page_bytes(self) -> int:
        return self.block_tokens * arrange_pages(self.spec.windows).layers_per_page * self.demand.key_bytes

    @property
    def pool_tokens(self) -> int:
        """If every layer kept them all."""
        limits = self.limits()
        return limits.pages // len(limits.layout.windows) * self.block_tokens

    def with_options(self, values: Mapping[str, Any]) -> "Machine":
        """For a measured machine, which keeps its rates and the bytes of its pool."""
        options = split_options(overlay(msgspec.to_builtins(self.options), values), FleetOptions)[1]
        _check_ranks(options, self.options.tensor_parallel_size)
        return self._replace(
            spec=apply_options(self.spec, options).held_on("cpu" if self.on_cpu else "cuda"), options=options
        )

    def coarsened(self) -> "Machine":
        cache = structs.replace(self.options.kv_cache_config, tokens_per_block=COARSE_BLOCK_TOKENS)
        return self._replace(options=structs.replace(self.options, kv_cache_config=cache))

    def engine_options(self) -> Options:
        cache = self.options.kv_cache_config
        if cache.host_cache_size or cache.disk_cache_size:
            raise EkidenError("the host and disk caches are not simulated; a larger pool is the nearest stand-in")
        if self.options.pipeline_parallel_size > 1 or self.options.enable_attention_dp:
            raise EkidenError("pipeline parallelism and attention data parallelism are not simulated")
        budget, off = self.options.step_tokens(self.on_cpu), SpeculativeConfig(max_draft_len=0)
        return structs.replace(self.options, max_num_tokens=budget, speculative_config=off)

    def limits(self) -> Limits:
        layout = arrange_pages(self.spec.windows)
        most = layout.most_pages(self.options.kv_cache_config.max_tokens, self.block_tokens)
        pages = min(int(self.pool_bytes // self.page_bytes), most)
        longest = layout.longest_sequence(pages, self.block_tokens, self.spec.context_length)
        if not longest:
            raise EkidenError(f"{self.description}: no memory is left for the KV cache")
        whole_prompts = not self.options.enable_chunked_prefill
        longest_prompt = min(longest, self.options.step_tokens(self.on_cpu)) if whole_prompts else longest
        return Limits(2**31, pages, longest, longest_prompt, layout)


def h100(options: Options, model: str = DEFAULT_MODEL, spec: ModelSpec | None = None) -> Machine:
    _check_ranks(options, 1)
    spec = apply_options(spec or parse_spec(_DEFAULT_CONFIG), options)
    free_bytes = H100_BYTES - spec.total_bytes(BYTES_PER_ELEMENT[spec.dtype])
    pool_bytes = free_bytes * options.kv_cache_config.free_gpu_memory_fraction
    return Machine(f"{model} on an H100, from its roofline", spec, options, False, pool_bytes, H100_RATES)


def _check_ranks(options: Options, measured: int) -> None:
    if options.tensor_parallel_size != measured:
        raise EkidenError(
            "to simulate a worker with that tensor_parallel_size, measure one and give the output to --fit"
        )
