"""Which resources a Python object holds."""

import gc
import io
import socket
import subprocess
import sys
import threading
from collections.abc import Hashable, Iterable, Iterator
from contextlib import suppress
from multiprocessing.process import BaseProcess
from types import ModuleType

import pytest

from ekiden.tools.leaks.resources import Kind

# Through these, everything can be reached from anything.
_HUBS = (type, ModuleType, pytest.Config, pytest.Item, pytest.Collector, pytest.FixtureRequest)


def reachable(root: object) -> Iterator[object]:
    seen = {id(vars(module)) for module in list(sys.modules.values()) if type(module) is ModuleType}
    unvisited = [root]
    while unvisited:
        value = unvisited.pop()
        if id(value) not in seen and gc.is_tracked(value) and not issubclass(type(value), _HUBS):
            seen.add(id(value))
            yield value
            unvisited += gc.get_referents(value)


def handles(values: Iterable[object]) -> set[tuple[Kind, Hashable]]:
    """Of those values that are threads, children, sockets or files."""
    found: set[tuple[Kind, Hashable]] = set()
    for value in values:
        # `isinstance` alone would ask every proxy and lazy module for its `__class__`.
        if issubclass(type(value), (threading.Thread, subprocess.Popen, BaseProcess, socket.socket, io.FileIO)):
            with suppress(ValueError, AttributeError):  # closed, or never opened
                if isinstance(value, subprocess.Popen | BaseProcess):
                    found.add((Kind.PROCESS, value.pid))
                elif isinstance(value, socket.socket | io.FileIO):
                    found.add((Kind.DESCRIPTOR, value.fileno()))
                else:
                    found.add((Kind.THREAD, value))
    return found
