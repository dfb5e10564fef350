import pytest
import torch

from tests.kernels.dense_ops import HALF, MARKS, VOCAB, backend, error, random, record

pytestmark = MARKS
WIDTH, ROWS = 40, 3


def outputs(kernels, dtype):
    ops = backend(kernels, dtype, WIDTH, ROWS, activation="gelu_tanh", embedding_scale=WIDTH**0.5)
    table = ops.pack(random(VOCAB, WIDTH, seed=1, dtype=dtype))
    gate_up = ops.pack(random(2 * WIDTH, WIDTH, seed=2, dtype=dtype) / 4, gated=True)
    residual, hidden, delta, wide = ops.buffer(WIDTH), ops.buffer(WIDTH), ops.buffer(WIDTH), ops.buffer(2 * WIDTH + 8)
    gain, delta_gain = random(2, WIDTH, seed=3)

    def forward():
        ops.embed(table, residual)
        ops.add_norm(residual, None, gain, hidden)
        ops.matmul(hidden, gate_up, delta)
        ops.add_norm(residual, delta, gain, wide[:, :WIDTH], delta_gain)
        ops.add_norm(residual, delta, None, wide[:, WIDTH + 8 :])

    run = record(ops, forward)
    wide.fill_(7)
    run(ROWS)
    return delta, residual, *wide.split([WIDTH, 8, WIDTH], 1)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (HALF, 1e-2)])
def test_gelu_scaled_embeddings_and_every_form_of_norm_match_the_reference(dtype, tolerance):
    for got, expected in zip(outputs("cuda", dtype), outputs("reference", dtype), strict=True):
        assert error(got, expected) < tolerance
