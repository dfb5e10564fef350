"""Membership in etcd, which several fronts can share. It speaks to the JSON gateway that every etcd 3.4 or later has.

A member writes one sealed entry under a lease, and from then on only renews the lease, so etcd's history does not grow.
Fronts read the cluster's prefix again and again. Unlike a watch, that has no state for a restart of etcd to spoil.
"""

import asyncio
import math
import socket
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any
from urllib.parse import quote

import aiohttp
import msgspec
from aiohttp import web
from msgspec import Struct

from ekiden.core.cluster_config import Address, RegistryConfig
from ekiden.front.front import Front
from ekiden.front.members.protocol import MemberError
from ekiden.front.network import host_toward, is_loopback
from ekiden.front.seal import ForgedError, Sealer

POLL_SEC = 1.0


class Entry(Struct):
    cluster_name: str
    host: str
    port: int  # of the member's HTTP server


# etcd's replies. It writes bytes in base64, as msgspec does, and 64-bit numbers as text. It leaves out what is empty.
class _Lease(Struct):
    ID: str


class _Pair(Struct):
    value: bytes = b""
    lease: str = ""


class _Reply(Struct):
    header: dict[str, Any]
    kvs: list[_Pair] = []


class _Renewal(Struct):
    result: _Lease


class EtcdRegistry:
    def __init__(self, config: RegistryConfig, sealer: Sealer) -> None:
        self.name = f"registry {config.cluster_uri}"
        self._config, self._sealer = config, sealer
        self._servers = deque(config.addresses())  # the first is in use
        self._folder = f"/ekiden/{quote(config.cluster_name, safe='')}/members".encode()

    def own_host(self, wildcard: str) -> str:
        host = host_toward(self._servers[0], wildcard)
        return socket.gethostname() if is_loopback(host) else host  # etcd is on this machine, but fronts may not be

    async def announce(self, member: Address) -> float:
        """It goes by what etcd holds, so an entry that expired, was lost or was overwritten is written again."""
        key = self._folder + f"/{member}".encode()
        value = self._sealer.seal(Entry(self._config.cluster_name, *member))
        match (await self._call("kv/range", _Reply, key=key)).kvs:
            case [held] if held.value == value and held.lease:
                await self._call("lease/keepalive", _Renewal, ID=held.lease)
            case _:
                lease = await self._call("lease/grant", _Lease, TTL=math.ceil(self._config.inactive_timeout_sec))
                await self._call("kv/put", _Reply, key=key, value=value, lease=lease.ID)
        return self._config.heartbeat_interval_sec

    def follow(self, front: Front, app: web.Application, on_heartbeat: Callable[[Address], None]) -> None:
        # The last list holds while etcd is silent, so that a member whose link breaks meanwhile is dialled again.
        members: list[Address] = []
        interval_sec = min(POLL_SEC, self._config.heartbeat_interval_sec)

        async def repeat() -> None:
            while True:
                for member in members:
                    on_heartbeat(member)
                await asyncio.sleep(interval_sec)

        async def read() -> None:
            nonlocal members
            while True:
                try:
                    members, strangers = await self._list()
                except MemberError as error:
                    front.report(self.name, str(error))
                else:
                    if strangers:
                        front.report(self.name, "it has entries that are not signed with this cluster's key")
                    else:
                        front.resolve(self.name)
                await asyncio.sleep(interval_sec)

        front.keep(read())
        front.keep(repeat())

    async def _list(self) -> tuple[list[Address], int]:
        """The members, and how many other entries there are."""
        # "0" is the byte after "/".
        pairs = (await self._call("kv/range", _Reply, key=self._folder + b"/", range_end=self._folder + b"0")).kvs
        members = []
        for pair in pairs:
            with suppress(ForgedError):
                entry = self._sealer.open(pair.value, Entry)
                if entry.cluster_name == self._config.cluster_name:
                    members.append(Address(entry.host, entry.port))
        return members, len(pairs) - len(members)

    async def _call[S: Struct](self, method: str, shape: type[S], **fields: object) -> S:
        """Asks each of etcd's servers in turn, until one answers."""
        problems = []
        for _ in range(len(self._servers)):
            try:
                return await self._ask(self._servers[0], method, shape, msgspec.json.encode(fields))
            except MemberError as error:
                problems.append(f"etcd at {self._servers[0]} {error}")
                self._servers.rotate(-1)
        raise MemberError("; ".join(problems))

    async def _ask[S: Struct](self, server: Address, method: str, shape: type[S], body: bytes) -> S:
        # Half of what a lease has left at a heartbeat, so that the next server can still save it.
        timeout = aiohttp.ClientTimeout((self._config.inactive_timeout_sec - self._config.heartbeat_interval_sec) / 2)
        url = f"http://{server}/v3/{method}"
        try:
            async with aiohttp.request("POST", url, data=body, timeout=timeout, allow_redirects=False) as response:
                reply = msgspec.json.decode(await response.read())
            if "error" in reply or response.status != 200:
                # A stream, such as that of renewals, has its error inside a reply that began well.
                raise MemberError(f"refuses: {(reply['error'] if response.ok else reply)['message']!r:.200}")
            return msgspec.convert(reply, shape)
        except TimeoutError:
            raise MemberError("does not answer") from None
        except aiohttp.ClientConnectionError:
            raise MemberError("cannot be reached") from None
        except (aiohttp.ClientError, msgspec.DecodeError, ValueError, LookupError, TypeError):
            raise MemberError("does not answer as etcd 3.4 or later does on a client port without TLS") from None
