"""Times other models, sizes and kinds of sampling on a GPU. It adds rows to `gpu.py`, and takes its flags.

PYTHONPATH=src python benchmarks/gpu_wide.py [ROW ...]
"""

import sys

import gpu

from ekiden.core.errors import EkidenError
from ekiden.tools.bench.workload import Workload

QWEN3_30B = {
    "architectures": ["Qwen3MoeForCausalLM"],
    "dtype": "bfloat16",
    "vocab_size": 151936,
    "max_position_embeddings": 40960,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 48,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
    "rope_theta": 1000000.0,
}
GEMMA3_1B = {
    "architectures": ["Gemma3ForCausalLM"],
    "dtype": "bfloat16",
    "vocab_size": 262144,
    "max_position_embeddings": 32768,
    "hidden_size": 1152,
    "intermediate_size": 6912,
    "num_hidden_layers": 26,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "head_dim": 256,
    "query_pre_attn_scalar": 256,
    "sliding_window": 512,
    "sliding_window_pattern": 6,
    "rope_theta": 1000000.0,
    "rope_local_base_freq": 10000.0,
}
CONFIGS = {
    "Qwen3-8B": gpu.QWEN3_8B,
    "Qwen3-0.6B": gpu.qwen3(hidden=1024, mlp=3072, layers=28, heads=16) | {"tie_word_embeddings": True},
    "Qwen3-30B-A3B": QWEN3_30B,
    "Qwen3-30B-A3B-FP8": QWEN3_30B | gpu.BLOCK_FP8,
    "Gemma-3-1B": GEMMA3_1B,
}


def streams(count: int, input_len: int = 128, output_len: int = 128) -> Workload:
    return Workload(input_len, output_len, requests=count, concurrency=count)


TOP_P = {"temperature": 0.8, "top_p": 0.9}
PENALTIES = {"repetition_penalty": 1.1, "presence_penalty": 0.5, "frequency_penalty": 0.5}
ROWS = {
    "greedy": gpu.Row("Qwen3-8B", streams(256)),
    "top-p": gpu.Row("Qwen3-8B", streams(256), TOP_P),
    "top-k": gpu.Row("Qwen3-8B", streams(256), TOP_P | {"top_k": 20}),
    "penalties": gpu.Row("Qwen3-8B", streams(256), PENALTIES),
    "logprobs": gpu.Row("Qwen3-8B", streams(256), {"logprobs": 5}),
    # Each is one more than a captured graph takes.
    **{f"streams-{count}": gpu.Row("Qwen3-8B", streams(count)) for count in (9, 33, 65, 129, 257)},
    "prompt-32k": gpu.Row("Qwen3-8B", streams(1, 32768, 1)),
    "context-32k": gpu.Row("Qwen3-8B", streams(1, 32768)),
    "blocks-batch": gpu.Row("Qwen3-8B-FP8", streams(256)),
    "blocks-prompt": gpu.Row("Qwen3-8B-FP8", streams(4, 2048, 1)),
    "small": gpu.Row("Qwen3-0.6B", streams(1, 128, 512)),
    "small-batch": gpu.Row("Qwen3-0.6B", streams(256)),
    "experts": gpu.Row("Qwen3-30B-A3B", streams(1, 128, 512)),
    "experts-batch": gpu.Row("Qwen3-30B-A3B", streams(256)),
    "experts-fp8": gpu.Row("Qwen3-30B-A3B-FP8", streams(1, 128, 512)),
    "windows": gpu.Row("Gemma-3-1B", streams(1, 128, 512)),
    "windows-16k": gpu.Row("Gemma-3-1B", streams(1, 16384, 512)),
    "windows-batch": gpu.Row("Gemma-3-1B", streams(256)),
}

if __name__ == "__main__":
    gpu.CONFIGS |= CONFIGS
    gpu.ROWS |= ROWS
    gpu.DEFAULT_ROWS[:] = ROWS
    try:
        gpu.main()
    except EkidenError as error:
        sys.exit(f"error: {error}")
