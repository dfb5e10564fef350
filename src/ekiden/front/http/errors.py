"""Errors in OpenAI's shape."""

import logging
from typing import Any

from aiohttp import web

from ekiden.core.errors import RequestError, WorkerError
from ekiden.front.seal import ForgedError

logger = logging.getLogger(__name__)


class UnknownModelError(RequestError):
    pass


def describe_error(error: Exception) -> tuple[int, dict[str, Any]]:
    """The status and the body."""
    message, code = str(error), None
    match error:
        case UnknownModelError():
            status, code = 404, "model_not_found"
        case RequestError():
            status = 400
        case ForgedError():
            status = 403
        case WorkerError():
            status = 503
        case web.HTTPUnauthorized():
            status, message, code = 401, error.text or error.reason, "invalid_api_key"
        case web.HTTPException():
            status, message = error.status, error.text or error.reason
        case _:
            logger.error("a request failed", exc_info=error)
            status, message = 500, "internal error; see the server's log"
    kind = "rate_limit_error" if status == 429 else "invalid_request_error" if status < 500 else "server_error"
    return status, {"error": {"message": message, "type": kind, "param": getattr(error, "param", None), "code": code}}
