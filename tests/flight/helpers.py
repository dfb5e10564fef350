import json
import sys
from pathlib import Path

from typer.testing import CliRunner

from ekiden.cli import app
from tests.front.helpers import eventually


def inspect(*arguments):
    return CliRunner().invoke(app, ["inspect", *map(str, arguments)], catch_exceptions=False).stdout


def processes(*arguments):
    return json.loads(inspect("--json", *arguments))["processes"]


def process(root, pid):
    [found] = [one for one in processes(root) if one["header"]["pid"] == pid]
    return found


class Faults:
    """Gives orders to `faulty_worker`."""

    def __init__(self, folder):
        self.folder = folder
        self.command = (sys.executable, "-P", str(Path(__file__).with_name("faulty_worker.py")), str(folder))

    def order(self, fault, position):
        """For the first step that reaches this position."""
        (self.folder / f"{fault}.struck").unlink(missing_ok=True)
        (self.folder / f"{fault}.order").write_text(str(position))

    def struck(self, fault):
        """Waits for it, and returns the number of its step."""
        path = self.folder / f"{fault}.struck"
        eventually(path.exists)
        return int(path.read_text())
