import shutil

import pytest


@pytest.fixture
def copy_of(checkpoint, tmp_path):
    return lambda family: shutil.copytree(checkpoint(family), tmp_path / family)
