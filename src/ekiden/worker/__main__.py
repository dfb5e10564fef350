"""The worker process. `ekiden.core.messages` describes how it is started."""

import gc
import logging
import os
import sys
import traceback
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from threading import Thread
from typing import NoReturn

import msgspec

from ekiden.core.errors import StartupError, WorkerError
from ekiden.core.messages import Failed, Launch, Ready, StartupReport


def follow_launcher(launched: Future[Launch]) -> NoReturn:
    """Take the launch from stdin, then end the process when stdin closes, as it does however the launcher ends."""
    try:
        if line := sys.stdin.buffer.readline():
            launched.set_result(msgspec.json.decode(line, type=Launch))
            sys.stdin.buffer.read()
    except msgspec.DecodeError as error:
        print(f"ekiden worker: invalid launch: {error}", file=sys.stderr)
        leave(launched, 2)
    leave(launched, 0)


def leave(launched: Future[Launch], status: int) -> NoReturn:
    if launched.done():
        folder = Path(launched.result().socket_path).parent
        with suppress(OSError):
            for path in folder.iterdir():
                if path.is_socket():
                    path.unlink()
            folder.rmdir()
    # The system takes back all else at once; an orderly exit would wait for a step or a compiler.
    os._exit(status)


def serve(launched: Future[Launch], reports_fd: int) -> None:
    def report(message: StartupReport) -> None:
        os.write(reports_fd, msgspec.json.encode(message) + b"\n")

    # Imported before the launch arrives, so that torch loads while the front fetches the model.
    from ekiden.worker.server import Server
    from ekiden.worker.worker import Worker

    launch = launched.result()
    logging.basicConfig(format="%(levelname)s: %(message)s")
    logging.getLogger("ekiden").setLevel(launch.log_level)
    try:
        server = Server(Worker(launch, report), launch)
    except StartupError as error:
        report(Failed(str(error)))
        return
    # A full collection would walk all of torch's objects in the middle of a step.
    gc.freeze()
    gc.enable()
    report(Ready())
    server.run()


def main() -> NoReturn:
    gc.disable()
    # Whatever a library prints must not mix with the reports.
    reports_fd = os.dup(1)
    os.dup2(2, 1)
    launched: Future[Launch] = Future()
    Thread(target=follow_launcher, args=(launched,), name="lifeline", daemon=True).start()
    try:
        serve(launched, reports_fd)
    except BrokenPipeError:
        pass  # the launcher has gone
    except WorkerError as error:
        logging.getLogger("ekiden").error("the worker is exiting: %s", error)
    except BaseException:
        traceback.print_exc()
    leave(launched, 1)


if __name__ == "__main__":
    main()
