"""A worker process, from its start to its end."""

import asyncio
import logging
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import IO, cast
from weakref import WeakSet

import msgspec

from ekiden.core.errors import StartupError
from ekiden.core.messages import Failed, Launch, Loading, Ready, StartupReport
from ekiden.flight import runs
from ekiden.flight.reader import last_words

logger = logging.getLogger(__name__)

# -P keeps files in the user's working directory from shadowing modules.
WORKER_COMMAND = (sys.executable, "-P", "-m", "ekiden.worker")
EXIT_GRACE_SEC = 3.0
_EXIT_POLL_SEC = 0.01
# A Unix socket's whole path must fit 107 bytes on Linux and 103 on macOS.
_MAX_TEMP_PATH_BYTES = 70


@cache
def _lifelines() -> WeakSet[IO[bytes]]:
    """The pipes whose closing ends the workers. A forked child lets go of its copies, or they would never close."""
    pipes: WeakSet[IO[bytes]] = WeakSet()

    def let_go() -> None:
        # Replaced instead of closed, so that the child's file objects cannot come to name other files.
        with open(os.devnull, "wb") as nothing:
            for pipe in pipes:
                if not pipe.closed:
                    os.dup2(nothing.fileno(), pipe.fileno(), inheritable=False)

    os.register_at_fork(after_in_child=let_go)
    return pipes


class WorkerProcess:
    def __init__(self) -> None:
        self._run = runs.this_run()
        environment = {**os.environ, runs.RUN_VARIABLE: self._run.name}
        # In a session of its own Ctrl-C reaches only the front, which decides what ends.
        self._process = subprocess.Popen(
            WORKER_COMMAND, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True, env=environment
        )
        self._orders = cast(IO[bytes], self._process.stdin)
        _lifelines().add(self._orders)
        self._reports = cast(IO[bytes], self._process.stdout)
        self._socket_folder = ""
        self._ready, self.tcp_port = False, 0

    @property
    def address(self) -> str:
        return f"ipc://{self._socket_folder}/worker"

    def load(self, launch: Launch) -> None:
        """Tell the worker what to load, without waiting for it. The socket's path is filled in here."""
        short = len(os.fsencode(tempfile.gettempdir())) <= _MAX_TEMP_PATH_BYTES
        self._socket_folder = tempfile.mkdtemp(prefix="ekiden-", dir=None if short else "/tmp")
        launch = msgspec.structs.replace(launch, socket_path=self.address.removeprefix("ipc://"))
        with suppress(BrokenPipeError):  # `wait_ready` says how it ended
            self._orders.write(msgspec.json.encode(launch) + b"\n")
            self._orders.flush()

    async def wait_ready(self, on_progress: Callable[[Loading], None]) -> None:
        unread = b""
        while chunk := await self._read_reports():
            *lines, unread = (unread + chunk).split(b"\n")
            for line in lines:
                match msgspec.json.decode(line, type=StartupReport):
                    case Loading() as loading:
                        on_progress(loading)
                    case Failed(message):
                        raise StartupError(message)
                    case Ready(tcp_port):
                        self._ready, self.tcp_port = True, tcp_port
                        return
        raise StartupError(f"the worker {await self.kill()} while starting")

    @contextmanager
    def when_readable(self, callback: Callable[[], object]) -> Iterator[None]:
        """Watch its reports. A worker that is ready sends no more, so then the callback means that it has ended."""
        loop = asyncio.get_running_loop()
        loop.add_reader(self._reports.fileno(), callback)
        try:
            yield
        finally:
            loop.remove_reader(self._reports.fileno())

    async def kill(self) -> str:
        """Make sure that it is gone, and say how it ended."""
        hint = f"(see `ekiden inspect {self._run}`)"
        if (code := await self._wait_exit(EXIT_GRACE_SEC)) is not None:
            if code < 0 and (words := last_words(self._run, self._process.pid)):
                logger.error("worker process %d: %s", self._process.pid, words)
            return f"{_describe_exit(code)} {hint}"
        os.killpg(self._process.pid, signal.SIGKILL)
        await self._wait_exit(EXIT_GRACE_SEC)
        return f"stopped answering and was killed {hint}"

    def dismiss(self) -> None:
        """Ask the worker to exit."""
        with suppress(BrokenPipeError):
            self._orders.close()

    def close(self) -> None:
        self.dismiss()
        try:
            self._process.wait(EXIT_GRACE_SEC if self._ready else 0)
        except subprocess.TimeoutExpired:
            os.killpg(self._process.pid, signal.SIGKILL)
            with suppress(subprocess.TimeoutExpired):  # stuck in a driver: nothing more can be done
                self._process.wait(EXIT_GRACE_SEC)
        finally:
            self._reports.close()
            if self._socket_folder:
                shutil.rmtree(self._socket_folder, ignore_errors=True)

    async def _read_reports(self) -> bytes:
        readable = asyncio.Event()
        with self.when_readable(readable.set):
            await readable.wait()
        return os.read(self._reports.fileno(), 2**16)

    async def _wait_exit(self, timeout_sec: float) -> int | None:
        for _ in range(int(timeout_sec / _EXIT_POLL_SEC)):
            if self._process.poll() is not None:
                break
            await asyncio.sleep(_EXIT_POLL_SEC)
        return self._process.poll()


def _describe_exit(code: int) -> str:
    if code == -signal.SIGKILL:
        return "was killed, by a user or for lack of memory"
    if code == -signal.SIGALRM:
        return "made no progress for watchdog_timeout_sec and was ended"
    return f"ended on signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exited with code {code}"
