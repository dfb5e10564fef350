import gc
import signal
from functools import cache

import pytest

from ekiden.flight.runs import ROOT_VARIABLE


@pytest.fixture(scope="session", autouse=True)
def flight_records_in_a_temp_folder(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(ROOT_VARIABLE, str(tmp_path_factory.mktemp("flight")))
        yield


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """A function from a family's name to the folder of its small random checkpoint. Do not change the folder."""
    from tests.support.checkpoints import save_random_model

    return cache(lambda family: save_random_model(tmp_path_factory.mktemp(family), family))


def pytest_configure():
    # A shell starts a background job with Ctrl-C ignored, and the children that tests interrupt would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_finish():
    gc.freeze()  # or each look for leaks would spend a third of a second on the objects of torch and transformers


def pytest_sessionfinish():
    gc.unfreeze()  # Triton's bindings complain of objects that outlive the interpreter
