"""The front of `ekiden disaggregated`: it keeps a link to the worker of every member that is listed or registered."""

import asyncio
import logging
import math
import secrets
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import msgspec
from aiohttp import web

from ekiden.core.cluster_config import Address, Cluster
from ekiden.core.config import parse_options
from ekiden.core.errors import EkidenError, StartupError
from ekiden.core.messages import Role
from ekiden.front.front import Front
from ekiden.front.http.access import Access
from ekiden.front.http.routes import make_app
from ekiden.front.link import Link
from ekiden.front.members.departure import await_departure
from ekiden.front.members.protocol import DESCRIBE_PATH, Description, MemberError, Question, post
from ekiden.front.members.registry import make_registry
from ekiden.front.model import Model, load_model
from ekiden.front.seal import make_sealer
from ekiden.front.status import has_minimal_instances

logger = logging.getLogger(__name__)

RETRY_SEC = 0.5


class Roster:
    """Only a link says whether a worker is alive. A registration that expires ends the dialling, and evicts no one."""

    _front: Front  # set by `open_front`

    def __init__(self, cluster: Cluster, cluster_key: str) -> None:
        self._cluster, self._key, self._sealer = cluster, cluster_key, make_sealer(cluster_key)
        self._timeout_sec = cluster.front.inactive_timeout_sec
        self._wanted_until_sec: dict[Address, float] = {}
        self._loading = asyncio.Lock()

    @asynccontextmanager
    async def open_front(self) -> AsyncIterator[Front]:
        cluster, options = self._cluster, self._cluster.front
        model = await self._load(options.model, options.served_model_name, {}) if options.model else None
        async with Front(model, options, cluster.routing(), follow_cache=True) as self._front:
            self._front.minimal_instances = cluster.minimal_instances()
            if cluster.registry:
                self._front.refusal = "fewer members than 'minimal_instances' have joined so far"
            for address, role in cluster.listed_roles().items():
                self._want(address, math.inf, role)
            yield self._front

    def make_app(self, front: Front, access: Access) -> web.Application:
        app = make_app(front, access)
        if self._cluster.registry:
            make_registry(self._cluster.registry, self._sealer).follow(front, app, self._on_heartbeat)
        return app

    def _on_heartbeat(self, address: Address) -> None:
        self._want(address, time.monotonic() + self._timeout_sec, None)

    def _want(self, address: Address, until_sec: float, role: Role | None) -> None:
        if address not in self._wanted_until_sec:
            self._front.keep(self._follow(address, role))
        self._wanted_until_sec[address] = max(until_sec, self._wanted_until_sec.get(address, until_sec))

    async def _follow(self, address: Address, role: Role | None) -> None:
        front, name = self._front, f"member {address}"
        while time.monotonic() < self._wanted_until_sec[address]:
            try:
                link = await self._dial(address, role)
            except EkidenError as error:
                front.report(name, str(error))
                await asyncio.sleep(RETRY_SEC)
                continue
            logger.info("%s has joined with worker %s", name, link.worker_id)
            front.problems.pop(name, None)
            if has_minimal_instances(front):
                front.refusal = None
            departure = front.keep(await_departure(front, self._sealer, address, link.worker_id))
            await link.closed.wait()
            departure.cancel()
        logger.info("%s has left", name)
        front.problems.pop(name, None)
        del self._wanted_until_sec[address]

    async def _dial(self, address: Address, role: Role | None) -> Link:
        question = Question(secrets.token_hex(16))
        not_one = "it is not a member; start it with --server_role"
        answer = await post(str(address), DESCRIBE_PATH, self._sealer.seal(question), self._timeout_sec, not_one)
        member = self._sealer.open(answer, Description)
        if member.nonce != question.nonce:
            raise MemberError("it answers with a recording")
        if role and member.role not in (role, "both"):
            section = "both sections" if role == "both" else f"{role}_servers"
            raise MemberError(f"it is listed under {section}, but its role is {member.role}")
        if member.spec != (await self._model(member)).spec:
            raise MemberError(f"its model {member.model!r} has another shape than {self._front.model.source!r}")
        worker = Address(member.host or address.host, member.port)
        link = self._front.connect(f"tcp://{worker}", self._key)
        link.role = role
        if not await link.joined(self._timeout_sec):
            raise MemberError(f"its worker at {worker} does not answer, or has joined under another address")
        return link

    async def _model(self, member: Description) -> Model:
        async with self._loading:
            if self._front.known_model is None:
                name = self._cluster.front.served_model_name or member.served_model_name
                try:
                    self._front.known_model = await self._load(member.model, name, msgspec.to_builtins(member.options))
                except StartupError as error:
                    raise MemberError(
                        f"its tokenizer cannot be loaded here; set 'model' in the file: {error}"
                    ) from None
        return self._front.model

    async def _load(self, source: str, served_name: str | None, defaults: dict[str, object]) -> Model:
        options = parse_options(defaults | self._cluster.worker_values)
        model = await asyncio.to_thread(load_model, source, options, None, served_name)
        if model.tokenizer:
            await asyncio.to_thread(model.tokenizer.template.warm_up)
        return model
