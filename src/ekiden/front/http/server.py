"""The HTTP server's life: from a bound socket and a ready worker to a signal."""

import asyncio
import gc
import logging
import resource
import signal
import socket
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress

import uvloop
from aiohttp import web
from aiohttp.http import HttpProcessingError

from ekiden.front.front import open_front
from ekiden.front.http.routes import Routes
from ekiden.front.model import Model

logger = logging.getLogger(__name__)

_BACKLOG = 4096  # a benchmark opens all its connections at once
_SHUTDOWN_TIMEOUT_SEC = 2.0
_TEXT_THREADS = 2  # tokenizing takes hundreds of bytes a token, so few long bodies may do it at once


@asynccontextmanager
async def serving(listener: socket.socket, model: Model, worker_address: str, model_name: str) -> AsyncIterator[None]:
    async with open_front(model, worker_address) as front:
        app = Routes(front, model_name).application()
        runner = web.AppRunner(app, handler_cancellation=True, access_log=None, shutdown_timeout=_SHUTDOWN_TIMEOUT_SEC)
        await runner.setup()
        try:
            await web.SockSite(runner, listener, backlog=_BACKLOG).start()
            yield
        finally:
            front.close()  # first, so that the clients of live requests are told why they end
            await runner.cleanup()


def _is_our_fault(record: logging.LogRecord) -> bool:
    """A client that sends broken HTTP gets its 400, and needs no traceback in the log."""
    return not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError | web.RequestPayloadError))


def run_server(listener: socket.socket, model: Model, worker_address: str, model_name: str) -> None:
    """Serve until SIGINT or SIGTERM."""

    async def main() -> None:
        loop, stop = asyncio.get_running_loop(), asyncio.Event()
        loop.set_default_executor(ThreadPoolExecutor(_TEXT_THREADS))
        for number in (signal.SIGINT, signal.SIGTERM):
            loop.add_signal_handler(number, stop.set)
        host, port = listener.getsockname()[:2]
        async with serving(listener, model, worker_address, model_name):
            logger.info("serving %s at http://%s:%d", model_name, f"[{host}]" if ":" in host else host, port)
            await stop.wait()
        logger.info("stopped")

    # Each client takes a descriptor, and the usual soft limit of 1,024 is below one full batch.
    with suppress(ValueError, OSError):
        hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    logging.getLogger("aiohttp.server").addFilter(_is_our_fault)
    gc.freeze()  # or every full collection would stall all streams to walk the imported modules
    uvloop.run(main())
