"""Starting the other ranks, and making all of a worker's processes end together."""

import ctypes
import signal
import socket
import subprocess
import sys
from collections.abc import Callable
from threading import Thread
from typing import NoReturn

import msgspec
from msgspec import structs

from ekiden.core.messages import Launch
from ekiden.core.ranks.split import Split
from ekiden.worker.ranks.orders import Line

STORE_FILE = "ranks"  # where they meet, in the folder of the worker's socket
_PR_SET_PDEATHSIG = 1


def start_ranks(launch: Launch, reports_fd: int, give_up: Callable[[str], NoReturn]) -> list[Line]:
    """Each is started as a worker is. One that cannot start tells the launcher itself."""
    lines = []
    for rank in range(1, Split.of(launch.options).ranks):
        ours, theirs = socket.socketpair()
        with theirs:
            command = [sys.executable, "-P", "-m", "ekiden.worker"]
            process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=reports_fd, pass_fds=[theirs.fileno()])
            order = msgspec.json.encode(structs.replace(launch, rank=rank, line_fd=theirs.fileno()))
        lines.append(Line(ours.detach()))
        Thread(target=_watch, args=(process, order, rank, give_up), name=f"rank-{rank}", daemon=True).start()
    return lines


def end_with_parent() -> None:
    """The end of stdin does the same, but not for a process that is stopped."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def _watch(process: subprocess.Popen[bytes], order: bytes, rank: int, give_up: Callable[[str], NoReturn]) -> None:
    """A thread of its own, since the loop may be waiting for that very rank."""
    assert process.stdin
    try:
        process.stdin.write(order + b"\n")
        process.stdin.flush()
    finally:
        code = process.wait()
        give_up(f"rank {rank} " + (f"ended on signal {-code}" if code < 0 else f"exited with {code}"))
