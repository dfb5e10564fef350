"""Who is charged for each resource: whoever was running when it appeared."""

import gc
import importlib
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import pytest

from ekiden.tools.leaks.holders import handles, reachable
from ekiden.tools.leaks.resources import Resource

GRACE_SEC = 2.0
_POLL_SEC = 0.01


@dataclass(eq=False)
class Owner:
    """One run of a test, or one life of a fixture that outlives tests."""

    name: str
    item: pytest.Item  # running this repeats what the owner did
    fixture: pytest.FixtureDef[Any] | None = None
    ended: bool = False


class Ledger:
    """The owner None is never checked. It has what came before or between tests, or from an import."""

    def __init__(self, census: Callable[[], list[Resource]], patch: pytest.MonkeyPatch) -> None:
        self.current: Owner | None = None
        self._census = census
        self._owners: dict[Resource, Owner | None] = {}
        self._excuse_imports(patch)

    def switch(self, owner: Owner | None) -> Owner | None:
        """Charge what appears from now on to `owner`. Returns the one before."""
        self._charge_new(self.current)
        before, self.current = self.current, owner
        return before

    @contextmanager
    def charging(self, owner: Owner | None) -> Iterator[None]:
        before = self.switch(owner)
        try:
            yield
        finally:
            self.switch(before)

    def resources(self) -> set[Resource]:
        return set(self._owners)

    def take_leftovers(self, fixtures: list[Owner]) -> dict[Resource, Owner]:
        """What ended owners still have after the grace, each only once. What one of `fixtures` holds goes to it."""
        if self._overdue():
            self._hand_over(fixtures)
        if self._outlasts(_POLL_SEC):
            gc.collect()  # slow, so only when waiting was not enough
            self._outlasts(GRACE_SEC)
        leftovers = self._overdue()
        self._owners.update(dict.fromkeys(leftovers))
        return leftovers

    def _overdue(self) -> dict[Resource, Owner]:
        return {resource: owner for resource, owner in list(self._owners.items()) if owner and owner.ended}

    def _outlasts(self, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while self._overdue():
            if time.monotonic() > deadline:
                return True
            time.sleep(_POLL_SEC)
            self._charge_new(self.current)
        return False

    def _hand_over(self, fixtures: list[Owner]) -> None:
        """A fixture may grow while a test uses it, as a client does that keeps its connection."""
        for owner in fixtures:
            if owner.fixture and owner.fixture.cached_result:
                held = handles(reachable(owner.fixture.cached_result[0]))
                for resource in self._overdue():
                    if any((one.kind, one.handle) in held for one in _lineage(resource)):
                        self._owners[resource] = owner

    def _charge_new(self, owner: Owner | None) -> None:
        """A process that a known one has started goes to that one's owner."""
        known = self._owners
        self._owners = {
            resource: next((known[one] for one in _lineage(resource) if one in known), owner)
            for resource in self._census()
        }

    def _excuse_imports(self, patch: pytest.MonkeyPatch) -> None:
        """Every import that finds a new module goes through this one function; a cached import does not."""
        bootstrap = vars(importlib)["_bootstrap"]
        load, importing = bootstrap._load_unlocked, threading.local()

        def load_module(spec: object) -> object:
            if getattr(importing, "now", False) or self.current is None:
                return load(spec)
            importing.now = True
            try:
                self._charge_new(self.current)
                return load(spec)
            finally:
                self._charge_new(None)
                importing.now = False

        patch.setattr(bootstrap, "_load_unlocked", load_module)


def _lineage(resource: Resource | None) -> Iterator[Resource]:
    while resource:
        yield resource
        resource = resource.parent
