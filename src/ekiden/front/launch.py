"""A worker process, from its start to its end."""

import logging
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import IO, Self, cast

import msgspec

from ekiden.core.config import Options
from ekiden.core.errors import StartupError
from ekiden.core.messages import Failed, Launch, Loading, StartupReport
from ekiden.core.spec import ModelSpec
from ekiden.front.progress import ProgressBar

# -P keeps files in the user's working directory from shadowing modules.
WORKER_COMMAND = (sys.executable, "-P", "-m", "ekiden.worker")
EXIT_GRACE_SEC = 3.0
# A Unix socket's whole path must fit 107 bytes on Linux and 103 on macOS.
_MAX_TEMP_PATH_BYTES = 70


class WorkerProcess:
    """Started before the model is known, so that its imports run while the front finds the files."""

    def __init__(self) -> None:
        # In a session of its own Ctrl-C reaches only the front, which decides what ends.
        self._process = subprocess.Popen(
            WORKER_COMMAND, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True
        )
        self._orders = cast(IO[bytes], self._process.stdin)
        self._reports = cast(IO[bytes], self._process.stdout)
        self._socket_folder = ""
        self._ready = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def address(self) -> str:
        return f"ipc://{self._socket_folder}/worker"

    def load(self, folder: Path, spec: ModelSpec, options: Options) -> None:
        """Tell the worker what to load, without waiting for it."""
        short = len(os.fsencode(tempfile.gettempdir())) <= _MAX_TEMP_PATH_BYTES
        self._socket_folder = tempfile.mkdtemp(prefix="ekiden-", dir=None if short else "/tmp")
        log_level = logging.getLogger("ekiden").getEffectiveLevel()
        launch = Launch(str(folder), spec, options, self.address.removeprefix("ipc://"), log_level)
        with suppress(BrokenPipeError):  # `wait_ready` says how it ended
            self._orders.write(msgspec.json.encode(launch) + b"\n")
            self._orders.flush()

    def wait_ready(self) -> None:
        decoder = msgspec.json.Decoder(StartupReport)
        with ProgressBar(delay_sec=0) as bar:
            bar.update("Starting the worker", 0, 1)
            for line in self._reports:
                match decoder.decode(line):
                    case Loading(stage, done, total):
                        bar.update(f"Loading {stage}", done, total)
                    case Failed(message):
                        raise StartupError(message)
                    case _:
                        self._ready = True
                        return
        self._end(EXIT_GRACE_SEC)
        raise StartupError(f"the worker {_describe_exit(self._process.returncode)} while starting")

    def close(self) -> None:
        with suppress(BrokenPipeError):
            self._orders.close()
        try:
            self._end(EXIT_GRACE_SEC if self._ready else 0)
        finally:
            self._reports.close()
            if self._socket_folder:
                shutil.rmtree(self._socket_folder, ignore_errors=True)

    def _end(self, grace_sec: float) -> None:
        try:
            self._process.wait(grace_sec)
        except subprocess.TimeoutExpired:
            os.killpg(self._process.pid, signal.SIGKILL)
            with suppress(subprocess.TimeoutExpired):  # stuck in a driver: nothing more can be done
                self._process.wait(EXIT_GRACE_SEC)


def _describe_exit(code: int) -> str:
    if code == -signal.SIGKILL:
        return "was killed, most likely for lack of memory,"
    return f"ended on signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exited with code {code}"
