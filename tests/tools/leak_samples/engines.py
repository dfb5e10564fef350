"""Tests that share an engine. They run in order, and all must pass."""

import os
import signal

import pytest

from ekiden import SamplingParams
from ekiden.front import launch
from tests.front import helpers, scripted_worker

ENGINES = []


@pytest.fixture(scope="module")
def is_new(shared_llm, tmp_path_factory):
    launch.WORKER_COMMAND = scripted_worker.COMMAND
    model = helpers.write_model(tmp_path_factory.mktemp("model"))

    def ask(**options):
        llm = shared_llm(model, **options)
        assert llm.generate([5], SamplingParams(max_tokens=1)).finished
        assert not any(other.cluster_info()["is_ready"] for other in ENGINES if other is not llm)
        ENGINES.append(llm)
        return ENGINES.count(llm) == 1

    return ask


def test_first(is_new):
    assert is_new()


def test_the_same(is_new):
    assert not is_new()


def test_other_options(is_new):
    options = {"max_tokens": 4096}
    assert is_new(kv_cache_config=options) and not is_new(kv_cache_config=dict(options))
    options["max_tokens"] = 2048
    assert is_new(kv_cache_config=options) and is_new()


def test_another_environment(is_new, monkeypatch):
    monkeypatch.setenv("ANYTHING", "1")
    assert is_new()


def test_after_a_shutdown(is_new):
    assert is_new()
    ENGINES[-1].shutdown()
    assert is_new()


def test_after_a_workers_death(is_new):
    [worker] = ENGINES[-1].cluster_info()["workers"]
    os.kill(worker["pid"], signal.SIGKILL)
    helpers.eventually(lambda: worker["id"] not in [one["id"] for one in ENGINES[-1].cluster_info()["workers"]])
    assert is_new()
