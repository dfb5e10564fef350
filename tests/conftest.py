from functools import cache

import pytest


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """A function from a family's name to the folder of its small random checkpoint. Do not change the folder."""
    from tests.support.checkpoints import save_random_model

    return cache(lambda family: save_random_model(tmp_path_factory.mktemp(family), family))
