import shutil
import tempfile
from contextlib import ExitStack, closing
from pathlib import Path

import pytest

from ekiden.worker.memory.exporter import Exporter
from tests.memory.peers import make_arena


@pytest.fixture
def new_folder():
    """Folders with paths short enough for a Unix socket."""
    root = tempfile.mkdtemp()
    yield lambda: Path(tempfile.mkdtemp(dir=root))
    shutil.rmtree(root)


@pytest.fixture
def keep(new_folder):
    """Closes what it is given when the test ends."""
    with ExitStack() as stack:
        yield lambda thing: stack.enter_context(closing(thing))


@pytest.fixture
def export(keep, new_folder):
    return lambda seed, guarded=False, backend="DEFAULT", **options: keep(
        Exporter(make_arena(seed, **options), new_folder(), None, guarded, backend=backend)
    )
