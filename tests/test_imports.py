"""Importing starts no thread."""

import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow

# One process serves for all modules: a thread that any of them would start is there right after its import.
SCRIPT = """
import importlib, pkgutil, threading
import psutil

def threads():
    return threading.active_count(), psutil.Process().num_threads()

import ekiden
for module in pkgutil.walk_packages(ekiden.__path__, "ekiden."):
    if module.name != "ekiden.__main__":  # which runs the command
        try:
            importlib.import_module(module.name)
        except ModuleNotFoundError as error:
            assert error.name in ("triton", "cuda"), error  # these come with a CUDA build of torch
        assert threads() == (1, 1), f"importing {module.name} left (Python, all) threads = {threads()}"
        print(module.name)
"""


def run(script, **environment):
    result = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, env=os.environ | environment
    )
    assert result.returncode == 0, result.stderr
    return result.stdout.split()


def test_no_module_starts_a_thread():
    """numpy's OpenBLAS starts its pool when it is loaded, unless it is told to use one thread."""
    imported = run(SCRIPT, OPENBLAS_NUM_THREADS="1")
    assert {"ekiden.front.llm", "ekiden.worker.server", "ekiden.worker.kernels.cpu.backend"} < set(imported)


def test_the_api_and_the_commands_start_not_even_that_pool():
    assert run("from ekiden import *; import ekiden.cli, psutil; print(psutil.Process().num_threads())") == ["1"]
