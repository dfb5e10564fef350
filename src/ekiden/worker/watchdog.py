"""Ends a worker that makes no progress, leaving every thread's stack.

A thread looks at the loop several times a timeout. It counts looks and not seconds, so that a freeze or a laptop's
sleep counts as one. A stuck thread that holds the GIL would stop it too, so each look also winds up a `_DeadMansTimer`.
Either way the end is a SIGALRM, on which the interpreter dumps the stacks without the GIL.
"""

import ctypes
import faulthandler
import logging
import math
import os
import signal
import struct
import sys
import time
from collections.abc import Callable
from threading import Thread

from ekiden.flight.format import Kind
from ekiden.flight.worker_recorder import WorkerRecorder

logger = logging.getLogger(__name__)

MIN_LOOKS = 8
# Well within the timer's second stage, so that a healthy process always cancels that.
MAX_LOOK_SEC = 1.0


def dump_stacks_on_death(recorder: WorkerRecorder) -> None:
    """On a crash or on the watchdog's signal. The launcher copies them from the record to the log."""
    fd = sys.stderr.fileno() if recorder.ending_fd is None else recorder.ending_fd
    faulthandler.enable(fd)
    signal.signal(signal.SIGALRM, signal.SIG_DFL)  # the launcher may have had it ignored or blocked
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGALRM, signal.SIGQUIT})
    faulthandler.register(signal.SIGALRM, fd, chain=True)


def start_watchdog(recorder: WorkerRecorder, progress: Callable[[], int], timeout_sec: float) -> None:
    """`progress` changes while a long phase gets on."""
    Thread(target=_watch, args=(recorder, progress, timeout_sec), name="watchdog", daemon=True).start()


def _watch(recorder: WorkerRecorder, progress: Callable[[], int], timeout_sec: float) -> None:
    timer = _DeadMansTimer() if sys.platform == "linux" else None
    looks = max(MIN_LOOKS, math.ceil(timeout_sec / MAX_LOOK_SEC))
    look_sec, last_seen, stalled_looks = timeout_sec / looks, None, 0
    while stalled_looks < looks:
        if timer:
            timer.wind(look_sec + timeout_sec)
        time.sleep(look_sec)
        phase, step, _ = position = recorder.position
        seen = position, progress()
        stalled_looks = stalled_looks + 1 if seen == last_seen and phase is not Kind.IDLE else 0
        last_seen = seen
    where = f"step {step}, phase {phase.name.lower()}" if step else f"phase {phase.name.lower()}"
    recorder.end(f"the watchdog ended it: no progress for {timeout_sec:g} s in {where}")
    # No logging here: the stuck thread may hold its lock, or be stuck on a full pipe.
    os.kill(os.getpid(), signal.SIGALRM)


class _DeadMansTimer:
    """Raises SIGALRM, with no Python involved, unless it is wound up again in time.

    A plain timer, `faulthandler`'s included, also runs out while the process is stopped, and would kill it as it
    continues. So this one has two stages. It sends SIGQUIT, whose handler is C's `alarm`; a handler's argument is the
    signal's number, so SIGALRM follows 3 seconds after the process next runs. A healthy one cancels it by then.
    """

    def __init__(self) -> None:
        self._libc, self._timer = ctypes.CDLL("librt.so.1"), ctypes.c_void_p()
        self._libc.signal(signal.SIGQUIT, self._libc.alarm)
        sigevent = struct.pack("Pi", 0, signal.SIGQUIT).ljust(64, b"\0")
        if self._libc.timer_create(time.CLOCK_MONOTONIC, sigevent, ctypes.byref(self._timer)):
            logger.warning("no timer is available, so the watchdog will miss a hang that holds the GIL")
            self._timer = ctypes.c_void_p(-1)

    def wind(self, timeout_sec: float) -> None:
        itimerspec = struct.pack("4l", 0, 0, *divmod(int(timeout_sec * 10**9), 10**9))
        self._libc.timer_settime(self._timer, 0, itimerspec, None)
        signal.alarm(0)
