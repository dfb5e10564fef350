"""Downloads from the Hugging Face hub. Imported only for a model that is not a folder."""

import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

from huggingface_hub import close_session, constants, errors, snapshot_download
from huggingface_hub.utils.tqdm import are_progress_bars_disabled, tqdm

from ekiden.core.errors import StartupError
from ekiden.front.progress import SHOW_AFTER_SEC

# A huge timeout is how a user says "never", but the hub's client overflows on one of more than 24 days.
constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, 24 * 86400)


class _Bar(tqdm):
    """Stays hidden for files that are already cached."""

    monitor_interval = 0  # tqdm's monitor thread would outlive the download
    _lock = threading.RLock()  # and so would its default lock, a semaphore in shared memory
    opened: ClassVar[list["_Bar"]] = []  # the hub leaves its bars on the screen

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        hidden = are_progress_bars_disabled() or None  # None leaves it to whether stderr is a terminal
        kwargs.update(delay=SHOW_AFTER_SEC, disable=hidden, leave=False)
        super().__init__(*args, **kwargs)  # type: ignore[no-untyped-call]
        self.opened.append(self)

    def refresh(self, *args: Any, **kwargs: Any) -> None:
        if not self.disable and time.time() >= self.start_t + SHOW_AFTER_SEC:
            super().refresh(*args, **kwargs)


def download(name: str, revision: str | None, files: Sequence[str]) -> Path:
    """The snapshot's folder. Where the hub cannot be reached, the cache answers."""
    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=list(files), tqdm_class=_Bar))
    except errors.GatedRepoError:
        problem = "is gated: ask for access on its Hugging Face page, then set HF_TOKEN"
    except errors.RevisionNotFoundError:
        problem = f"has no revision {revision!r}"
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        problem = "is neither a folder nor a model on the Hugging Face hub (a private one needs HF_TOKEN)"
    except errors.LocalEntryNotFoundError as error:
        problem = (
            f"is not a folder, is not fully cached, and cannot be fetched: {_first_line(error.__cause__ or error)}"
        )
    except Exception as error:  # the hub's transports and the disk share no base class
        problem = f"could not be downloaded: {_first_line(error)}"
    finally:
        close_session()
        while _Bar.opened:
            _Bar.opened.pop().close()
    raise StartupError(f"model {name!r} {problem}")


def _first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
