"""What a cluster's front and its members say over HTTP. All that follows goes over ZeroMQ, to the worker itself.

Discovery: the front posts a sealed `Question` to a member, which answers with a sealed `Description`.
Registration: a member fetches an `Invitation` from the front, and posts back a sealed `Heartbeat`.
Departure: the front posts a sealed `Question`, which a member answers with a sealed `Farewell` when it drains.
"""

import aiohttp
from msgspec import Struct

from ekiden.core.config import Options
from ekiden.core.errors import EkidenError
from ekiden.core.messages import Role
from ekiden.core.spec import ModelSpec

DESCRIBE_PATH = "/cluster/describe"
INVITE_PATH = "/cluster/invite"
REGISTER_PATH = "/cluster/register"
WATCH_PATH = "/cluster/watch"


class Question(Struct):
    nonce: str


class Description(Struct, kw_only=True):
    nonce: str  # the question's, so that an old answer is of no use
    role: Role
    host: str | None  # where the worker listens; None for every address of its machine
    port: int
    model: str
    served_model_name: str
    spec: ModelSpec
    options: Options


class Farewell(Struct):
    nonce: str


class Invitation(Struct):
    ticket: str  # good for one heartbeat, and not for long
    heartbeat_interval_sec: float


class Heartbeat(Struct):
    ticket: str
    cluster_name: str
    host: str
    port: int  # of the member's HTTP server


class MemberError(EkidenError):
    """The other side cannot be reached, or does not suit."""


async def post(server: str, path: str, body: bytes, timeout_sec: float, if_missing: str) -> bytes:
    """`server` is host:port. `if_missing` explains a server that does not have the route."""
    timeout = aiohttp.ClientTimeout(total=timeout_sec)
    url = f"http://{server}{path}"
    try:
        async with aiohttp.request("POST", url, data=body, timeout=timeout, allow_redirects=False) as response:
            if response.status == 200:
                return await response.read()
            if response.status == 404:
                raise MemberError(if_missing)
            raise MemberError(f"it refuses: {(await response.json())['error']['message']!r:.200}")
    except TimeoutError:
        raise MemberError("it does not answer") from None
    except aiohttp.ClientConnectionError:
        raise MemberError("it cannot be reached") from None
    except (aiohttp.ClientError, ValueError, LookupError, TypeError):
        raise MemberError("it is not an Ekiden server") from None
