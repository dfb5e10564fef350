"""Where members announce themselves: at their front, or in etcd."""

from collections.abc import Callable
from typing import Protocol

from aiohttp import web

from ekiden.core.cluster_config import Address, RegistryConfig
from ekiden.front.front import Front
from ekiden.front.members.builtin import BuiltinRegistry
from ekiden.front.members.etcd import EtcdRegistry
from ekiden.front.seal import Sealer


class Registry(Protocol):
    """It only tells a front whom to dial. Whether a worker lives is for the link to say."""

    name: str  # in the log and in `problems`

    def own_host(self, wildcard: str) -> str:
        """The host under which a member that listens on every address should be known. It may block."""

    async def announce(self, member: Address) -> float:
        """A member's heartbeat. Returns the seconds until the next one, or raises `MemberError`."""

    def follow(self, front: Front, app: web.Application, on_heartbeat: Callable[[Address], None]) -> None:
        """Until the front closes, name each registered member again and again."""


def make_registry(config: RegistryConfig, sealer: Sealer) -> Registry:
    return EtcdRegistry(config, sealer) if config.in_etcd else BuiltinRegistry(config, sealer)
