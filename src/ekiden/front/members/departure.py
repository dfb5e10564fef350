"""How a member that drains takes leave of the fronts that use its worker.

Each front keeps a request open at the member. The member answers when it starts to drain. The front then sends the
worker nothing new, and hangs up once what it has there is finished. The member's drain waits for that.
"""

import asyncio
import logging
import secrets
from contextlib import suppress

import aiohttp
from aiohttp import web

from ekiden.core.cluster_config import Address
from ekiden.front.front import Front
from ekiden.front.http.admission import ADMISSION
from ekiden.front.members.protocol import WATCH_PATH, Farewell, Question
from ekiden.front.seal import ForgedError, Sealer

logger = logging.getLogger(__name__)

_POLL_SEC = 0.05


async def announce_departure(front: Front, sealer: Sealer, request: web.Request) -> web.StreamResponse:
    """The member's side."""
    question, admission = sealer.open(await request.read(), Question), request.app[ADMISSION]
    response = web.StreamResponse()

    async def announce() -> None:
        await admission.draining.wait()
        with suppress(ConnectionError):
            await response.prepare(request)
            await response.write(sealer.seal(Farewell(question.nonce)) + b"\n")
            await asyncio.Event().wait()  # until the front hangs up, or the member closes

    with admission.hold(0):
        await front.keep(announce())
    return response


async def await_departure(front: Front, sealer: Sealer, address: Address, worker_id: str) -> None:
    """The front's side. If this fails, the member leaves unannounced, and its requests move."""
    question, url = Question(secrets.token_hex(16)), f"http://{address}{WATCH_PATH}"
    body, no_timeout = sealer.seal(question), aiohttp.ClientTimeout()
    with suppress(aiohttp.ClientError, ForgedError, ValueError):
        async with aiohttp.request("POST", url, data=body, timeout=no_timeout, allow_redirects=False) as response:
            farewell = sealer.open((await response.content.readline()).strip(), Farewell)
            if farewell.nonce == question.nonce and (member := front.dispatcher.router.members.get(worker_id)):
                logger.info("member %s is draining", address)
                member.draining = True
                while member.requests:
                    await asyncio.sleep(_POLL_SEC)
