"""What some models add to the plain decoder: each is near the reference, and has the same bits however it is run."""

import numpy as np
import pytest
import torch

from ekiden.core.spec.model import Experts
from ekiden.core.spec.quantization import Quantization
from ekiden.worker.kernels.cpu.program import STRETCH
from tests.cpu.harness import CONFIG, Model, make_batch, random_prompts

pytestmark = pytest.mark.slow

PROMPTS = random_prompts(301, 1, 77, 130)
EXPERTS = Experts(count=19, active=3, size=88, normalize=False, layers=(0, 1))
INT8 = Quantization("int8", "channel", at_load=True)
FEATURES = {
    "windows": {"windows": (40, None)},
    "narrow and wide windows": {"windows": (2, 150), "heads": 2},
    "first key": {"cached": {"first_key": 1}},
    "gemma": {"activation": "gelu_tanh", "embedding_scale": 8.49, "attention_scale": 0.3, "branch_norms": True},
    "experts": {"experts": EXPERTS},
    "normalized experts": {"experts": Experts(count=4, active=2, size=40, normalize=True, layers=(1,))},
    "fp8 cache": {"fp8_cache": True, "windows": (70, None), "cached": {"key_scale": 0.3, "value_scale": 0.07}},
    "int8": {"quantization": INT8},
    "int8 experts": {"quantization": INT8, "experts": EXPERTS},
}
# Of the mean error, where a rounding to 8 bits may go either way or the reference does without it.
TOLERANCES = {"fp8 cache": 1e-4, "int8": 0.02, "int8 experts": 0.02}


@pytest.mark.parametrize("feature", FEATURES)
def test_a_feature_matches_the_reference(feature):
    changes = FEATURES[feature]
    with Model("cpu", torch.float32, **changes) as model, Model("reference", torch.float32, **changes) as reference:
        for result, expected in zip(model.run(PROMPTS, 100), reference.run(PROMPTS, 100), strict=True):
            if feature in TOLERANCES:
                assert (result - expected).abs().mean() < TOLERANCES[feature]
            else:
                torch.testing.assert_close(result, expected, atol=5e-5, rtol=0)


@pytest.mark.parametrize("feature", FEATURES)
def test_a_feature_keeps_its_bits(feature):
    results = []
    for threads, block, chunk in ((2, 32, 512), (1, 16, 1), (3, 64, 7), (2, 128, 100)):
        with Model("cpu", torch.bfloat16, threads, block, **FEATURES[feature]) as model:
            results.append(model.run(PROMPTS, chunk))
    assert all(all(map(torch.equal, result, results[0])) for result in results)


@pytest.mark.parametrize("changes", [{}, {"windows": (600, 40)}, FEATURES["fp8 cache"]], ids=str)
def test_a_history_that_threads_share_keeps_its_bits(changes):
    prompts, shape = random_prompts(2 * STRETCH + 70, STRETCH + 1), {"slots": 2, "positions": 3 * STRETCH, **changes}
    results, was_cut = [], []
    for threads, chunk in ((1, 3 * STRETCH), (3, 2 * STRETCH + 69), (16, 100)):
        with Model("cpu", torch.bfloat16, threads, **shape) as model:
            results.append(model.run(prompts, chunk))
            was_cut.append(model.ops._cutting[0] > 1)
    assert was_cut == [False, True, True]
    assert all(all(map(torch.equal, result, results[0])) for result in results)


def test_a_history_of_several_stretches_matches_the_reference():
    prompts, shape = random_prompts(2 * STRETCH + 70), {"slots": 1, "positions": 3 * STRETCH, "windows": (600, None)}
    with Model("cpu", torch.float32, 16, **shape) as model, Model("reference", torch.float32, **shape) as reference:
        torch.testing.assert_close(model.run(prompts, 100), reference.run(prompts, 100), atol=5e-5, rtol=0)


@pytest.mark.parametrize("changes", [{}, FEATURES["int8 experts"]], ids=["plain", "int8 experts"])
def test_dropping_the_rows_that_get_no_logits_changes_no_bit(changes):
    batch = make_batch([(slot, 0, prompt) for slot, prompt in enumerate(PROMPTS)])
    wanted = np.array([0, 2, 3, *batch.starts[1:] - 1], np.int32)
    with Model("cpu", torch.bfloat16, **changes) as model:
        ops, hidden = model.ops, model.decoder.hidden
        ops.replay(batch)
        expected, kept = ops.logits(hidden, wanted[1:]).clone(), hidden[wanted]
        ops.replay(batch._replace(wanted=wanted))
        assert torch.equal(ops.logits(hidden, wanted[1:]), expected)
        assert torch.equal(hidden[: len(wanted)], kept)


