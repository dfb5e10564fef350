"""The threads that run programs. `native/teamwork.py` says how they share the work."""

import ctypes
import threading

import torch

from ekiden.worker.kernels.cpu.library import work_address
from ekiden.worker.kernels.cpu.program import (
    CLOSED,
    CONDITION,
    ENTRY_BYTES,
    MEMBERS,
    MUTEX,
    QUEUES,
    ROWS,
    TEAM_STRIDE,
)

_END = bytes(ENTRY_BYTES)
# Numba's calling convention puts places for a result and an exception before the arguments.
_WORK = ctypes.CFUNCTYPE(ctypes.c_int32, *[ctypes.c_void_p] * 7)


class Program:
    def __init__(self, *entries: bytes) -> None:
        self._words = ctypes.create_string_buffer(b"".join((*entries, _END)))
        self.address = ctypes.addressof(self._words)

    def rewrite(self, *entries: bytes) -> None:
        """Replace the first entries."""
        self._words.raw = b"".join(entries)


class Team:
    """The thread that calls `run` is member 0. Only one may call at a time."""

    def __init__(self, members: int) -> None:
        self.members = members
        self._work, self._unused = _WORK(work_address()), (ctypes.c_int64 * 2)()
        self._words = torch.zeros(QUEUES + members * TEAM_STRIDE, dtype=torch.int64)
        self._words[MEMBERS] = members
        self._address = self._words.data_ptr()
        self.rows = self._words[ROWS].data_ptr()  # where a running program finds their number
        libc = ctypes.CDLL(None)
        libc.pthread_mutex_init(ctypes.c_void_p(self._words[MUTEX].data_ptr()), None)
        libc.pthread_cond_init(ctypes.c_void_p(self._words[CONDITION].data_ptr()), None)
        self._threads = [
            threading.Thread(target=self._serve, args=(member,), name=f"ekiden-cpu-{member}", daemon=True)
            for member in range(1, members)
        ]
        for thread in self._threads:
            thread.start()

    def run(self, program: Program, rows: int, spans: int = 0) -> None:
        self._work(self._unused, self._unused, self._address, 0, program.address, rows, spans)

    def progress(self) -> int:
        """Changes with every task that is claimed: one op of a large model may alone take a minute."""
        return hash(self._words.numpy().tobytes())

    def close(self) -> None:
        self._words[CLOSED] = 1
        # The end of a program wakes the sleepers.
        self.run(Program(), rows=0)
        for thread in self._threads:
            thread.join()

    def _serve(self, member: int) -> None:
        self._work(self._unused, self._unused, self._address, member, 0, 0, 0)
