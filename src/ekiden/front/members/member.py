"""What `--server_role` adds to an ordinary server: it tells a cluster's front where its worker is."""

import asyncio
import socket
from contextlib import suppress
from functools import partial

from aiohttp import web

from ekiden.core.cluster_config import Address, RegistryConfig
from ekiden.core.errors import WorkerError
from ekiden.front.front import Front
from ekiden.front.http.access import Access
from ekiden.front.http.admission import ADMISSION
from ekiden.front.http.relay import Relay
from ekiden.front.http.routes import make_app
from ekiden.front.members.departure import announce_departure
from ekiden.front.members.protocol import DESCRIBE_PATH, WATCH_PATH, Description, MemberError, Question
from ekiden.front.members.registry import make_registry
from ekiden.front.network import is_wildcard
from ekiden.front.seal import make_sealer

RETRY_SEC = 1.0


class Membership:
    _front: Front  # set by `make_app`

    def __init__(self, address: Address, cluster_key: str, registry: RegistryConfig) -> None:
        """`address` is where the HTTP server listens."""
        self._address, self._registry = address, registry
        self._sealer = make_sealer(cluster_key)
        # The name by which others reach it. With a registry, the route to that is a better guide.
        self._host = socket.gethostname() if is_wildcard(address.host) else address.host

    def make_app(self, front: Front, access: Access) -> web.Application:
        self._front = front
        app = make_app(front, access, Relay(front, self._sealer, lambda: self._host))
        app.router.add_post(DESCRIBE_PATH, self._describe)
        app.router.add_post(WATCH_PATH, partial(announce_departure, front, self._sealer))
        if self._registry.cluster_uri:
            front.keep(self._stay_registered())
        return app

    async def _describe(self, request: web.Request) -> web.Response:
        question = self._sealer.open(await request.read(), Question)
        request.app[ADMISSION].check_open()
        if self._front.failure:
            raise WorkerError(self._front.failure)
        model, [worker] = self._front.model, self._front.limits
        description = Description(
            nonce=question.nonce,
            role=worker.role,
            host=None if is_wildcard(self._address.host) else self._address.host,
            port=worker.tcp_port,
            model=model.source,
            served_model_name=model.name,
            spec=model.spec,
            options=model.options,
        )
        return web.Response(body=self._sealer.seal(description))

    async def _stay_registered(self) -> None:
        registry, interval_sec = make_registry(self._registry, self._sealer), self._registry.heartbeat_interval_sec
        while True:
            if is_wildcard(self._address.host):
                with suppress(OSError):
                    self._host = await asyncio.to_thread(registry.own_host, self._address.host)
            try:
                interval_sec = await registry.announce(Address(self._host, self._address.port))
            except MemberError as error:
                self._front.report(registry.name, str(error))
                await asyncio.sleep(min(interval_sec, RETRY_SEC))
            else:
                self._front.resolve(registry.name)
                await asyncio.sleep(interval_sec)
