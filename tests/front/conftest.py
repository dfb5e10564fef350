import gc
import os
import tempfile
import threading

import psutil
import pytest

from ekiden import LLM
from ekiden.front import launch
from tests.front import helpers, scripted_worker


@pytest.fixture
def scripted(monkeypatch):
    """Makes `LLM` start the scripted worker."""
    monkeypatch.setattr(launch, "WORKER_COMMAND", scripted_worker.COMMAND)


@pytest.fixture
def temp_folder(monkeypatch, tmp_path):
    """`tmp_path` comes first, so that it is not made in here."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        monkeypatch.setattr(tempfile, "tempdir", folder)
        yield folder


@pytest.fixture
def nothing_is_left(temp_folder):
    def resources():
        process = psutil.Process()
        return set(threading.enumerate()), process.num_fds(), process.children(), os.listdir(temp_folder)

    gc.collect()
    before = resources()
    yield
    assert resources() == before


@pytest.fixture
def model(tmp_path):
    """A model's folder that the test may change."""
    return helpers.write_model(tmp_path / "model")


@pytest.fixture(scope="module")
def shared_model(tmp_path_factory):
    return helpers.write_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def llm(shared_model):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(launch, "WORKER_COMMAND", scripted_worker.COMMAND)
        started = LLM(shared_model)
    with started:
        yield started


@pytest.fixture(scope="module")
def server(shared_model, tmp_path_factory):
    logs = tmp_path_factory.mktemp("server")
    with helpers.serve(helpers.SCRIPTED_EKIDEN, logs, shared_model, "--served-model-name", "tiny") as started:
        yield started


@pytest.fixture(scope="module")
def client(server):
    with server.client() as opened:
        yield opened
