"""One started `LLM`, passed from test to test for as long as a new one would be the same."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from copy import deepcopy
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ekiden.front.llm import LLM


class SharedLLM:
    def __init__(self, owning: Callable[[], AbstractContextManager[None]]) -> None:
        """What is started within `owning()` is not charged to the running test."""
        self._owning = owning
        self._llm: LLM | None = None
        self._started_with: object = None
        self._worker_ids: list[str] = []

    def __call__(self, model: str | os.PathLike[str], **options: Any) -> "LLM":
        """Takes the arguments of `LLM`. The engine that an earlier call gave may be shut down."""
        from ekiden.front.llm import LLM  # only now, so that loading the plugin stays quick

        if self._llm is None or _conditions(model, options) != self._started_with or not self._is_sound(self._llm):
            with self._owning():
                self.close()
                self._llm = LLM(model, **options)
            self._started_with = _conditions(model, options)  # afterwards, as loading a tokenizer sets a variable
            self._worker_ids = [worker["id"] for worker in self._llm.cluster_info()["workers"]]
        return self._llm

    def close(self) -> None:
        llm, self._llm = self._llm, None
        if llm:
            llm.shutdown()

    def _is_sound(self, llm: "LLM") -> bool:
        """It is ready, has lost no worker, and runs no request of an earlier test."""
        info = llm.cluster_info()
        idle = [worker["id"] for worker in info["workers"] if not worker["routed_requests"]]
        return info["is_ready"] and idle == self._worker_ids


def _conditions(model: str | os.PathLike[str], options: dict[str, Any]) -> object:
    environment = {name: value for name, value in os.environ.items() if name != "PYTEST_CURRENT_TEST"}
    return os.fspath(model), deepcopy(options), environment, os.getcwd()
