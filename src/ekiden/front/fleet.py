"""The workers that a front launches, on its own machine or on a Ray cluster, and keeps alive."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager, suppress
from functools import partial
from typing import Self

from ekiden.core.cluster_config import FleetOptions
from ekiden.core.errors import StartupError
from ekiden.core.messages import Loading, Peering, Role
from ekiden.front.front import Front
from ekiden.front.link import Link
from ekiden.front.model import Found, Model
from ekiden.front.placement import Placed, open_site
from ekiden.front.progress import ProgressBar

logger = logging.getLogger(__name__)

HELLO_TIMEOUT_SEC = 30.0
FROZEN_TIMEOUTS = 3  # a worker that was given up has this many times `inactive_timeout_sec` to answer again
FIRST_DELAY_SEC, MAX_DELAY_SEC = 0.5, 30.0
STABLE_SEC = 60.0  # a worker that lived this long is restarted without delay


class Fleet:
    """Started before the model is known, so that the workers' imports run while the front finds the files."""

    def __init__(self, roles: list[Role], options: FleetOptions, peering: Peering | None = None) -> None:
        self._roles, self._options = roles, options
        self._site = open_site(roles, options, peering)
        self._processes: list[Placed] = []
        with ExitStack() as on_failure:
            on_failure.callback(self.close)
            self._processes.extend(self._site.start() for _ in roles)
            on_failure.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def load(self, found: Found) -> None:
        """Tell the workers what to load, without waiting for them."""
        self._orders = self._site.prepare(found)
        for process, order in zip(self._processes, self._orders, strict=True):
            process.load(order)

    @asynccontextmanager
    async def open_front(self, model: Model) -> AsyncIterator[Front]:
        """Opens once every worker has joined."""
        async with Front(model, self._options, self._options.routing(), follow_cache=len(self._roles) > 1) as front:
            await self._wait_ready()
            for index in range(len(self._roles)):
                front.keep(self._supervise(front, index, await self._join(front, index)))
            yield front

    def close(self) -> None:
        with ExitStack() as stack:
            stack.callback(self._site.close)
            for process in self._processes:
                process.dismiss()  # all first, so that they leave together
                stack.callback(process.close)

    async def _wait_ready(self) -> None:
        """The first failure ends the wait."""
        with ProgressBar(delay_sec=0) as bar:
            bar.update("Starting the worker" if len(self._roles) == 1 else "Starting the workers", 0, 1)
            waits = [asyncio.create_task(one.wait_ready(partial(_show, bar))) for one in self._processes]
            try:
                await asyncio.gather(*waits)
            finally:
                for wait in waits:
                    wait.cancel()
                await asyncio.gather(*waits, return_exceptions=True)

    async def _join(self, front: Front, index: int, timeout_sec: float = HELLO_TIMEOUT_SEC) -> Link:
        link = front.connect(self._processes[index].address, self._site.link_key)
        with self._processes[index].when_readable(link.close):
            if not await link.joined(timeout_sec):
                raise StartupError("the worker does not answer")
        return link

    async def _supervise(self, front: Front, index: int, link: Link) -> None:
        name, delay_sec = self._name(index), 0.0
        while True:
            joined_sec = time.monotonic()
            await self._wait_gone(front, index, link)
            logger.error("%s %s; restarting it", name, await self._processes[index].kill())
            if time.monotonic() - joined_sec > STABLE_SEC:
                delay_sec = 0.0
            restarted = None
            while restarted is None:
                await asyncio.sleep(delay_sec)
                delay_sec = min(max(2 * delay_sec, FIRST_DELAY_SEC), MAX_DELAY_SEC)
                restarted = await self._restart(front, index)
            link = restarted

    async def _wait_gone(self, front: Front, index: int, link: Link) -> None:
        """Returns when the worker has exited, or has stayed frozen. One that thaws in time rejoins."""
        with suppress(StartupError):
            while True:
                await link.closed.wait()
                link = await self._join(front, index, FROZEN_TIMEOUTS * self._options.inactive_timeout_sec)
                logger.info("worker %s has rejoined", link.worker_id)

    async def _restart(self, front: Front, index: int) -> Link | None:
        name = self._name(index)
        self._processes[index].close()
        try:
            self._processes[index] = process = self._site.start()
            process.load(self._orders[index])
            await process.wait_ready(lambda loading: None)
            link = await self._join(front, index)
        except (StartupError, OSError) as error:
            await self._processes[index].kill()
            front.report(name, f"cannot restart: {error}")
            if all(self._name(other) in front.problems for other in range(len(self._roles))):
                front.refuse(f"no worker can be restarted: {error}")
            return None
        front.problems.pop(name, None)
        front.refusal = None
        logger.info("%s has restarted as %s", name, link.worker_id)
        return link

    def _name(self, index: int) -> str:
        return f"worker {index + 1} of {len(self._roles)}"


def _show(bar: ProgressBar, loading: Loading) -> None:
    bar.update(f"Loading {loading.stage}", loading.done, loading.total)
