"""Every back end's `sample` and `score` against their definitions."""

import json
from itertools import product

import numpy as np
import pytest
import torch

from ekiden.worker.kernels.ops import DRAW, NOT_FINITE
from ekiden.worker.kernels.reference.backend import ReferenceBackend
from ekiden.worker.kernels.reference.sampling import gumbel_noise, sample_row, score_rows
from tests.support.backends import cases, is_interpreted
from tests.support.driver import drive

FILTERS = list(product((0.0, 0.6, 1.7), (1.0, 0.9, 0.2), (0.0, 0.1), (0, 1, 5, 60, 5000)))


@pytest.fixture(scope="module", params=cases("float32"))
def backend(request, tmp_path_factory):
    """The back end, and a function that puts values into its own buffer of logits."""
    folder, vocab_size = tmp_path_factory.mktemp("model"), 8300 if is_interpreted(request.param) else 50257
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    (folder / "config.json").write_text(
        json.dumps({"architectures": ["LlamaForCausalLM"], "vocab_size": vocab_size, **sizes})
    )
    with drive(folder, load_format="dummy", **request.param) as driver:
        ops = driver.worker.runner.ops
        buffer = ops.logits(ops.buffer(16).zero_(), np.zeros(32, np.int32))
        yield ops, lambda values: buffer[: len(values)].copy_(values)


def random_logits(rows, vocab_size, seed):
    """From flat to peaked; every third row is full of ties, and every fourth has tokens ruled out."""
    logits = torch.randn(rows, vocab_size, generator=torch.Generator().manual_seed(seed))
    logits *= torch.linspace(0.5, 6, rows)[:, None]
    logits[::3] = logits[::3].round()
    logits[::4, 10:4200] = -torch.inf
    return logits


def sample(backend, logits, draws):
    ops, place = backend
    return ops.sample(place(logits), draws, np.arange(len(draws), dtype=np.int32)).tolist()


def test_mask_rules_out_just_the_unset_bits_of_the_given_rows(backend):
    ops, place = backend
    vocab_size, rows = ops.setup.spec.vocab_size, np.array([4, 0, 3], np.int32)
    allowed = np.random.default_rng(0).integers(-(2**31), 2**31, (3, -(-vocab_size // 32)), np.int32)
    expected = random_logits(6, vocab_size, 0)
    logits = place(expected)
    ops.mask(logits, rows, allowed)
    ReferenceBackend.mask(ops, expected, rows, allowed)
    assert torch.equal(logits.cpu(), expected)


def test_sample_draws_the_defined_token(backend):
    rng = np.random.default_rng(0)
    settings = rng.permutation(FILTERS).tolist()
    for seed in range(3):
        logits = random_logits(30, backend[0].setup.spec.vocab_size, seed)
        rows = [(int(rng.integers(2**64, dtype=np.uint64)), *row[:3], int(row[3])) for row in settings[seed::3]]
        draws = np.array(rows, DRAW)
        assert sample(backend, logits, draws) == [sample_row(*pair) for pair in zip(logits, draws, strict=True)]


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_sample_reports_rows_that_are_not_finite(backend, temperature):
    logits = torch.zeros(5, backend[0].setup.spec.vocab_size)
    logits[0, -1], logits[1, 5], logits[2], logits[3] = torch.nan, torch.inf, -torch.inf, torch.nan
    logits[4, :-1] = -torch.inf
    draws = np.array([(1, temperature, 0.9, 0.0, 7)] * 5, DRAW)
    assert sample(backend, logits, draws) == [NOT_FINITE] * 4 + [logits.shape[1] - 1]


@pytest.mark.parametrize("top", [0, 1, 20])
def test_score_matches_a_stable_sort(backend, top):
    ops, place = backend
    logits = random_logits(7, ops.setup.spec.vocab_size, 0)
    logits[5, 3::4096] = 40.0  # winners that share a lane
    tokens, rows = torch.tensor([0, 1, 2, 3, 4, 4099, 6], dtype=torch.int32), np.array([0, 2, 3, 5], np.int32)
    logprobs, ids = ops.score(place(logits), tokens.to(ops.setup.device), rows, top)
    wanted_logprobs, wanted_ids = score_rows(logits[rows], tokens[rows], top)
    assert ids.tolist() == wanted_ids.tolist()
    torch.testing.assert_close(logprobs.cpu(), wanted_logprobs, atol=1e-4, rtol=0)


def test_the_definition_draws_from_the_filtered_distribution():
    probabilities = torch.tensor([0.02, 0.3, 0.1, 0.25, 0.05, 0.2, 0.08])
    # Top-k keeps 0.93; the first three hold 0.75 / 0.93 < 0.85 of that, so a fourth stays and a fifth does not.
    expected = torch.tensor([0, 0.3, 0.1, 0.25, 0, 0.2, 0]) / 0.85
    draws = np.array([(key * 0x9E3779B97F4A7C15 % 2**64, 2.0, 0.85, 0.0, 5) for key in range(3000)], DRAW)
    counts = torch.bincount(torch.tensor([sample_row(2 * probabilities.log(), draw) for draw in draws]), minlength=7)
    assert (counts[expected == 0] == 0).all()
    chi_squared = ((counts - 3000 * expected) ** 2 / (3000 * expected))[expected > 0].sum()
    assert chi_squared < 16.3  # p = 0.001 at three degrees of freedom


def test_noise_is_gumbel_and_unrelated_between_keys():
    tokens = torch.arange(200_000)
    noise, other = gumbel_noise(12345, tokens), gumbel_noise(12345 + 0x9E3779B97F4A7C15, tokens)
    assert float(noise.mean()) == pytest.approx(0.5772, abs=0.01)
    assert float(noise.var()) == pytest.approx(torch.pi**2 / 6, abs=0.03)
    assert torch.corrcoef(torch.stack([noise[1:], noise[:-1], other[1:]])).triu(1).abs().max() < 0.01
