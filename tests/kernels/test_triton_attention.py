"""Windows, page groups and the FP8 cache: near the reference, and the same bits however the rows are stepped."""

import pytest
import torch

from tests.kernels.dense_ops import HALF, MARKS, error, random
from tests.kernels.paged_ops import Attention, paged_setup
from tests.support.backends import HAS_GPU, needs_gpu

pytestmark = MARKS

# Heads, KV heads, head size, windows, tokens in a block, and whether the cache is FP8.
SMALL = [(3, 1, 48, (None, 70), 16, False), (2, 1, 256, (100,), 128, True)]
FULL = [
    (4, 1, 256, (None, 512, 512), 64, False),
    (8, 4, 256, (1024, None), 16, True),
    (32, 8, 128, (None, 1000), 64, True),
    (14, 2, 80, (1, 65, 700), 32, False),
    (6, 2, 16, (None,), 128, True),
    (5, 1, 176, (300,), 64, True),
]


def chunks(slot, rows, size):
    return [{slot: min(size, rows - first)} for first in range(0, rows, size)]


@pytest.mark.parametrize("shape", FULL if HAS_GPU else SMALL, ids=str)
def test_near_the_reference_and_the_same_bits_in_any_steps(shape):
    *model, block, fp8_cache = shape
    length, tail = (4000, 90) if HAS_GPU else (230, 3)
    setup = paged_setup(HALF, *model, block, length, 2, length, fp8_cache)
    sequences = [random(rows, setup.spec.qkv_size, seed=rows, dtype=HALF) for rows in (length, tail)]
    whole = [{0: length}, {1: tail}]
    attention = Attention("cuda", setup)
    plain = attention.run(sequences, whole)
    for got, expected in zip(plain, Attention("reference", setup).run(sequences, whole), strict=True):
        assert error(got, expected) < 1e-2

    # Chunks, then decoding beside another sequence, then drafts.
    drafts = [{0: 7}, {0: 16}] if HAS_GPU else [{0: 7}]
    steps = [*chunks(0, length - tail - sum(step[0] for step in drafts), 101), *[{1: 1, 0: 1}] * tail, *drafts]
    other_pages = Attention("cuda", setup._replace(tokens_per_block=32 if block > 32 else 64))
    for ops in (attention, other_pages) if HAS_GPU else (other_pages,):
        assert all(map(torch.equal, ops.run(sequences, steps), plain))


@needs_gpu
@pytest.mark.parametrize("fp8_cache", [False, True])
def test_gpu_a_prefix_inside_the_windows_is_shared_and_changes_no_bit(fp8_cache):
    prefix, window, own = 3072, 2000, range(1, 400, 9)
    setup = paged_setup(HALF, 8, 1, 64, (window,), 64, 4096, 64, 4096, fp8_cache)
    trunk = random(prefix, setup.spec.qkv_size, seed=0, dtype=HALF)
    sequences = [torch.cat([trunk, random(rows + 2, trunk.shape[1], seed=rows, dtype=HALF)]) for rows in own]
    prompts = [{0: prefix}, *({slot: rows} for slot, rows in enumerate(own))]
    attention, slots = Attention("cuda", setup), range(len(own))
    alone = attention.run(sequences, prompts + [{slot: 2} for slot in slots], prefix // 64)
    assert attention.ops.cutters[window].shared_parts == 0
    together = attention.run(sequences, prompts + [dict.fromkeys(slots, 1)] * 2, prefix // 64)
    assert attention.ops.cutters[window].shared_parts > 0
    assert all(map(torch.equal, together, alone))


@needs_gpu
@pytest.mark.parametrize("fp8_cache", [False, True])
def test_gpu_decoding_beside_a_prompt_changes_no_bit(fp8_cache):
    """On Hopper the two kernels then run at once, each on some of the processors."""
    setup = paged_setup(HALF, 32, 8, 128, (None, None, 900), 64, 4096, 41, 3072, fp8_cache)
    lengths = [3000, *range(600, 1000, 10)]
    sequences = [random(rows, setup.spec.qkv_size, seed=rows, dtype=HALF) for rows in lengths]
    attention, streams = Attention("cuda", setup), range(1, len(lengths))
    apart = attention.run(sequences, [{slot: rows} for slot, rows in enumerate(lengths)])
    mixed = [{**dict.fromkeys(streams, 1), 0: rows} for rows in (1500, 100, 1000, 400)]
    together = attention.run(sequences, [{slot: lengths[slot] - len(mixed)} for slot in streams] + mixed)
    assert all(map(torch.equal, together, apart))
