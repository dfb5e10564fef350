"""What pytest loads: the leak check, and the fixture `shared_llm`."""

from collections.abc import Iterator
from contextlib import closing
from functools import partial

import pytest

from ekiden.tools.leaks.checker import Checker
from ekiden.tools.leaks.engine import SharedLLM

_CHECKER = pytest.StashKey[Checker]()


def pytest_configure(config: pytest.Config) -> None:
    patch = pytest.MonkeyPatch()
    config.add_cleanup(patch.undo)
    config.stash[_CHECKER] = Checker(patch, has_siblings=hasattr(config, "workerinput"))  # which pytest-xdist sets
    config.pluginmanager.register(config.stash[_CHECKER], "ekiden-leaks")


@pytest.fixture(scope="session")
def shared_llm(pytestconfig: pytest.Config) -> Iterator[SharedLLM]:
    """Call it like `LLM`. It gives the engine of an earlier test if the options and the environment are the same."""
    ledger = pytestconfig.stash[_CHECKER].ledger
    with closing(SharedLLM(partial(ledger.charging, ledger.current))) as shared:
        yield shared
