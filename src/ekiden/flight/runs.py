"""Where flight records are kept, and for how long. A run is a folder for one front process and its workers."""

import fcntl
import os
import time
from contextlib import suppress
from functools import cache
from pathlib import Path

from ekiden.flight.format import SUFFIX

ROOT_VARIABLE = "EKIDEN_FLIGHT_DIR"
# How a launcher tells a worker the name of its run.
RUN_VARIABLE = "EKIDEN_FLIGHT_RUN"
MAX_RUNS, MAX_BYTES = 20, 256 << 20
# A worker that keeps crashing must not fill the disk from within a live run.
MAX_ENDED_IN_RUN = 32


def root_folder() -> Path:
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return Path(os.environ.get(ROOT_VARIABLE) or Path(state, "ekiden", "flight")).expanduser()


def this_run() -> Path:
    return root_folder() / (os.environ.get(RUN_VARIABLE) or _name_run(os.getpid()))


@cache
def _name_run(pid: int) -> str:
    return f"run-{time.strftime('%Y%m%d-%H%M%S')}-{pid}"


def list_runs(root: Path) -> list[Path]:
    """First the one that started a process last."""
    return _newest_first(root, "run-*-*-*")


def list_records(run: Path) -> list[Path]:
    """The one written last comes first."""
    return _newest_first(run, f"*{SUFFIX}")


def is_live(record: Path) -> bool:
    """A writer holds a lock, which the system drops however it ends. A process id could have been reused."""
    with suppress(OSError), record.open("rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def prune(root: Path) -> None:
    """Remove the oldest runs that have ended. Other processes may be doing the same."""
    kept_runs = kept_bytes = 0
    for run in list_runs(root):
        with suppress(OSError):
            records = list_records(run)
            ended = [record for record in records if not is_live(record)]
            for record in ended[MAX_ENDED_IN_RUN:]:
                record.unlink()
            if len(ended) < len(records):
                continue
            kept_runs += 1
            kept_bytes += sum(record.stat().st_size for record in ended[:MAX_ENDED_IN_RUN])
            if kept_runs > MAX_RUNS or kept_bytes > MAX_BYTES:
                for record in ended[:MAX_ENDED_IN_RUN]:
                    record.unlink()
                run.rmdir()


def _newest_first(folder: Path, pattern: str) -> list[Path]:
    dated = []
    for path in folder.glob(pattern):
        with suppress(OSError):  # pruned meanwhile
            dated.append((path.stat().st_mtime_ns, path))
    return [path for _, path in sorted(dated, reverse=True)]
