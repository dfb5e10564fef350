"""The worker process. `ekiden.core.messages` describes how it is started."""

import gc
import logging
import os
import sys
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from threading import Thread
from typing import NoReturn

import msgspec

from ekiden.core.errors import StartupError, WorkerError
from ekiden.core.messages import Failed, Launch, Loading, Ready, StartupReport
from ekiden.flight.worker_recorder import WorkerRecorder
from ekiden.worker.ranks import processes
from ekiden.worker.ranks.orders import Line
from ekiden.worker.watchdog import dump_stacks_on_death, start_watchdog


def follow_launcher(
    launched: Future[Launch], last_acts: list[Callable[[], None]], recorder: WorkerRecorder
) -> NoReturn:
    """Take the launch from stdin, then end the process when stdin closes, as it does however the launcher ends."""
    try:
        if line := sys.stdin.buffer.readline():
            launched.set_result(msgspec.json.decode(line, type=Launch))
            sys.stdin.buffer.read()
    except msgspec.DecodeError as error:
        print(f"ekiden worker: invalid launch: {error}", file=sys.stderr)
        recorder.end("its launch was invalid")
        leave(launched, 2)
    for act in last_acts:
        act()
    recorder.end("its front let it go, or ended")
    leave(launched, 0)


def leave(launched: Future[Launch], status: int) -> NoReturn:
    if launched.done():
        folder = Path(launched.result().socket_path).parent
        with suppress(OSError):
            for path in folder.iterdir():
                if path.is_socket() or path.name == processes.STORE_FILE:
                    path.unlink(missing_ok=True)
            folder.rmdir()
    # The system takes back all else at once; an orderly exit would wait for a step or a compiler.
    os._exit(status)


def serve(
    launched: Future[Launch], last_acts: list[Callable[[], None]], reports_fd: int, recorder: WorkerRecorder
) -> None:
    def report(message: StartupReport) -> None:
        if isinstance(message, Loading):
            recorder.stage(message.stage)
        os.write(reports_fd, msgspec.json.encode(message) + b"\n")

    def give_up(reason: str) -> NoReturn:
        recorder.end(f"it gave up: {reason}")
        os.write(2, f"ERROR: the worker is exiting: {reason}\n".encode())  # the loop may hold logging's lock
        leave(launched, 1)

    # Imported before the launch arrives, so that torch loads while the front fetches the model.
    recorder.stage("imports")
    from ekiden.worker.ranks.follower import follow
    from ekiden.worker.ranks.rank import Rank
    from ekiden.worker.server import Server
    from ekiden.worker.worker import Worker

    recorder.stage("launch")
    launch = launched.result()
    recorder.stage("back end")
    logging.basicConfig(format="%(levelname)s: %(message)s")
    logging.getLogger("ekiden").setLevel(launch.log_level)
    try:
        if launch.rank:
            processes.end_with_parent()
            recorder.describe(rank=launch.rank, role=launch.role)
            rank = Rank(launch, lambda loading: recorder.stage(loading.stage), [])
            os.close(reports_fd)  # the launcher takes the end of the reports for the worker's
            _settle_down()
            recorder.describe(device=str(rank.setup.device))
            follow(rank, Line(launch.line_fd), recorder)
        worker = Worker(launch, report, recorder, processes.start_ranks(launch, reports_fd, give_up))
        server = Server(worker, launch)
    except StartupError as error:
        recorder.end(f"it could not start: {error}")
        report(Failed(str(error)))
        return
    _settle_down()
    recorder.describe(id=worker.info.id, role=launch.role, device=worker.info.device)
    start_watchdog(recorder, worker.runner.ops.progress, launch.options.watchdog_timeout_sec)
    last_acts.append(worker.wait_for_disk)
    report(Ready())
    server.run()


def _settle_down() -> None:
    # A full collection would walk all of torch's objects in the middle of a step.
    gc.freeze()
    gc.enable()


def main() -> NoReturn:
    gc.disable()
    # Whatever a library prints must not mix with the reports.
    reports_fd = os.dup(1)
    os.dup2(2, 1)
    recorder = WorkerRecorder()
    recorder.open()
    dump_stacks_on_death(recorder)
    launched: Future[Launch] = Future()
    last_acts: list[Callable[[], None]] = []
    Thread(target=follow_launcher, args=(launched, last_acts, recorder), name="lifeline", daemon=True).start()
    try:
        serve(launched, last_acts, reports_fd, recorder)
    except BrokenPipeError:
        recorder.end("its front has gone")
    except WorkerError as error:
        recorder.end(f"it gave up: {error}")
        logging.getLogger("ekiden").error("the worker is exiting: %s", error)
    except BaseException as error:
        # The message goes only to the log, as it may quote tokens.
        recorder.end(f"it raised {type(error).__name__}", "".join(traceback.format_tb(error.__traceback__)))
        traceback.print_exc()
    leave(launched, 1)


if __name__ == "__main__":
    main()
