"""A progress bar on a terminal's stderr, for waits that turn out to be long."""

import sys
import time
from typing import TYPE_CHECKING, Self

if TYPE_CHECKING:
    from rich.progress import Progress

SHOW_AFTER_SEC = 0.5


class ProgressBar:
    def __init__(self, enabled: bool = True, delay_sec: float = SHOW_AFTER_SEC) -> None:
        self.enabled = enabled and sys.stderr.isatty()
        self._show_at = time.monotonic() + delay_sec
        self._progress: Progress | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._progress is not None:
            self._progress.stop()

    def update(self, description: str, done: int, total: int) -> None:
        if not self.enabled or time.monotonic() < self._show_at:
            return
        if self._progress is None:
            self._progress = _make_progress()
        task = self._progress.task_ids[0]
        self._progress.update(task, description=description, completed=done, total=total, refresh=True)
        self._progress.start()  # only the first call does anything


def _make_progress() -> "Progress":
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

    progress = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        console=Console(stderr=True),
        auto_refresh=False,
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    )
    progress.add_task("")
    return progress
