"""Where a front's own workers run: as its children, or wherever Ray finds room."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from importlib.util import find_spec
from typing import Protocol

from ekiden.core.cluster_config import FleetOptions
from ekiden.core.errors import StartupError
from ekiden.core.messages import Launch, Loading, Peering, Role
from ekiden.front.model import Found
from ekiden.front.placement.local import LocalSite


class Placed(Protocol):
    """One worker, from its start to its end. `WorkerProcess` explains the methods."""

    @property
    def address(self) -> str: ...
    def load(self, launch: Launch) -> None: ...
    async def wait_ready(self, on_progress: Callable[[Loading], None]) -> None: ...
    def when_readable(self, callback: Callable[[], None]) -> AbstractContextManager[None]: ...
    async def kill(self) -> str: ...
    def dismiss(self) -> None: ...
    def close(self) -> None: ...


class Site(Protocol):
    link_key: str | None  # guards the front's links to the workers

    def start(self) -> Placed: ...

    def prepare(self, found: Found) -> list[Launch]:
        """What each worker is to load."""

    def close(self) -> None: ...


def open_site(roles: list[Role], options: FleetOptions, peering: Peering | None) -> Site:
    if options.ray is None:
        return LocalSite(roles, peering)
    if not find_spec("ray"):
        raise StartupError("placement by Ray needs the extra 'ray': pip install '.[ray]' in Ekiden's folder")
    from ekiden.front.placement.on_ray import RaySite

    return RaySite(roles, options.ray, options.rejoin_timeout_sec)
