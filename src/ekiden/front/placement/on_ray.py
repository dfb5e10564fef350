"""Workers on a Ray cluster. Ray finds room for each, and ends it with this process; the fleet does all else."""

import asyncio
import logging
import os
import secrets
import signal
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import ray
from msgspec import structs
from ray.exceptions import RayError, RayTaskError

from ekiden.core.cluster_config import parse_address
from ekiden.core.errors import StartupError
from ekiden.core.messages import Launch, Loading, Role
from ekiden.core.ranks.split import Split
from ekiden.front.launch import EXIT_GRACE_SEC
from ekiden.front.model import Found
from ekiden.front.placement.keeper import Keeper

CONNECT_TIMEOUT_SEC = 10.0
_STOP_TIMEOUT_SEC = 3 * EXIT_GRACE_SEC
# Ray's SIGKILL would come before the worker has noticed its keeper's end, and has removed its sockets.
_RUNTIME = {"env_vars": {"RAY_kill_child_processes_on_worker_exit": "false"}}


class RaySite:
    def __init__(self, roles: list[Role], address: str, patience_sec: float) -> None:
        self._roles, self.patience_sec = roles, patience_sec
        self.link_key: str | None = secrets.token_hex(32)
        self.needs: dict[str, int] = {}  # of each worker
        self._connected_here = not ray.is_initialized()  # a program that uses Ray itself keeps its connection
        if self._connected_here:
            _connect(address)
        self.keepers = ray.remote(Keeper)

    def start(self) -> "RayWorker":
        return RayWorker(self)

    def prepare(self, found: Found) -> list[Launch]:
        options = structs.replace(found.options, revision=found.files.revision)  # every node gets the same commit
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]  # type: ignore[no-untyped-call]
        ranks = Split.of(options).ranks
        if options.kernels == "cpu" or (options.device == "auto" and not any(node.get("GPU") for node in nodes)):
            options = structs.replace(options, device="cpu")
        if options.device != "cpu":
            self.needs = {"num_gpus": ranks, "num_cpus": 0}
        elif options.cpu_threads:
            self.needs = {"num_cpus": ranks * options.cpu_threads}
        else:
            self.needs = {"num_cpus": most_cpus_each([int(node.get("CPU", 0)) for node in nodes], len(self._roles))}
        level = logging.getLogger("ekiden").getEffectiveLevel()
        return [Launch(found.files.source, found.spec, options, "", level, role) for role in self._roles]

    def close(self) -> None:
        if self._connected_here:
            self._connected_here = False
            ray.shutdown()


class RayWorker:
    """The front's end of a `Keeper`."""

    def __init__(self, site: RaySite) -> None:
        self.address = ""
        self._site, self._host = site, ""
        self._actor: Any = None
        self._closing: Any = None

    @property
    def _keeper(self) -> Any:
        """None once Ray is shut down, as at the interpreter's exit: any call would then start a new Ray."""
        return self._actor if ray.is_initialized() else None

    def load(self, launch: Launch) -> None:
        if not ray.is_initialized():
            raise StartupError("this process has left its Ray cluster")
        site = self._site
        self._actor = site.keepers.options(**site.needs, scheduling_strategy="SPREAD", runtime_env=_RUNTIME).remote()
        self._placing = self._keeper.host.remote()
        self._loading = self._keeper.load.remote(launch, site.link_key)

    async def wait_ready(self, on_progress: Callable[[Loading], None]) -> None:
        try:
            self._host = await asyncio.wait_for(self._placing, self._site.patience_sec)
            self.address = await self._loading
        except TimeoutError:
            needs = " and ".join(f"{name}={count}" for name, count in self._site.needs.items() if count)
            waited = f"{self._site.patience_sec:g} s (rejoin_timeout_sec)"
            raise StartupError(f"Ray found no node with {needs} free for a worker within {waited}") from None
        except RayError as error:
            cause = error.cause if isinstance(error, RayTaskError) else error
            raise StartupError(f"on {self._host or 'a Ray node'}: {cause}") from None

    @contextmanager
    def when_readable(self, callback: Callable[[], None]) -> Iterator[None]:
        async def watch() -> None:
            with suppress(RayError):  # its keeper or its node has gone
                if self._keeper:
                    await self._keeper.watch.remote()
            callback()

        watching = asyncio.create_task(watch())
        try:
            yield
        finally:
            watching.cancel()

    async def kill(self) -> str:
        ending = "was lost with its Ray actor"
        if self._keeper and self._host:
            with suppress(RayError, TimeoutError):
                ending = await asyncio.wait_for(self._keeper.kill.remote(), _STOP_TIMEOUT_SEC)
        self._release()
        return f"on {self._host} {ending}"

    def dismiss(self) -> None:
        if self._keeper and self._host and not self._closing:
            self._closing = self._keeper.close.remote()

    def close(self) -> None:
        self.dismiss()
        if self._keeper and self._closing:
            ray.wait([self._closing], timeout=_STOP_TIMEOUT_SEC)
        self._release()

    def _release(self) -> None:
        keeper, self._actor = self._keeper, None
        if keeper:
            ray.kill(keeper)


def most_cpus_each(nodes: list[int], workers: int) -> int:
    """The largest equal share with which all the workers fit on nodes with so many CPUs."""
    fits = (each for each in range(max(nodes), 0, -1) if sum(cpus // each for cpus in nodes) >= workers)
    return next(fits, 1)


def _connect(address: str) -> None:
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    on_sigterm = signal.getsignal(signal.SIGTERM)
    try:
        if address != "auto":  # Ray itself would go on trying for minutes
            socket.create_connection(parse_address(address), CONNECT_TIMEOUT_SEC).close()
        ray.init(address, logging_level=logging.ERROR)
    except (OSError, RuntimeError, ValueError) as error:
        advice = "run this on a machine where `ray start` has run"
        raise StartupError(f"cannot join the Ray cluster {address!r}; {advice}: {error}") from None
    finally:
        if on_sigterm is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, on_sigterm)  # Ray has put its own in
