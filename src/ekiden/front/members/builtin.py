"""The built-in registry: members announce themselves to their one front."""

import secrets
import time
from collections.abc import Callable

import msgspec
from aiohttp import web
from msgspec import Struct

from ekiden.core.cluster_config import Address, RegistryConfig
from ekiden.front.front import Front
from ekiden.front.http.delivery import json_response
from ekiden.front.members.protocol import INVITE_PATH, REGISTER_PATH, Heartbeat, Invitation, MemberError, post
from ekiden.front.network import host_toward
from ekiden.front.seal import ForgedError, Sealer


class _Ticket(Struct):
    issued_sec: float


class BuiltinRegistry:
    def __init__(self, config: RegistryConfig, sealer: Sealer) -> None:
        self.name = f"registry {config.cluster_uri}"
        self._config, self._sealer = config, sealer

    def own_host(self, wildcard: str) -> str:
        return host_toward(self._config.addresses()[0], wildcard)

    async def announce(self, member: Address) -> float:
        try:
            invitation = msgspec.json.decode(await self._ask(INVITE_PATH, b""), type=Invitation)
        except (msgspec.DecodeError, UnicodeError):
            raise MemberError("it is not an Ekiden server") from None
        heartbeat = Heartbeat(invitation.ticket, self._config.cluster_name, *member)
        await self._ask(REGISTER_PATH, self._sealer.seal(heartbeat))
        return min(invitation.heartbeat_interval_sec, self._config.heartbeat_interval_sec)

    def follow(self, front: Front, app: web.Application, on_heartbeat: Callable[[Address], None]) -> None:
        app.add_routes(_Desk(self._config, self._sealer, on_heartbeat).routes())

    async def _ask(self, path: str, body: bytes) -> bytes:
        no_registry = "it has no registry; its file needs a 'disagg_cluster' section that does not name etcd"
        return await post(str(self._config.addresses()[0]), path, body, self._config.inactive_timeout_sec, no_registry)


class _Desk:
    """A heartbeat must carry a recent ticket, newer than its member's last, so a recorded one revives nothing.

    Tickets hold this process's own clock: machines need not agree on the time, and a stranger can fill no table.
    """

    def __init__(self, config: RegistryConfig, sealer: Sealer, on_heartbeat: Callable[[Address], None]) -> None:
        self._config, self._sealer, self._on_heartbeat = config, sealer, on_heartbeat
        self._tickets = Sealer(secrets.token_bytes(32))
        self._last_issued_sec: dict[Address, float] = {}  # least recently heard first

    def routes(self) -> list[web.RouteDef]:
        return [web.post(INVITE_PATH, self._invite), web.post(REGISTER_PATH, self._register)]

    async def _invite(self, request: web.Request) -> web.Response:
        ticket = self._tickets.seal(_Ticket(time.monotonic())).decode()
        return json_response(Invitation(ticket, self._config.heartbeat_interval_sec))

    async def _register(self, request: web.Request) -> web.Response:
        heartbeat = self._sealer.open(await request.read(), Heartbeat)
        if heartbeat.cluster_name != self._config.cluster_name:
            raise ForgedError(f"this cluster is named {self._config.cluster_name!r}, not {heartbeat.cluster_name!r}")
        address = Address(heartbeat.host, heartbeat.port)
        self._spend(address, self._tickets.open(heartbeat.ticket.encode(), _Ticket).issued_sec)
        self._on_heartbeat(address)
        return json_response({"status": "ok"})

    def _spend(self, address: Address, issued_sec: float) -> None:
        last, oldest_sec = self._last_issued_sec, time.monotonic() - self._config.inactive_timeout_sec
        if issued_sec <= max(oldest_sec, last.get(address, oldest_sec)):
            raise ForgedError("the ticket is used or too old")
        last.pop(address, None)
        last[address] = issued_sec
        while last[first := next(iter(last))] < oldest_sec:
            del last[first]
