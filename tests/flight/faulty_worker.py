"""The real worker, with a fault in the middle of a step whenever a test orders one in the folder that it is given."""

import ctypes
import os
import signal
import sys
import threading
import time
from pathlib import Path

from ekiden.worker.__main__ import main


def hang(runner):
    threading.Event().wait()


def hang_with_the_gil(runner):
    libc, mutex = ctypes.PyDLL(None), ctypes.create_string_buffer(64)
    libc.pthread_mutex_lock(mutex)
    libc.pthread_mutex_lock(mutex)


def segfault(runner):
    ctypes.string_at(8)


def fail(runner):
    raise KeyError(int("987" + "654321"))  # as a token would be: in the message, and not in the source


def freeze(runner):
    os.kill(os.getpid(), signal.SIGSTOP)


def labour(runner):
    """A step that computes for several timeouts."""
    deadline_sec = time.monotonic() + 2.5
    while time.monotonic() < deadline_sec:
        runner.ops.replay(runner._batch)


def install(orders):
    from ekiden.worker.runner.runner import Runner

    sample, steps = Runner.sample, 0

    def faulty_sample(runner):
        nonlocal steps
        steps += 1
        for order in orders.glob("*.order"):
            if runner._plan.ends[0] >= int(order.read_text()):
                order.write_text(str(steps))
                order.rename(order.with_suffix(".struck"))
                globals()[order.stem](runner)
        sample(runner)

    Runner.sample = faulty_sample


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    install(folder)
    while (folder / "hold").exists():
        time.sleep(0.01)
    main()
