"""Each new grammar is first compiled by a process that can be thrown away.

llguidance recurses along references, so a long chain of them overflows its stack, which would kill a front or a worker.
Nor can a thread that compiles be stopped.
"""

import subprocess
import sys
import threading
from collections import OrderedDict
from importlib.util import find_spec
from pathlib import Path

from ekiden.core.errors import RequestError, WorkerError
from ekiden.front.grammar import trial
from ekiden.front.grammar.builder import Draft

_REMEMBERED = 256
_TIMEOUT_SEC = 60  # the trial limits its own processor time; this is for a machine that gives it none

# By source and cache salt, so that timing tells no tenant of another's grammars. Oldest first.
_verdicts: OrderedDict[tuple[bytes, str], tuple[bool, str]] = OrderedDict()
_lock = threading.Lock()


def is_screened(draft: Draft, cache_salt: str) -> bool:
    """Whether `screen` will answer at once."""
    return _recall((draft.source, cache_salt)) is not None


def screen(draft: Draft, cache_salt: str) -> str:
    """The grammar for `Sampling`. It blocks for a new draft."""
    key = draft.source, cache_salt
    passed, text = verdict = _recall(key) or _try(draft.source)
    with _lock:
        _verdicts[key] = verdict
        if len(_verdicts) > _REMEMBERED:
            _verdicts.popitem(last=False)
    if not passed:
        raise RequestError(f"invalid '{draft.param}': {text}", draft.param)
    return text


def _recall(key: tuple[bytes, str]) -> tuple[bool, str] | None:
    with _lock:
        if key in _verdicts:
            _verdicts.move_to_end(key)
        return _verdicts.get(key)


def _try(source: bytes) -> tuple[bool, str]:
    library = find_spec("llguidance")
    assert library and library.origin
    # Without `site` the interpreter starts in a few milliseconds.
    command = [sys.executable, "-I", "-S", trial.__file__, str(Path(library.origin).parents[1])]
    try:
        ended = subprocess.run(command, input=source, capture_output=True, timeout=_TIMEOUT_SEC, start_new_session=True)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise WorkerError(f"cannot check the grammar now: {type(error).__name__}") from None
    if ended.returncode < 0:
        return False, trial.TOO_COMPLEX
    if ended.returncode not in (0, trial.REFUSED):
        raise RuntimeError(f"the check of a grammar failed: {ended.stderr.decode(errors='replace')}")
    return ended.returncode == 0, ended.stdout.decode()
