"""Bfloat16 weights lose nothing by being compressed."""

import pytest
import torch

from ekiden.worker.kernels.cpu.native.target import FMA, X86
from tests.cpu.harness import Model, make_batch

pytestmark = pytest.mark.slow

OUTPUTS, DEPTH = 250, 520


def awkward_weights():
    weight = torch.randn(OUTPUTS, DEPTH, generator=torch.Generator().manual_seed(0)).bfloat16()
    weight[3, ::50], weight[40, 7], weight[41, -1] = 0, 1e-30, 3e38
    weight[64:96] *= 2.0 ** torch.arange(-130, 130, 0.5).clamp(-100, 100)  # a panel that cannot shrink
    weight[100], weight[101] = 2.0**-120, -(2.0**126)
    # Low bytes that spell the mark of a quad that does not fit.
    weight[128:130, :2] = torch.tensor(0x3FFF, dtype=torch.int16).view(torch.bfloat16)
    return weight


@pytest.mark.parametrize("rows", [1, 3, 4, DEPTH])
def test_a_product_with_unit_rows_returns_the_weights(rows):
    weight = awkward_weights()
    with Model("cpu", torch.bfloat16) as model:
        ops, x, out = model.ops, model.ops.buffer(DEPTH), model.ops.buffer(OUTPUTS)
        matrix = ops.pack(weight)
        ops.record(lambda: ops.matmul(x, matrix, out), model.cache, model.decoder.weights.head)
        for units, expected in zip(torch.eye(DEPTH).split(rows), weight.T.split(rows), strict=True):
            x[: len(units)] = units
            ops.replay(make_batch([(0, 0, [0] * len(units))]))
            assert torch.equal(out[: len(units)], expected)


def test_an_embedding_returns_the_weights():
    weight = awkward_weights()
    with Model("cpu", torch.bfloat16) as model:
        ops, table, out = model.ops, model.ops.pack(weight), model.ops.buffer(DEPTH)
        ops.record(lambda: ops.embed(table, out), model.cache, model.decoder.weights.head)
        ops.replay(make_batch([(0, 0, list(range(OUTPUTS)))]))
        assert torch.equal(out[:OUTPUTS], weight)


@pytest.mark.skipif(not (X86 and FMA), reason="this CPU keeps weights as they are")
def test_ordinary_weights_shrink_by_nearly_a_quarter():
    weight = torch.randn(256, DEPTH, generator=torch.Generator().manual_seed(0)).bfloat16()
    with Model("cpu", torch.bfloat16) as model:
        assert model.ops.pack(weight).strips.nbytes < 0.78 * weight.nbytes
