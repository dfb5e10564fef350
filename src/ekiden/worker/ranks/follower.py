"""The loop of a rank other than 0."""

from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue
from threading import Thread
from typing import NoReturn, cast

import numpy as np

from ekiden.flight.format import Kind
from ekiden.flight.worker_recorder import WorkerRecorder
from ekiden.worker.bell import wait_readable
from ekiden.worker.ranks.orders import Line, Logits, ReadEnded, Step
from ekiden.worker.ranks.rank import Rank
from ekiden.worker.ranks.reading import RankReader
from ekiden.worker.ranks.runner import RankRunner


def follow(rank: Rank, line: Line, recorder: WorkerRecorder) -> NoReturn:
    runner, reader = cast(RankRunner, rank.runner), rank.reader
    work: SimpleQueue[Step | Logits | BaseException] = SimpleQueue()
    Thread(target=_listen, args=(line, reader, work), name="orders", daemon=True).start()
    step = 0
    while True:
        recorder.enter(Kind.IDLE)
        match work.get():
            case Step(plan):
                step += 1
                recorder.enter(Kind.FORWARD if runner.ops.asynchronous else Kind.COMPUTE, step)
                runner.follow(plan)
            case Logits(rows):
                recorder.enter(Kind.SAMPLE, step)
                runner.logits(np.array(rows, np.int32))
            case BaseException() as error:
                raise error


def _listen(line: Line, reader: RankReader | None, work: SimpleQueue[Step | Logits | BaseException]) -> None:
    """Pages are read beside the steps, and rank 0 never waits to give an order."""
    reporter = ThreadPoolExecutor(1, "reports")  # a report may wait for rank 0, which may be waiting for us
    try:
        while True:
            ready = wait_readable([line.fileno(), *([reader.copier.fileno()] if reader else [])])
            ended = list(reader.finished()) if reader else []
            if line.fileno() in ready:
                if isinstance(order := line.receive(), Step | Logits):
                    work.put(order)
                elif reader and not isinstance(order, ReadEnded):
                    ended += reader.obey(order)
            for report in ended:
                reporter.submit(line.send, report)
    except BaseException as error:
        work.put(error)
