"""A layer of experts: near the reference, and the same bits in a step of any size."""

import pytest
import torch

from ekiden.core.spec import Experts
from ekiden.worker.kernels.ops import FP8, FP8_MAX, SCALE_BLOCK, Scales
from tests.kernels.dense_ops import DEVICE, HALF, MARKS, backend, error, random, record
from tests.support.backends import HAS_GPU

pytestmark = MARKS

STEPS = [1, 7, 30, 100, 250, 500, 1000, 2100] if HAS_GPU else [1, 20]
# The hidden size, and the experts.
AWKWARD = (712, Experts(37, 5, 328, False, (0,))) if HAS_GPU else (136, Experts(3, 2, 24, False, (0,)))
QWEN3, MIXTRAL = (2048, Experts(128, 8, 768, True, (0,))), (4096, Experts(8, 2, 14336, True, (0,)))
CASES = [(AWKWARD, HALF, None), (AWKWARD, HALF, "blocks")]
if HAS_GPU:
    CASES += [(AWKWARD, torch.float32, None), (AWKWARD, torch.float16, "fixed")]
    CASES += [(QWEN3, HALF, None), (QWEN3, HALF, "blocks"), (QWEN3, HALF, "rows"), (MIXTRAL, HALF, None)]


def matrix(count, outputs, inputs, dtype, scheme):
    weight = torch.randn(count, outputs, inputs, device=DEVICE, generator=torch.Generator(DEVICE).manual_seed(inputs))
    if not scheme:
        return {"weight": weight.div_(inputs**0.5).to(dtype)}
    blocks = -(-inputs // SCALE_BLOCK) if scheme == "blocks" else 1
    factors = random(count, outputs, blocks, seed=1).div(2).exp() / (100 * inputs**0.5)
    scales = Scales(factors, 8 / FP8_MAX if scheme == "fixed" else None)
    return {"weight": weight.mul_(100).clamp_(-FP8_MAX, FP8_MAX).to(FP8), "scales": scales}


def layer(kernels, shape, dtype, scheme, router):
    """A function from rows to results. The layer runs twice, so the second time it finds what the first left."""
    hidden, experts = shape
    ops = backend(kernels, dtype, hidden, max(STEPS), experts=experts)
    gate_up = ops.pack(**matrix(experts.count, 2 * experts.size, hidden, dtype, scheme), gated=True)
    down = ops.pack(**matrix(experts.count, hidden, experts.size, dtype, scheme))
    x, out = ops.buffer(hidden), ops.buffer(hidden)
    routers = [ops.pack(weight) for weight in ([-router, router] if HAS_GPU else [router])]
    run = record(ops, lambda: [ops.experts(x, router, gate_up, down, out) for router in routers])

    def results(rows):
        x.fill_(torch.nan)[: len(rows)] = rows
        run(len(rows))
        return out[: len(rows)].clone()

    return results


@pytest.mark.parametrize(("shape", "dtype", "scheme"), CASES, ids=str)
def test_near_the_reference_and_the_same_bits_in_any_step(shape, dtype, scheme):
    hidden, experts = shape
    # Few bits make the router's sums exact, so that both back ends see the same ties.
    x = random(max(STEPS), hidden, seed=2).mul(4).round().div(4).to(dtype)
    router = random(experts.count, hidden, seed=3).round().div(32).to(dtype)
    router[-1] = router[0]
    ours = layer("cuda", shape, dtype, scheme, router)
    whole = ours(x)
    # With FP8, a sum that differs in its last bit can change how an input of the second product is rounded.
    tolerance = 4e-2 if scheme else 1e-5 if dtype == torch.float32 else 1e-2
    assert error(whole, layer("reference", shape, dtype, scheme, router)(x)) < tolerance
    for rows in STEPS[:-1]:
        assert torch.equal(ours(x[-rows:]), whole[-rows:]), rows

    # Equal rows all queue for the same experts.
    crowd = x[:1].repeat(len(x), 1)
    crowd[1, 5] = torch.nan
    results = ours(crowd)
    assert results[1].isnan().all()
    assert (results[2:] == whole[0]).all()
