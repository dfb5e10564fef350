"""The hooks: run a test, see what it and the fixtures that ended with it have left, and fail its teardown."""

import gc
import textwrap
from collections import Counter
from collections.abc import Generator
from typing import Any

import pytest
from _pytest.runner import runtestprotocol

from ekiden.tools.leaks.holders import handles
from ekiden.tools.leaks.ledger import Ledger, Owner
from ekiden.tools.leaks.origins import Origins
from ekiden.tools.leaks.resources import Census, Kind, Resource

# An allocator may need a second run to reach its size.
MAX_REPLAYS = 2


class Checker:
    def __init__(self, patch: pytest.MonkeyPatch, has_siblings: bool) -> None:
        """`has_siblings` says that other processes run tests at the same time."""
        self._census, self._origins, self._has_siblings = Census(), Origins(patch), has_siblings
        patch.setenv(self._census.mark, "1")
        self.ledger = Ledger(self._take_census, patch)
        self._fixtures: list[Owner] = []  # those set up now

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item, nextitem: pytest.Item | None) -> bool:
        item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
        reports, leftovers = self._run(item, nextitem)
        # A failure's traceback keeps the test's objects alive, and its cleanup may not have been reached.
        failed = any(report.failed or hasattr(report, "wasxfail") for report in reports)
        if leftovers and not failed and (complaint := self._judge(item, leftovers)):
            reports[-1].outcome, reports[-1].longrepr = "failed", complaint
        for report in reports:
            item.ihook.pytest_runtest_logreport(report=report)
        item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
        return True

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef: pytest.FixtureDef[Any]) -> Generator[None, object, object]:
        user = self.ledger.current
        if fixturedef.scope == "function" or user is None:
            return (yield)
        owner = Owner(f"the {fixturedef.scope} fixture {fixturedef.argname!r}", user.item, fixturedef)
        interrupted: list[Owner | None] = []

        def end() -> None:
            self.ledger.switch(interrupted.pop())
            self._fixtures.remove(owner)
            owner.ended = True

        # Finalizers run last to first, so these two enclose the fixture's own.
        fixturedef.addfinalizer(end)
        self._fixtures.append(owner)
        try:
            with self.ledger.charging(owner):
                return (yield)
        finally:
            fixturedef.addfinalizer(lambda: interrupted.append(self.ledger.switch(owner)))

    def _take_census(self) -> list[Resource]:
        resources = self._census.take()
        if self._has_siblings:  # the system does not say who made a file in shared memory
            return [one for one in resources if one.kind is not Kind.SHARED_FILE or self._origins.of(one)]
        return resources

    def _run(
        self, item: pytest.Item, nextitem: pytest.Item | None
    ) -> tuple[list[pytest.TestReport], dict[Resource, Owner]]:
        owner = Owner(item.nodeid, item)
        with self.ledger.charging(owner):
            reports = runtestprotocol(item, log=False, nextitem=nextitem)
        owner.ended = True
        return reports, self.ledger.take_leftovers(self._fixtures)

    def _judge(self, item: pytest.Item, leftovers: dict[Resource, Owner]) -> str:
        """What Python started is a leak. What native code started may be a pool, made on first use and kept for good.

        A pool is started once and a leak every time, so whatever left such a thing is run again, on new fixtures.
        """
        if certain := self._started_by_python(leftovers):
            return self._describe(certain)
        teardown = pytest.CallInfo.from_call(lambda: item.session._setupstate.teardown_exact(None), "teardown")
        if teardown.excinfo:
            return str(teardown.excinfo.getrepr())
        leftovers |= self.ledger.take_leftovers([])
        alive = self.ledger.resources()
        leftovers = {resource: owner for resource, owner in leftovers.items() if resource in alive}
        if certain := self._started_by_python(leftovers):
            return self._describe(certain)
        suspects = dict.fromkeys(owner.item for owner in leftovers.values())
        guilty = [one for one in suspects if all(self._leaves_more(one) for _ in range(MAX_REPLAYS))]
        return self._describe({resource: owner for resource, owner in leftovers.items() if owner.item in guilty})

    def _started_by_python(self, leftovers: dict[Resource, Owner]) -> dict[Resource, Owner]:
        held = handles(gc.get_objects())
        return {
            one: owner
            for one, owner in leftovers.items()
            if one.kind is Kind.PROCESS or self._origins.of(one) or (one.kind, one.handle) in held
        }

    def _leaves_more(self, item: pytest.Item) -> bool:
        before = self.ledger.resources()
        _, added = self._run(item, nextitem=None)
        # A pool may replace its members.
        return bool(Counter(one.kind for one in added) - Counter(one.kind for one in before - self.ledger.resources()))

    def _describe(self, leftovers: dict[Resource, Owner]) -> str:
        lines = []
        for resource, owner in leftovers.items():
            lines.append(f"{owner.name} leaked {resource}")
            if stack := self._origins.of(resource):
                lines.append(textwrap.indent("started at:\n" + "".join(stack.format()).rstrip(), "  "))
        return "\n".join(lines)
