import pytest

from tests.cluster.helpers import write_checkpoint
from tests.front.conftest import model, nothing_is_left, scripted, temp_folder
from tests.front.helpers import EKIDEN, serve
from tests.lifecycle.helpers import real_flags

__all__ = ["model", "nothing_is_left", "scripted", "temp_folder"]


@pytest.fixture(scope="session")
def weights(tmp_path_factory):
    """A model for real workers; `model` is one for scripted workers."""
    return write_checkpoint(tmp_path_factory.mktemp("weights"))


@pytest.fixture(scope="module")
def cluster(weights, tmp_path_factory):
    logs = tmp_path_factory.mktemp("cluster")
    layout = ("--prefill", 1, "--decode", 1, "--inactive_timeout_sec", 2)
    with serve(EKIDEN, logs, weights, *real_flags(logs), *layout) as server:
        yield server
