"""The 8-bit types, one op at a time, against their definitions."""

import pytest
import torch
from torch.nn import functional

from ekiden.core.spec.quantization import Quantization
from ekiden.worker.kernels.cpu.program import GROUP
from ekiden.worker.kernels.ops import CachedLayer, Scales
from ekiden.worker.kernels.reference.fp8 import to_fp8
from ekiden.worker.model.quantize import quantize
from tests.cpu.harness import Model, make_batch

pytestmark = pytest.mark.slow

ROWS, OUTPUTS = 21, 2 * 150


def random(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def product(x, weight, bias, gated, scales):
    with Model("cpu", torch.float32) as model:
        ops = model.ops
        matrix, inputs = ops.pack(weight, bias, gated, scales), ops.buffer(x.shape[1])
        out, inputs[: len(x)] = ops.buffer(matrix.width), x
        ops.record(lambda: ops.matmul(inputs, matrix, out), model.cache, model.decoder.weights.head)
        ops.replay(make_batch([(0, 0, [0] * len(x))]))
        return out[: len(x)]


@pytest.mark.parametrize(("inputs", "gated"), [(42, False), (328, True), (576, False)])
def test_an_int8_product_is_that_of_inputs_rounded_by_group(inputs, gated):
    x, bias = random(ROWS, inputs), random(OUTPUTS)
    x[0], x[1, 3], x[2, 5], x[3, -1] = 0, 1000, torch.nan, torch.inf
    weight, factors = quantize(random(OUTPUTS, inputs) / inputs**0.5, Quantization("int8", "channel"))
    groups = functional.pad(x, (0, -inputs % GROUP)).unflatten(1, (-1, GROUP))
    scales = groups.abs().amax(-1, keepdim=True).clamp(min=1e-10) * (1 / 127)
    rounded = ((groups * (1 / scales)).round() * scales).flatten(1)[:, :inputs]
    expected = rounded @ Scales(factors).widen(weight).T + bias
    if gated:
        expected = functional.silu(expected[:, : OUTPUTS // 2]) * expected[:, OUTPUTS // 2 :]
    assert expected[2:4].isnan().all()
    result = product(x, weight, bias, gated, Scales(factors))
    torch.testing.assert_close(result, expected, atol=1e-4, rtol=1e-4, equal_nan=True)


@pytest.mark.parametrize("granularity", ["channel", "block"])
def test_fp8_weights_are_widened(granularity):
    x, (weight, factors) = random(ROWS, 200), quantize(random(OUTPUTS, 200), Quantization("fp8", granularity))
    expected = product(x, Scales(factors).widen(weight), None, True, None)
    assert torch.equal(product(x, weight, None, True, Scales(factors)), expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16])
def test_the_fp8_cache_rounds_and_widens_every_value(dtype):
    """With a window of one key, attention returns a row's own value. An infinity saturates."""
    patterns = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype).view(-1, 128)
    values = patterns.nan_to_num(0, torch.inf, -torch.inf)
    values[-1, 0] = torch.nan
    with Model("cpu", dtype, heads=1, kv_heads=1, head_dim=128, fp8_cache=True) as model:
        ops, layer = model.ops, CachedLayer(0, 0, window=1, value_scale=0.5)
        qkv, out, rotations = ops.buffer(3 * 128), ops.buffer(128), torch.ones(len(values), 128)

        def forward():
            ops.rope_write(qkv, rotations, None, layer)
            ops.attention(qkv, layer, out)

        ops.record(forward, model.cache, model.decoder.weights.head)
        qkv[: len(values), -128:] = values
        ops.replay(make_batch([(0, 0, [0] * (len(values) - 1))]))
        result = out[: len(values)].clone()
        qkv[0, -128:] = values[-1]
        ops.replay(make_batch([(1, 0, [0])]))
        result[-1] = out[0]
        expected = (to_fp8(values.float() / 0.5).float() * 0.5).to(dtype)
        torch.testing.assert_close(result, expected, atol=0, rtol=0, equal_nan=True)
