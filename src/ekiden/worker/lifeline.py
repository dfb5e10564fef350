"""A worker's tie to its launcher: stdin brings the launch, and closes however the launcher ends."""

import os
import sys
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from threading import Thread
from typing import NoReturn

import msgspec

from ekiden.core.messages import Launch
from ekiden.flight.worker_recorder import WorkerRecorder
from ekiden.worker.ranks.processes import STORE_FILE


class Lifeline:
    def __init__(self, recorder: WorkerRecorder) -> None:
        self.launch: Future[Launch] = Future()
        self.last_act: Callable[[], None] = lambda: None  # for when the launcher lets go
        self._recorder = recorder
        Thread(target=self._follow, name="lifeline", daemon=True).start()

    def give_up(self, reason: str) -> NoReturn:
        """From any thread."""
        self._recorder.end(f"it gave up: {reason}")
        with suppress(OSError):
            os.write(2, f"ERROR: the worker is exiting: {reason}\n".encode())  # the loop may hold logging's lock
        self.leave(1)

    def leave(self, status: int) -> NoReturn:
        if self.launch.done():
            folder = Path(self.launch.result().socket_path).parent
            with suppress(OSError):
                for path in folder.iterdir():
                    if path.is_socket() or path.name == STORE_FILE:
                        path.unlink(missing_ok=True)
                folder.rmdir()
        # The system takes back all else at once; an orderly exit would wait for a step or a compiler.
        os._exit(status)

    def _follow(self) -> NoReturn:
        try:
            if line := sys.stdin.buffer.readline():
                self.launch.set_result(msgspec.json.decode(line, type=Launch))
                sys.stdin.buffer.read()
        except msgspec.DecodeError as error:
            print(f"ekiden worker: invalid launch: {error}", file=sys.stderr)
            self._recorder.end("its launch was invalid")
            self.leave(2)
        self.last_act()
        self._recorder.end("its front let it go, or ended")
        self.leave(0)
