import pytest

from ekiden.flight.runs import ROOT_VARIABLE
from tests.cluster.helpers import write_checkpoint


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"))


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setenv(ROOT_VARIABLE, str(tmp_path / "flight"))
    return tmp_path / "flight"
