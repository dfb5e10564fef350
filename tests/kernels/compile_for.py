"""Compiles every Triton kernel for a GPU that need not be present: `compile_for.py CAPABILITY DTYPE [mixture]`."""

import sys
from unittest import mock

import torch
import triton
from msgspec.structs import replace
from triton.backends.compiler import GPUTarget

from ekiden.core.spec import parse_spec
from ekiden.worker.kernels.cuda import backend, launch
from ekiden.worker.kernels.ops import Cache, Setup
from ekiden.worker.model.checkpoint import RandomWeights
from ekiden.worker.model.decoder import Decoder
from ekiden.worker.model.weights import load_weights

GPUS = {
    80: launch.Gpu(108, 166912, False, fp8=False),
    89: launch.Gpu(128, 101376, False),
    90: launch.Gpu(132, 232448, True),
}
CONFIG = {
    "architectures": ["Qwen3ForCausalLM"],
    "vocab_size": 9001,
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 2,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "attention_bias": True,
}
# With this, a window and an FP8 cache, only the kernels that those change are compiled.
MIXTURE = CONFIG | {
    "architectures": ["Qwen3MoeForCausalLM"],
    "num_hidden_layers": 1,
    "head_dim": 256,
    "hidden_size": 1152,
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 256,
}
MIXTURE_KERNELS = {"attend", "rope_write", "route", "grouped", "combine"}


def compiled_kernels(capability, dtype, mixture=False, max_rows=1024):
    driver = mock.Mock(get_current_device=lambda: 0, get_current_target=lambda: GPUTarget("cuda", capability, 32))
    triton.runtime.driver.set_active(driver)
    spec = replace(parse_spec(MIXTURE), windows=(512,)) if mixture else parse_spec(CONFIG)
    cpu, launches = torch.device("cpu"), []
    with mock.patch.object(launch.Gpu, "of", lambda _: GPUS[capability]), triton.knobs.runtime.scope():
        triton.knobs.runtime.interpret = True  # only to be let in without a GPU: the kernels are defined already
        ops = backend.CudaBackend(Setup(spec, dtype, cpu, 2, 64, max_rows, 64, 4096, fp8_cache=mixture))
    decoder = Decoder(ops, load_weights(RandomWeights(dtype, cpu), ops, lambda *_: None))
    arena = torch.empty(2, *ops.setup.page_shape, dtype=ops.setup.cache_dtype)
    cache = Cache(arena, torch.zeros(1, 64, 64, dtype=torch.int32), torch.zeros(64, dtype=torch.int32))
    ops.asynchronous = True

    def wanted(call):
        return not mixture or call.kernel.__name__ in MIXTURE_KERNELS

    with (
        mock.patch.object(launch.Launch, "__call__", lambda x: launches.append(x)),
        mock.patch.object(backend, "capture"),
        mock.patch.object(backend, "load_together", lambda all_, _: launch.load_together(filter(wanted, all_), 2)),
    ):
        ops.record(decoder.forward, cache, decoder.weights.head)
    return {x.kernel.warmup(*x.args, grid=x.grid, **x.options): x for x in launches}


if __name__ == "__main__":
    capability = int(sys.argv[1])
    for kernel, call in compiled_kernels(capability, getattr(torch, sys.argv[2]), "mixture" in sys.argv).items():
        assert kernel.metadata.shared <= GPUS[capability].shared_bytes, (kernel.name, call.options)
        # With another width, the matrix unit would group a sum's terms differently.
        assert kernel.name != "attend" or "kWidth = 4" not in kernel.asm["ttgir"], call.options
        print(kernel.name)