def test_an_expert_with_more_rows_than_a_block_holds():
    changes = {"experts": Experts(count=3, active=2, size=1600, normalize=True, layers=(0,))}
    with Model("cpu", torch.float32, **changes) as model, Model("reference", torch.float32, **changes) as reference:
        torch.testing.assert_close(model.run(PROMPTS, 512), reference.run(PROMPTS, 512), atol=5e-5, rtol=0)


@pytest.mark.parametrize("feature", ["experts", "int8 experts"])
def test_a_nan_passes_through_the_experts_of_its_own_row_alone(feature):
    with Model("cpu", torch.float32, **FEATURES[feature]) as model:
        ops, (_, (layer, _), _, head) = model.ops, vars(model.decoder.weights).values()
        x, out = ops.buffer(CONFIG["hidden_size"]), ops.buffer(CONFIG["hidden_size"])
        ops.record(lambda: ops.experts(x, layer.router, layer.gate_up, layer.down, out), model.cache, head)
        x.normal_(generator=torch.Generator().manual_seed(0))[1, 70] = torch.nan
        ops.replay(make_batch([(0, 0, [0] * 3)]))
        assert out[1].isnan().all() and out[[0, 2]].isfinite().all()


@pytest.mark.parametrize("rows", [1, 60])
def test_a_ranks_share_of_the_experts_and_the_head_in_a_step_of_parts(rows):
    """Most lone rows choose neither of the two experts."""

    def run(backend):
        with Model(backend, torch.float32, experts=EXPERTS) as model:
            ops, generator = model.ops, torch.Generator().manual_seed(0)
            ops.setup = ops.setup._replace(experts_here=range(5, 7))
            x, mixed, out = (ops.buffer(72) for _ in range(3))
            shapes = (19, 72), (2, 2 * 88, 72), (2, 72, 88), (500, 72)
            weights = [torch.randn(shape, generator=generator) / 8 for shape in shapes]
            router, gate_up, down, head = (ops.pack(one, gated=one is weights[1]) for one in weights)

            def forward():
                ops.cut()
                ops.experts(x, router, gate_up, down, mixed)
                ops.add_norm(mixed, x, None, out)
                ops.cut()
                ops.add_norm(out, out, None, out)

            ops.record(forward, model.cache, head)
            for _ in range(10):
                for _ in ops.replay_parts(make_batch([(0, 0, [0] * rows)])):
                    x.normal_(generator=generator)
                    out.clamp_(-2, 2)
                yield ops.logits(out, np.arange(rows, dtype=np.int32))[:, :500].clone()

    torch.testing.assert_close(list(run("cpu")), list(run("reference")), atol=5e-5, rtol=0)


def test_add_norm_without_a_weight_copies_into_some_columns():
    with Model("cpu", torch.bfloat16) as model:
        ops = model.ops
        residual, delta, wide = ops.buffer(72), ops.buffer(72), ops.buffer(3 * 72)
        ops.record(
            lambda: ops.add_norm(residual, delta, None, wide[:, 72:144]), model.cache, model.decoder.weights.head
        )
        generator, expected = torch.Generator().manual_seed(0), torch.zeros_like(wide)
        expected[:5, 72:144] = (residual.normal_(generator=generator) + delta.normal_(generator=generator))[:5]
        ops.replay(make_batch([(0, 0, [0] * 5)]))
        assert torch.equal(wide, expected)


@pytest.mark.parametrize("words", [20, 32, 40])
def test_mask_matches_the_reference(words):
    with Model("cpu", torch.float32) as model, Model("reference", torch.float32) as reference:
        logits = torch.randn(6, CONFIG["vocab_size"], generator=torch.Generator().manual_seed(0))
        allowed = np.random.default_rng(0).integers(-(2**31), 2**31, (3, words), np.int32)
        rows, expected = np.array([4, 0, 2], np.int32), logits.clone()
        model.ops.mask(logits, rows, allowed)
        reference.ops.mask(expected, rows, allowed)
        assert torch.equal(logits, expected)
