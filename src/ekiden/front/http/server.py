"""The HTTP server's life: from a bound socket and workers that are starting to a signal."""

import asyncio
import gc
import logging
import resource
import signal
import socket
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager, closing, suppress

import uvloop
from aiohttp import web
from aiohttp.http import HttpProcessingError

from ekiden.front.front import Front
from ekiden.front.http.acceptor import Acceptor
from ekiden.front.http.access import Access
from ekiden.front.http.admission import ADMISSION, Admission
from ekiden.front.network import address_of, is_loopback

logger = logging.getLogger(__name__)

MakeApp = Callable[[Front, Access], web.Application]

_SHUTDOWN_TIMEOUT_SEC = 2.0
_TEXT_THREADS = 2  # tokenizing takes hundreds of bytes a token, so few long bodies may do it at once


async def _serve(
    listener: socket.socket, opening: AbstractAsyncContextManager[Front], make_app: MakeApp, api_key: str | None
) -> None:
    async with opening as front:
        on_loopback = is_loopback(address_of(listener).host)
        if not (on_loopback or api_key):
            logger.warning("whoever can reach %s can use this server; see --api-key", address_of(listener))
        app = make_app(front, Access(api_key, on_loopback, front.options.allowed_hosts))
        runner = web.AppRunner(app, handler_cancellation=True, access_log=None, shutdown_timeout=_SHUTDOWN_TIMEOUT_SEC)
        await runner.setup()
        try:
            assert runner.server
            with closing(Acceptor(listener, runner.server)):
                terminated = _catch_one_sigterm()
                name = front.known_model.name if front.known_model else "the members' model"
                logger.info("serving %s at http://%s", name, address_of(listener))
                await terminated.wait()
                await _drain(app[ADMISSION], front.options.drain_timeout_sec)
        finally:
            front.close()  # first, so that the clients of live requests are told why they end
            await runner.cleanup()


def _catch_one_sigterm() -> asyncio.Event:
    """The second one cancels the current task."""
    caught, task = asyncio.Event(), asyncio.current_task()
    assert task
    asyncio.get_running_loop().add_signal_handler(
        signal.SIGTERM, lambda: task.cancel() if caught.is_set() else caught.set()
    )
    return caught


async def _drain(admission: Admission, timeout_sec: float) -> None:
    logger.info("draining %d requests for up to %g s; another signal stops at once", admission.pending, timeout_sec)
    try:
        async with asyncio.timeout(timeout_sec):
            await admission.drain()
    except TimeoutError:
        logger.warning("the drain has timed out; see drain_timeout_sec")


def _is_our_fault(record: logging.LogRecord) -> bool:
    """A client that sends broken HTTP gets its 400, and needs no traceback in the log."""
    return not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError | web.RequestPayloadError))


def raise_file_limit() -> None:
    """Each connection takes a descriptor, and the usual soft limit of 1,024 is below one full batch."""
    with suppress(ValueError, OSError):
        hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))


def run_server(
    listener: socket.socket, opening: AbstractAsyncContextManager[Front], make_app: MakeApp, api_key: str | None
) -> None:
    """Serve until a signal. SIGINT stops at once; SIGTERM first lets the live requests finish."""

    async def main() -> None:
        loop = asyncio.get_running_loop()
        loop.set_default_executor(ThreadPoolExecutor(_TEXT_THREADS))
        serving = asyncio.create_task(_serve(listener, opening, make_app, api_key))
        for number in (signal.SIGINT, signal.SIGTERM):
            loop.add_signal_handler(number, serving.cancel)
        with suppress(asyncio.CancelledError):
            await serving
        logger.info("stopped")

    raise_file_limit()
    logging.getLogger("aiohttp.server").addFilter(_is_our_fault)
    gc.freeze()  # or every full collection would stall all streams to walk the imported modules
    uvloop.run(main())
