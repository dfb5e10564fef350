"""The programs in examples/, on real weights. The cluster among them is the server of the clients."""

import os
import re
import runpy
import shutil
import sys
from pathlib import Path

import pytest

from tests.front.helpers import eventually, free_port, start

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parent.parent / "examples"
CLIENTS = {
    "chat.py": "Paris",
    "structured.py": r"^Capital\(city='.*', continent='\w+'\)",
    "tools.py": r"^get_temperature\('(Paris|Tokyo)'\) = \d+\n.*\w",
}


def test_every_example_is_run():
    assert {path.name for path in EXAMPLES.glob("*.py")} == {*CLIENTS, "offline.py"}


def test_offline(capsys):
    runpy.run_path(str(EXAMPLES / "offline.py"))
    assert "The capital of France is Paris" in capsys.readouterr().out


def test_the_clients_on_the_cluster(tmp_path, capsys):
    folder, port = shutil.copytree(EXAMPLES, tmp_path / "examples", ignore=shutil.ignore_patterns("__*")), free_port()
    for path in folder.iterdir():
        path.write_text(path.read_text().replace("8000", str(port)))
    search_path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    with start([folder / "cluster.sh"], tmp_path, PATH=search_path) as front:
        eventually(lambda: f"at http://127.0.0.1:{port}\n" in front.log())
        front.url = f"http://127.0.0.1:{port}"  # the members announce theirs in the same log
        front.wait_for_workers(2)
        for name, expected in CLIENTS.items():
            runpy.run_path(str(folder / name))["client"].close()
            assert re.search(expected, capsys.readouterr().out, re.DOTALL), name
        eventually(lambda: front.worker("generation")["fetched_tokens"] > 0)
