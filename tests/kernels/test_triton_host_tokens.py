"""The host's copies of a step's tokens outlast whatever else is sampled before they are read."""

from collections import deque

import numpy as np
import torch

from ekiden.worker.kernels.ops import DRAW
from tests.kernels.dense_ops import HALF, MARKS, VOCAB
from tests.kernels.paged_ops import Attention, paged_setup

pytestmark = MARKS


def test_a_whole_step_is_kept():
    most_rows, rng, kept = 6, np.random.default_rng(0), deque()
    ops = Attention("cuda", paged_setup(HALF, 1, 1, 16, (None,), 16, most_rows, 2, 64)).ops
    logits = ops.logits(ops.buffer(64).zero_(), np.arange(most_rows, dtype=np.int32))
    for _ in range(30):
        tokens = rng.integers(VOCAB, size=rng.integers(1, most_rows + 1)).tolist()
        rows = logits[: len(tokens)].copy_(torch.eye(VOCAB)[tokens])
        drawn = ops.sample(rows, np.zeros(len(tokens), DRAW), np.zeros(len(tokens), np.int32))
        if rng.random() < 0.6:  # or else they are drafts
            kept.append((ops.tokens_on_host(drawn), tokens))
        while sum(len(expected) for _, expected in kept) > most_rows:
            kept.popleft()
        assert drawn.tolist() == tokens  # which waits for the device
        assert [copy.tolist() for copy, _ in kept] == [expected for _, expected in kept]
