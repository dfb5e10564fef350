"""The routes."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from aiohttp import web
from aiohttp.typedefs import Handler

import ekiden
from ekiden.core.errors import RequestError, WorkerError
from ekiden.front.choice import Choice
from ekiden.front.front import Front
from ekiden.front.grammar.screen import is_screened
from ekiden.front.http.access import PAGE_PATH, Access
from ekiden.front.http.admission import ADMISSION, Admission
from ekiden.front.http.api import Api
from ekiden.front.http.delivery import deliver, json_response, running
from ekiden.front.http.errors import describe_error
from ekiden.front.http.metrics import Metrics
from ekiden.front.http.page import Page
from ekiden.front.http.relay import Relay
from ekiden.front.http.replies import Json, Reply
from ekiden.front.params import SamplingParams, Scheduling
from ekiden.front.prepare import Prompt, constrain
from ekiden.front.status import cluster_info

MAX_BODY_BYTES = 8 * 2**20
_INLINE_BODY_BYTES = 8 * 2**10  # tokenizing more than this on the event loop would show in other clients' streams
_SCREENING_THREADS = 4  # of their own, so that slow grammars hold up only other new grammars
_ERROR_HEADERS = ("Allow", "Retry-After", "WWW-Authenticate")


class Routes:
    def __init__(self, front: Front, access: Access, relay: Relay | None) -> None:
        self._front, self._access, self._relay = front, access, relay
        self._admission = Admission(front.options.max_pending_requests)
        self._metrics = Metrics(front, self._admission)
        self._page = Page()
        self._screening = ThreadPoolExecutor(_SCREENING_THREADS)
        self._created = int(time.time())

    def application(self) -> web.Application:
        api = Api(self._front, self._relay)
        app = web.Application(middlewares=[self._answer_errors], client_max_size=MAX_BODY_BYTES)
        app[ADMISSION] = self._admission
        app.on_cleanup.append(self._close)
        app.add_routes(
            [
                web.get(PAGE_PATH, self._status_page),
                web.post("/v1/completions", partial(self._generate, api.completion)),
                web.post("/v1/chat/completions", partial(self._generate, api.chat)),
                web.post("/tokenize", partial(self._convert, api.tokenize)),
                web.post("/detokenize", partial(self._convert, api.detokenize)),
                web.get("/v1/models", self._models),
                web.get("/health", self._health),
                web.get("/health_generate", self._health_generate),
                web.get("/version", self._version),
                web.get("/server_info", self._server_info),
                web.get("/cluster_info", self._cluster_info),
                web.get("/metrics", self._prometheus),
                web.get("/prometheus/metrics", self._prometheus),
            ]
        )
        return app

    async def _close(self, app: web.Application) -> None:
        self._screening.shutdown(cancel_futures=True)

    @web.middleware
    async def _answer_errors(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            self._access.check(request)
            response = await handler(request)
        except Exception as error:
            response = self._error_response(request, error)
        route = "other" if request.match_info.http_exception else request.path
        self._metrics.responses.labels(route, response.status).inc()
        return response

    def _error_response(self, request: web.Request, error: Exception) -> web.Response:
        status, body = describe_error(error)
        # A browser cannot send the key with an address that was typed. The page holds no data, and asks for the key.
        response = (
            self._page.response(status) if (status, request.path) == (401, PAGE_PATH) else json_response(body, status)
        )
        if isinstance(error, web.HTTPException):
            response.headers.update({name: error.headers[name] for name in _ERROR_HEADERS if name in error.headers})
        return response

    async def _status_page(self, request: web.Request) -> web.Response:
        return self._page.response()

    async def _generate(self, parse: Callable[[bytes], Reply], request: web.Request) -> web.StreamResponse:
        self._admission.check_room()
        received_sec = time.monotonic()
        with self._admission.hold(1):
            reply = await _read(request, parse)
            await self._constrain(reply.choices)
            try:
                with self._admission.hold(len(reply.choices) - 1):
                    return await deliver(request, self._front, reply)
            finally:
                self._metrics.observe(reply.choices, received_sec)

    async def _constrain(self, choices: list[Choice]) -> None:
        if (draft := choices[0].draft) and not is_screened(draft, choices[0].submit.cache_salt):
            await asyncio.get_running_loop().run_in_executor(self._screening, constrain, choices)
        else:
            constrain(choices)

    async def _convert(self, parse: Callable[[bytes], Json], request: web.Request) -> web.Response:
        self._admission.check_room()
        with self._admission.hold(1):
            return json_response(await _read(request, parse))

    async def _models(self, request: web.Request) -> web.Response:
        model = {"id": self._front.model.name, "object": "model", "created": self._created, "owned_by": "ekiden"}
        return json_response({"object": "list", "data": [{**model, "max_model_len": self._front.max_seq_len}]})

    async def _health(self, request: web.Request) -> web.Response:
        self._admission.check_open()
        if self._front.failure:
            raise WorkerError(self._front.failure)
        return json_response({"status": "ok"})

    async def _health_generate(self, request: web.Request) -> web.Response:
        self._admission.check_open()
        urgent = Scheduling(priority=1.0, cache_salt="")
        choices = self._front.prepare(Prompt(None, [0]), SamplingParams(max_tokens=1), urgent, streaming=False)
        with running(self._front, choices) as watch:
            await watch.finished()
        return await self._health(request)

    async def _version(self, request: web.Request) -> web.Response:
        return json_response({"version": ekiden.__version__})

    async def _server_info(self, request: web.Request) -> web.Response:
        model = self._front.model
        return json_response(
            {
                "model": model.name,
                "version": ekiden.__version__,
                "spec": model.spec,
                "options": model.options,
                "sampling_defaults": model.sampling_defaults,
            }
        )

    async def _cluster_info(self, request: web.Request) -> web.Response:
        return json_response(cluster_info(self._front, self._admission.draining.is_set()))

    async def _prometheus(self, request: web.Request) -> web.Response:
        return web.Response(body=self._metrics.render(), headers={"Content-Type": "text/plain; version=0.0.4"})


def make_app(front: Front, access: Access, relay: Relay | None = None) -> web.Application:
    return Routes(front, access, relay).application()


async def _read[T](request: web.Request, parse: Callable[[bytes], T]) -> T:
    try:
        raw = await request.read()
    except web.RequestPayloadError as error:
        raise RequestError(f"cannot read the body: {error}") from None
    return parse(raw) if len(raw) <= _INLINE_BODY_BYTES else await asyncio.to_thread(parse, raw)
