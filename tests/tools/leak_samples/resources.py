"""Tests for the leak check to judge. Each passes; those named `leaks` must then fail in teardown."""

import ctypes
import mmap
import os
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import cache
from multiprocessing import resource_tracker, shared_memory

import pytest
import zmq

resource_tracker.ensure_running()
KEPT = []
# It ends with this process, which holds the other end of its input.
LIFELINE = os.pipe()
WAITER = [sys.executable, "-c", "import os; os.read(0, 1)"]


def start_thread():
    threading.Thread(target=threading.Event().wait, name="stray", daemon=True).start()


def start_child():
    KEPT.append(subprocess.Popen(WAITER, stdin=LIFELINE[0]))
    return KEPT[-1]


def start_native_thread():
    libc = ctypes.CDLL(None)
    assert libc.pthread_create(ctypes.byref(ctypes.c_ulong()), None, libc.pause, None) == 0


start_native_pool = cache(start_native_thread)


def test_leaks_a_thread():
    start_thread()


def test_leaks_a_child():
    start_child()


def test_leaks_an_orphan():
    subprocess.run([sys.executable, "-c", f"import subprocess; subprocess.Popen({WAITER})"], stdin=LIFELINE[0])


def test_leaks_a_socket_once():
    if not any(isinstance(one, socket.socket) for one in KEPT):
        KEPT.append(socket.socket())


def test_leaks_a_descriptor():
    os.open(__file__, os.O_RDONLY)


def test_leaks_a_native_thread():
    start_native_thread()


def test_leaks_a_zeromq_socket():
    KEPT.append(zmq.Context().socket(zmq.PAIR))


def test_leaks_a_mapping():
    KEPT.append(mmap.mmap(-1, 4096))


def test_leaks_shared_memory():
    shared_memory.SharedMemory(create=True, size=1).close()


def test_cleans_up():
    with socket.socket(), mmap.mmap(-1, 4096), ThreadPoolExecutor() as pool:
        pool.submit(subprocess.run, ["true"])


def test_drops_garbage():
    cycle = [mmap.mmap(-1, 4096)]
    cycle.append(cycle)


def test_has_a_thread_that_is_ending():
    threading.Thread(target=time.sleep, args=(0.02,)).start()


def test_first_uses_a_native_pool():
    start_native_pool()


def test_first_imports_a_library(tmp_path, monkeypatch):
    (tmp_path / "eager.py").write_text(f"from {__name__} import *\nstart_thread(); start_child(); log = open(__file__)")
    monkeypatch.syspath_prepend(tmp_path)
    __import__("eager")


def test_leaks_beside_an_import():
    start_thread()
    __import__("colorsys")


@pytest.fixture
def tidy():
    with socket.socket() as opened:
        yield opened


def test_has_a_tidy_fixture(tidy):
    pass


@pytest.fixture(scope="class")
def growing():
    with ExitStack() as stack:
        yield stack


@pytest.fixture(scope="class")
def sloppy():
    start_thread()


@pytest.fixture(scope="class")
def sloppy_natively():
    start_native_thread()


class TestAFixtureThatGrows:
    def test_gives_it_a_socket_and_a_thread(self, growing):
        KEPT.append(growing)
        growing.enter_context(socket.socket())
        growing.enter_context(ThreadPoolExecutor()).submit(int)

    def test_finds_the_same_one(self, growing):
        assert growing in KEPT

    def test_leaks_beside_it(self, growing):
        start_thread()


class TestASloppyFixture:
    def test_first(self, sloppy):
        pass

    def test_leaks_as_its_fixture_ends(self, sloppy):
        pass


class TestANativelySloppyFixture:
    def test_first(self, sloppy_natively):
        pass

    def test_leaks_as_another_tests_fixture_ends(self):
        pass
