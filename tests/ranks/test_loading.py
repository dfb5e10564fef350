"""Each rank's share of a checkpoint."""

import pytest
import torch

from ekiden.core.config import parse_options
from ekiden.core.messages import Launch, Peering
from ekiden.core.ranks.split import Split, shard_of
from ekiden.tools.bench.run import read_spec
from ekiden.worker.loading import choose_setup, load_share
from ekiden.worker.model.fingerprint import fingerprint
from tests.support.backends import REFERENCE
from tests.support.checkpoints import save_random_model
from tests.support.quantized import save_fp8

pytestmark = pytest.mark.slow


def load(folder, split):
    spec, loaded = read_spec(str(folder)), []
    launch = Launch(str(folder), spec, parse_options(REFERENCE), "", 0, peering=Peering())
    for shard in (shard_of(spec, split, rank) for rank in range(split.ranks)):
        _, weights, source = load_share(launch, choose_setup(launch, spec, shard), spec, shard, "reference", print)
        loaded.append((weights, source))
    return [weights for weights, _ in loaded], [source for _, source in loaded]


def widened(matrix):
    return matrix.scales.widen(matrix.weight) if matrix.scales else matrix.weight


@pytest.mark.parametrize("form", ["whole", "qwen", "modelopt-file"])
def test_shares_make_up_the_whole_and_have_its_fingerprint(tmp_path, form):
    folder = save_random_model(tmp_path / "whole", "Qwen3Moe", head_dim=64, intermediate_size=400)
    folder = folder if form == "whole" else save_fp8(folder, tmp_path / "fp8", form)[0]
    [whole], [source] = load(folder, Split())
    for split in (Split(2), Split(2, 3, 2), Split(2, 1, 2, by_sequence=True)):
        _, sources = load(folder, split)
        assert fingerprint(each.sums for each in sources) == fingerprint([source.sums])
        assert not set.intersection(*(set(each.left()) for each in sources))
    halves, _ = load(folder, Split(2))
    for index, layer in enumerate(whole.layers):
        for name in ("out", "down"):
            parts = [widened(getattr(half.layers[index], name)) for half in halves]
            assert torch.equal(torch.cat(parts, -1), widened(getattr(layer, name)))
        gates, ups = zip(*(widened(half.layers[index].gate_up).chunk(2, -2) for half in halves), strict=True)
        assert torch.equal(torch.cat(gates + ups, -2), widened(layer.gate_up))
