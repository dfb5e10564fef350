"""Where each thread, child and named shared memory was started."""

import functools
import os
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable, Hashable
from importlib import import_module
from itertools import takewhile
from multiprocessing.process import BaseProcess
from typing import Any
from weakref import WeakKeyDictionary

import pytest

from ekiden.tools.leaks.resources import Kind, Resource


class Origins:
    def __init__(self, patch: pytest.MonkeyPatch) -> None:
        self._of_threads: WeakKeyDictionary[Hashable, traceback.StackSummary] = WeakKeyDictionary()
        self._of_others: dict[tuple[Kind, Hashable], traceback.StackSummary] = {}
        self._patch = patch
        self._watch(threading.Thread, "start", Kind.THREAD, lambda result, thread: thread)
        self._watch(subprocess.Popen, "__init__", Kind.PROCESS, lambda result, child: child.pid)
        self._watch(BaseProcess, "start", Kind.PROCESS, lambda result, child: child.pid)
        for name in ("fork", "posix_spawn", "posix_spawnp"):
            self._watch(os, name, Kind.PROCESS, lambda pid, first: pid)
        self._watch(import_module("_posixshmem"), "shm_open", Kind.SHARED_FILE, lambda result, name: name.lstrip("/"))

    def of(self, resource: Resource) -> traceback.StackSummary | None:
        if resource.kind is Kind.THREAD:
            return self._of_threads.get(resource.handle)
        return self._of_others.get((resource.kind, resource.handle))

    def _watch(self, home: object, name: str, kind: Kind, find_handle: Callable[[Any, Any], Hashable]) -> None:
        """`find_handle` takes the call's result and its first argument."""
        start = getattr(home, name)

        @functools.wraps(start)
        def watched(*arguments: Any, **keywords: Any) -> Any:
            result = start(*arguments, **keywords)
            handle = find_handle(result, arguments[0] if arguments else None)
            if kind is Kind.THREAD:
                self._of_threads[handle] = _callers()
            else:
                self._of_others[kind, handle] = _callers()
            return result

        self._patch.setattr(home, name, watched)


def _callers() -> traceback.StackSummary:
    """From where pytest handed over, to the caller of the watched function."""
    frames = traceback.walk_stack(sys._getframe(2))
    own = takewhile(lambda pair: not pair[0].f_globals.get("__name__", "").startswith("_pytest."), frames)
    return traceback.StackSummary.extract(iter(list(own)[::-1]), lookup_lines=False)
