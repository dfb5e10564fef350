"""The worker process. `ekiden.core.messages` describes how it is started."""

import gc
import logging
import os
import traceback
from typing import NoReturn

import msgspec

from ekiden.core.errors import StartupError, WorkerError
from ekiden.core.messages import Failed, Loading, Ready, StartupReport
from ekiden.flight.worker_recorder import WorkerRecorder
from ekiden.worker.lifeline import Lifeline
from ekiden.worker.ranks import processes
from ekiden.worker.ranks.orders import Line
from ekiden.worker.watchdog import dump_stacks_on_death, start_watchdog


def serve(lifeline: Lifeline, reports_fd: int, recorder: WorkerRecorder) -> None:
    def report(message: StartupReport) -> None:
        if isinstance(message, Loading):
            recorder.stage(message.stage)
        os.write(reports_fd, msgspec.json.encode(message) + b"\n")

    # Imported before the launch arrives, so that torch loads while the front fetches the model.
    recorder.stage("imports")
    from ekiden.worker.ranks.follower import follow
    from ekiden.worker.ranks.rank import Rank
    from ekiden.worker.server import Server
    from ekiden.worker.worker import Worker

    recorder.stage("launch")
    launch = lifeline.launch.result()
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
            try:
                follow(rank, Line(launch.line_fd), recorder)
            except (EOFError, ConnectionResetError):  # the line may close a moment before stdin does
                recorder.end("rank 0 has gone")
                return
        worker = Worker(launch, report, recorder, processes.start_ranks(launch, reports_fd, lifeline.give_up))
        server = Server(worker, launch)
    except StartupError as error:
        recorder.end(f"it could not start: {error}")
        report(Failed(str(error)))
        return
    _settle_down()
    recorder.describe(id=worker.info.id, role=launch.role, device=worker.info.device)
    start_watchdog(recorder, worker.runner.ops.progress, launch.options.watchdog_timeout_sec)
    lifeline.last_act = worker.wait_for_disk
    report(Ready(worker.info.tcp_port))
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
    lifeline = Lifeline(recorder)
    try:
        serve(lifeline, reports_fd, recorder)
    except BrokenPipeError:
        recorder.end("its front has gone")
    except WorkerError as error:
        lifeline.give_up(str(error))
    except BaseException as error:
        # The message goes only to the log, as it may quote tokens.
        recorder.end(f"it raised {type(error).__name__}", "".join(traceback.format_tb(error.__traceback__)))
        traceback.print_exc()
    lifeline.leave(1)


if __name__ == "__main__":
    main()
