"""Simulated time."""

from collections.abc import Callable
from heapq import heappop, heappush
from itertools import count


class Clock:
    def __init__(self) -> None:
        self.now_sec = 0.0
        self._events: list[tuple[float, int, Callable[[], None]]] = []
        self._order = count()  # events of one instant keep their order, so a run can be repeated

    def at(self, time_sec: float, event: Callable[[], None]) -> None:
        heappush(self._events, (max(time_sec, self.now_sec), next(self._order), event))

    def soon(self, event: Callable[[], None]) -> None:
        self.at(self.now_sec, event)

    def advance(self) -> None:
        self.now_sec, _, event = heappop(self._events)
        event()
