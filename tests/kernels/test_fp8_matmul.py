import pytest
import torch

from ekiden.core.errors import StartupError
from ekiden.worker.kernels.ops import FP8, FP8_MAX, SCALE_BLOCK, Scales
from ekiden.worker.kernels.reference.fp8 import round_inputs
from tests.kernels.dense_ops import HALF, MARKS, backend, error, random, record
from tests.support.backends import HAS_GPU

pytestmark = MARKS
SCHEMES = ["rows", "fixed", "blocks", "uneven blocks"]
# Steps of these sizes take every kernel. The hidden size fills no tile and no block.
STEPS = [1, 7, 13, 30, 61, 200, 1000, 2048] if HAS_GPU else [1, 19]
HIDDEN, MLP = (1416, 2816) if HAS_GPU else (136, 264)


def quantized(scheme, outputs, inputs, seed):
    blocks = -(-inputs // SCALE_BLOCK) if "blocks" in scheme else 1
    scales = random(outputs, blocks, seed=seed).div(2).exp() / (100 * inputs**0.5)
    if scheme == "blocks":
        half = outputs // 2
        leaders = torch.arange(half) // SCALE_BLOCK * SCALE_BLOCK
        scales = scales[torch.cat([leaders, leaders + half])] if outputs > inputs else scales[:1].expand_as(scales)
    weight = (100 * random(outputs, inputs, seed=seed)).clamp(-FP8_MAX, FP8_MAX).to(FP8)
    # The fixed scale is low enough for some inputs to saturate.
    return weight, Scales(scales, 2.5 / FP8_MAX if scheme == "fixed" else None)


class Mlp:
    """A norm, two products, and a sum. Unless they are kept `apart`, kernels may take on each other's work."""

    def __init__(self, scheme, dtype, apart=False):
        ops = self.ops = backend("cuda", dtype, HIDDEN, max(STEPS))
        self.matrices = []
        for seed, (outputs, inputs) in enumerate([(2 * MLP, HIDDEN), (HIDDEN, MLP)]):
            weight, scales = quantized(scheme, outputs, inputs, seed)
            self.matrices.append((weight, random(outputs, seed=2, dtype=dtype) / 4, seed == 0, scales))
        gate_up, down = (ops.pack(*matrix) for matrix in self.matrices)
        self.residual = ops.buffer(HIDDEN)
        self.results = hidden, gated, out, summed = [ops.buffer(width) for width in (HIDDEN, MLP, HIDDEN, HIDDEN)]
        gain, between = 1 + random(HIDDEN, seed=3) / 4, ops.cut if apart else lambda: None

        def forward():
            ops.add_norm(self.residual, None, gain, hidden)
            between()
            ops.matmul(hidden, gate_up, gated)
            between()
            ops.matmul(gated, down, out)
            between()
            ops.add_norm(self.residual, out, None, summed)

        self._run = record(ops, forward)

    def __call__(self, x):
        for buffer in (self.residual, *self.results):
            buffer.fill_(torch.nan)
        self.residual[: len(x)] = x
        self._run(len(x))
        return [result[: len(x)].clone() for result in self.results]

    def worst_error(self, x):
        """Each product is judged on the inputs that it was given: one changed rounding would outweigh all else."""
        # On a GPU torch divides by a number through its inverse, and so breaks ties in rounding otherwise.
        reference, results, errors = backend("reference", torch.float32, HIDDEN, 1), self(x), []
        for given, got, (weight, bias, gated, scales) in zip(results, results[1:], self.matrices, strict=False):
            matrix = reference.pack(weight.cpu(), bias.cpu(), gated, scales._replace(weight=scales.weight.cpu()))
            errors.append(error(got.cpu(), reference._linear(given.cpu(), matrix)))
        return max(errors)


@pytest.mark.parametrize("dtype", [HALF, torch.float32], ids=str)
@pytest.mark.parametrize("scheme", SCHEMES)
def test_products_match_the_reference_with_the_same_bits_in_any_step(scheme, dtype):
    mlp, apart, x = Mlp(scheme, dtype), Mlp(scheme, dtype, apart=True), random(max(STEPS), HIDDEN, seed=4, dtype=dtype)
    x[-2] = 0
    # Hopper's matrix unit truncates its sums.
    assert apart.worst_error(x) < (6e-3 if HAS_GPU else 1e-3 if dtype == HALF else 1e-5)
    # In the largest step, a product on Hopper rounds its own results by a fixed scale.
    kernels = [launch.kernel.fn.__name__ for _, launch in mlp.ops._launches]
    assert kernels.count("round_rows") == (0 if scheme == "fixed" and mlp.ops._gpu.hopper else 1)
    # It also adds them to the residual.
    assert any(launch.options.get("ADD") for _, launch in mlp.ops._launches) == (mlp.ops._gpu.hopper and dtype == HALF)
    whole = apart(x)
    for rows in STEPS[:-1]:
        assert all(torch.equal(few, all_[-rows:]) for few, all_ in zip(apart(x[-rows:]), whole, strict=True)), rows
    for rows in STEPS:
        assert torch.equal(mlp(x[-rows:])[-1], whole[-1][-rows:]), rows
    x[1, 5] = torch.nan
    out = mlp(x[:3])[-1]
    assert out[1].isnan().all()
    assert torch.equal(out[::2], whole[-1][:3:2])


@pytest.mark.parametrize("scheme", SCHEMES[:3])
def test_inputs_are_rounded_exactly_as_the_reference_defines(scheme):
    ops, rows = backend("cuda", HALF, 8, 8), 8
    weight, scales = quantized(scheme, 8, 5000, seed=0)
    matrix, x, out = ops.pack(weight, scales=scales), ops.buffer(5000), ops.buffer(8)
    run = record(ops, lambda: ops.matmul(x, matrix, out))
    # Whole numbers under a peak of 3 * 448 give many exact ties.
    x.copy_(torch.cat([random(4, 5000, seed=1), (random(4, 5000, seed=2) * 900).round().clamp(-1344, 1344)]))
    run(rows)
    values, own = ops._room(matrix.weight, matrix.scales)
    got = Scales(own[:, :rows].T * (scales.input or 1.0)).widen(values[:, :5000])
    assert torch.equal(got.cpu(), round_inputs(x.float().cpu(), scales))


def test_a_gpu_without_fp8_gets_widened_weights():
    ops = backend("cuda", torch.float32, 8, 1)
    ops._gpu = ops._gpu._replace(fp8=False)
    weight, scales = quantized("uneven blocks", 8, 136, seed=0)
    matrix = ops.pack(weight, scales=scales)
    assert matrix.scales is None
    assert torch.equal(matrix.weight, scales.widen(weight))


def test_int8_weights_are_refused_by_name():
    with pytest.raises(StartupError, match="int8"):
        backend("cuda", HALF, 8, 1).pack(torch.zeros(8, 8, dtype=torch.int8), scales=Scales(torch.ones(8, 1)))
