"""Runs a few ops that read no page, on the cuda kernels or the reference, in steps of any size."""

import numpy as np
import pytest
import torch
from msgspec.structs import replace

from ekiden.core.spec import parse_spec
from ekiden.worker.kernels.ops import Batch, Cache, Setup
from ekiden.worker.kernels.reference.backend import ReferenceBackend
from tests.support.backends import CAN_INTERPRET, HAS_GPU

DEVICE = torch.device("cuda" if HAS_GPU else "cpu")
HALF = torch.bfloat16 if HAS_GPU else torch.float16
VOCAB = 64
MARKS = [pytest.mark.slow, pytest.mark.skipif(not (HAS_GPU or CAN_INTERPRET), reason="needs Triton")]


def random(*shape, seed, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(DEVICE, dtype)


def backend(kernels, dtype, hidden_size, max_rows, **spec_fields):
    from ekiden.worker.kernels.cuda.backend import CudaBackend

    config = {"architectures": ["LlamaForCausalLM"], "vocab_size": VOCAB, "hidden_size": hidden_size, "head_dim": 16}
    config |= {"intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    setup = Setup(replace(parse_spec(config), **spec_fields), dtype, DEVICE, 2, 16, max_rows, 1, max_rows)
    return {"cuda": CudaBackend, "reference": ReferenceBackend}[kernels](setup)


def record(ops, forward):
    """Returns a function that runs `forward` on so many rows, whose tokens count up."""
    setup, ints = ops.setup, {"dtype": torch.int32, "device": DEVICE}
    arena = torch.zeros(1, *setup.page_shape, dtype=setup.dtype, device=DEVICE)
    cache = Cache(arena, torch.zeros(1, 1, -(-setup.max_rows // 16), **ints), torch.zeros(1, **ints))
    ops.record(forward, cache, ops.pack(random(VOCAB, setup.spec.hidden_size, seed=0, dtype=setup.dtype)))

    def run(rows):
        counting = np.arange(rows, dtype=np.int32)
        ops.replay(Batch(counting % VOCAB, counting, counting * 0, np.array([0, rows], np.int32)))

    return run


def error(got, expected):
    """That of the worst row, relative to the row's length."""
    return ((got.float() - expected.float()).norm(dim=1) / expected.float().norm(dim=1)).max().item()
