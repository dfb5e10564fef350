"""The status page: one static file, which may run only its own script and speak only to this server."""

import base64
import hashlib
import re
from importlib import resources

from aiohttp import web


class Page:
    def __init__(self) -> None:
        self._html = resources.files(__package__).joinpath("status.html").read_text("utf-8")
        policy = (
            f"default-src 'none'; script-src {self._hash_of('script')}; style-src {self._hash_of('style')}; "
            "connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
            "require-trusted-types-for 'script'"
        )
        self._headers = {"Content-Security-Policy": policy, "Cache-Control": "no-cache"}

    def response(self, status: int = 200) -> web.Response:
        return web.Response(text=self._html, status=status, content_type="text/html", headers=self._headers)

    def _hash_of(self, tag: str) -> str:
        [source] = re.findall(rf"<{tag}>(.*?)</{tag}>", self._html, re.DOTALL)
        return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"
