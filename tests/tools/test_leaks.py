"""The leak-check plugin, loaded by another pytest that runs the files in `leak_samples`."""

import os
import re
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

pytest_plugins = ["pytester"]
pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")]

SAMPLES = Path(__file__).with_name("leak_samples")
PLUGIN = ("-p", "ekiden.tools.leaks.plugin")
COMPLAINTS = {
    "test_leaks_a_thread": r"leaked thread 'stray'\s+started at:.*in test_leaks_a_thread.*in start_thread",
    "test_leaks_a_child": r"leaked process \d+ \(.*os.read.*started at:.*in start_child",
    "test_leaks_an_orphan": r"leaked process \d+ \(.*os.read",
    "test_leaks_a_socket_once": r"leaked descriptor \d+ \(socket:",
    "test_leaks_a_descriptor": r"leaked descriptor \d+ \(.*test_resources.py",
    "test_leaks_a_native_thread": r"leaked native thread",
    "test_leaks_a_zeromq_socket": r"leaked native thread \d+ \(ZMQ",
    "test_leaks_a_mapping": r"leaked shared mapping",
    "test_leaks_shared_memory": r"leaked shared memory /dev/shm/.*in test_leaks_shared_memory",
    "test_leaks_beside_an_import": r"test_leaks_beside_an_import leaked thread",
    "test_leaks_beside_it": r"test_leaks_beside_it leaked thread",
    "test_leaks_as_its_fixture_ends": r"^the class fixture 'sloppy' leaked thread.*in sloppy",
    "test_leaks_as_another_tests_fixture_ends": r"^the class fixture 'sloppy_natively' leaked native thread",
}


@pytest.fixture
def run(pytester, monkeypatch):
    """Gives the result, and the text of each error by the name of its test."""
    root = SAMPLES.parents[2]
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(root), str(root / "src")]), prepend=os.pathsep)
    pytester.makeconftest("from ekiden.tools.leaks import ledger; ledger.GRACE_SEC = 0.25")

    def run(sample, *flags):
        pytester.makepyfile(**{f"test_{sample}": (SAMPLES / f"{sample}.py").read_text()})
        result = pytester.runpytest_subprocess("--junitxml=report.xml", *flags)
        cases = ElementTree.parse(pytester.path / "report.xml").iter("testcase")
        return result, {case.get("name"): error.text for case in cases for error in case.iter("error")}

    return run


@pytest.mark.parametrize("flags", [(), ("-n", "1")], ids=["alone", "xdist"])
def test_every_leak_is_caught_and_located_and_nothing_else(run, flags):
    if flags:
        pytest.importorskip("xdist")
    result, errors = run("resources", *PLUGIN, *flags)
    result.assert_outcomes(passed=23, errors=len(COMPLAINTS))
    for name, pattern in COMPLAINTS.items():
        assert re.search(pattern, errors[name], re.DOTALL), errors[name]


def test_it_is_off_unless_asked_for(run):
    run("resources", "-k", "test_leaks_a_thread")[0].assert_outcomes(passed=1)


def test_an_engine_is_shared_until_it_differs_or_fails(run):
    run("engines", *PLUGIN)[0].assert_outcomes(passed=6)
