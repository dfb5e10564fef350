"""Who may use the server: whoever has the API key or, if there is none, anyone but another site's web page."""

import hashlib
import hmac
import socket
from collections.abc import Iterable
from ipaddress import ip_address

from aiohttp import web

PAGE_PATH = "/"
_CLUSTER_PATHS = "/cluster/"  # the cluster key guards these


class Access:
    def __init__(self, api_key: str | None, on_loopback: bool, allowed_hosts: Iterable[str]) -> None:
        self._key_digest = None if api_key is None else _digest(api_key)
        self._on_loopback = on_loopback
        self._allowed_hosts = set(map(_host_name, allowed_hosts))
        self._own_names = {"localhost", socket.gethostname().lower(), *self._allowed_hosts}

    def check(self, request: web.Request) -> None:
        if request.path.startswith(_CLUSTER_PATHS):
            return
        if self._key_digest is None:
            self._check_host(request)
            self._check_origin(request)
        elif request.path != "/health":
            scheme, _, key = request.headers.get("Authorization", "").partition(" ")
            if not (hmac.compare_digest(_digest(key.strip()), self._key_digest) and scheme.lower() == "bearer"):
                problem = "this server needs its API key, in the header 'Authorization: Bearer KEY'"
                raise web.HTTPUnauthorized(text=problem, headers={"WWW-Authenticate": "Bearer"})

    def _check_host(self, request: web.Request) -> None:
        """A site can point its own name at 127.0.0.1, and its pages then count as ours. An address cannot be moved."""
        name = _host_name(request.headers.get("Host", "localhost"))
        if self._on_loopback and not (name in self._own_names or name.endswith(".localhost") or _is_address(name)):
            remedy = "start it with --api-key, or add that name with --allowed_host"
            raise web.HTTPForbidden(text=f"this server does not answer to the name {name!r:.100}; {remedy}")

    def _check_origin(self, request: web.Request) -> None:
        """Only browsers send these headers, and a page cannot forge them."""
        site, origin = request.headers.get("Sec-Fetch-Site"), request.headers.get("Origin")
        if site:
            ours = site in ("same-origin", "none") or request.path == PAGE_PATH  # anyone may link to the page
        elif origin:
            authority = origin.partition("://")[2]
            ours = authority == request.headers.get("Host") or _host_name(authority) in self._allowed_hosts
        else:
            ours = True
        if not ours:
            raise web.HTTPForbidden(text="this server takes no requests from other sites' pages")


def _digest(key: str) -> bytes:
    """Digests are of one length, so comparing them does not give away the key's."""
    return hashlib.sha256(key.encode(errors="replace")).digest()


def _host_name(authority: str) -> str:
    name = authority[1:].partition("]")[0] if authority.startswith("[") else authority.partition(":")[0]
    return name.lower().removesuffix(".")


def _is_address(name: str) -> bool:
    try:
        ip_address(name)
    except ValueError:
        return False
    return True
