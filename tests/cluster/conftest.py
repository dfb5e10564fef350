import pytest

from tests.cluster import helpers
from tests.support.backends import CPU, CUDA, needs_gpu


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return helpers.write_checkpoint(tmp_path_factory.mktemp("model"))


@pytest.fixture(
    scope="module",
    params=[pytest.param({**CPU, "cpu_threads": 1}, id="cpu"), pytest.param(CUDA, id="gpu", marks=needs_gpu)],
)
def backend(request):
    return request.param


@pytest.fixture(scope="module")
def plain(model, backend):
    with helpers.start_plain(model, backend) as llm:
        yield llm
