"""One rank's share of a step: in parts, with some of the experts and some of the head."""

import numpy as np
import torch

from ekiden.core.spec import Experts
from ekiden.worker.kernels.ops import Batch, Cache
from tests.kernels.dense_ops import DEVICE, MARKS, VOCAB, backend, random

pytestmark = MARKS
HIDDEN, SIZE, HEAD, STEPS = 40, 24, 37, [9, 1, 3]


def results(kernels):
    whole = backend(kernels, torch.float32, HIDDEN, max(STEPS), experts=Experts(7, 2, SIZE, True, (0,)))
    ops = type(whole)(whole.setup._replace(experts_here=range(3, 5)))
    shapes = (7, HIDDEN), (2, 2 * SIZE, HIDDEN), (2, HIDDEN, SIZE), (HEAD, HIDDEN)
    router, gate_up, down, head = (
        ops.pack(random(*shape, seed=seed) / 6, gated=seed == 1) for seed, shape in enumerate(shapes)
    )
    x, mixed, out = (ops.buffer(HIDDEN).zero_() for _ in range(3))

    def forward():
        ops.cut()
        ops.experts(x, router, gate_up, down, mixed)
        ops.cut()
        ops.add_norm(x, mixed, None, out)

    table = torch.zeros(1, 1, 1, dtype=torch.int32, device=DEVICE)
    ops.record(forward, Cache(torch.zeros(1, *ops.setup.page_shape, device=DEVICE), table, table[0, 0]), head)
    for rows in STEPS:
        counting = np.arange(rows, dtype=np.int32)
        for part, _ in enumerate(ops.replay_parts(Batch(counting, counting, counting * 0, np.array([0, rows])))):
            x.copy_(random(*x.shape, seed=10 * rows + part))
        assert part == 2
        logits = ops.logits(out, counting)
        assert logits.shape == (rows, VOCAB)
        yield mixed[:rows].clone(), logits[:, :HEAD].clone()


def test_a_ranks_share_matches_the_reference():
    expected = list(results("reference"))
    untouched = torch.cat([(mixed == 0).all(1) for mixed, _ in expected])
    assert untouched.any() and not untouched.all()
    torch.testing.assert_close(list(results("cuda")), expected, atol=2e-5, rtol=0)
