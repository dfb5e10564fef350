"""Errors whose message is written for the user. They are shown without a traceback."""

from collections.abc import Iterable
from difflib import get_close_matches


class EkidenError(Exception):
    """Base of the errors that Ekiden raises on purpose."""


class StartupError(EkidenError):
    """The options, the checkpoint or the machine rule out starting."""


class RequestError(EkidenError, ValueError):
    """One request is invalid. `param` names the field at fault, if there is one."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class WorkerError(EkidenError):
    """A valid request could not be completed."""


def suggest(name: str, known: Iterable[str]) -> str:
    """A clause that offers the nearest known name, or nothing if none is near."""
    nearest = get_close_matches(name, list(known), n=1, cutoff=0.5)
    return f"; did you mean {nearest[0]!r}?" if nearest else ""
