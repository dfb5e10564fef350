"""Times models with experts and with windows on a GPU. It adds rows to `gpu.py`, and takes its flags.

PYTHONPATH=src python benchmarks/families.py [ROW ...]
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
BLOCK_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
CONFIGS = {
    "Qwen3-30B-A3B": QWEN3_30B,
    "Qwen3-30B-A3B-FP8": QWEN3_30B | {"quantization_config": BLOCK_FP8},
    "Gemma-3-1B": GEMMA3_1B,
}

ONE_STREAM = Workload(input_len=128, output_len=512, requests=1, concurrency=1)
ROWS = {
    "experts": gpu.Row("Qwen3-30B-A3B", ONE_STREAM),
    "experts-batch": gpu.Row("Qwen3-30B-A3B", Workload(input_len=128, output_len=128, requests=256, concurrency=256)),
    "experts-fp8": gpu.Row("Qwen3-30B-A3B-FP8", ONE_STREAM),
    "windows": gpu.Row("Gemma-3-1B", ONE_STREAM),
    "windows-16k": gpu.Row("Gemma-3-1B", Workload(input_len=16384, output_len=512, requests=1, concurrency=1)),
}

if __name__ == "__main__":
    gpu.CONFIGS |= CONFIGS
    gpu.ROWS |= ROWS
    gpu.DEFAULT_ROWS[:] = ROWS
    try:
        gpu.main()
    except EkidenError as error:
        sys.exit(f"error: {error}")
