"""The cluster key: the one that was given, or else one that is kept for this user."""

import os
import secrets
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from ekiden.core.errors import StartupError
from ekiden.front.network import is_loopback

MIN_KEY_LENGTH = 16


def choose_key(given: str | None, hosts: Iterable[str]) -> str:
    """`hosts` are those that cluster traffic will listen on or dial."""
    if given is None:
        for host in hosts:
            if not is_loopback(host):
                raise StartupError(
                    f"{host!r} is not a loopback address, so the cluster needs a key: give the front and every member "
                    "the same EKIDEN_CLUSTER_KEY or --cluster-key"
                )
        return _users_key()
    if len(given) < MIN_KEY_LENGTH or not given.isprintable():
        raise StartupError(f"the cluster key must have at least {MIN_KEY_LENGTH} characters, all printable")
    return given


def _users_key() -> str:
    """Lets one user's commands on one machine find each other, and keeps other users out."""
    path = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "ekiden", "cluster-key")
    try:
        if not path.exists():
            _create_key(path)
        status, key = path.stat(), path.read_text("ascii").strip()
    except (OSError, UnicodeError) as error:
        raise StartupError(f"cannot keep a cluster key in {path}: {error}; set EKIDEN_CLUSTER_KEY instead") from None
    if status.st_uid != os.getuid() or status.st_mode & 0o077 or len(key) < MIN_KEY_LENGTH:
        raise StartupError(f"{path} is damaged or open to other users; delete it, and a new key will be made")
    return key


def _create_key(path: Path) -> None:
    """Of commands that start together, the first to link its file wins, and none can see a half-written one."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=path.parent) as file, suppress(FileExistsError):
        file.write(secrets.token_hex(32))
        file.flush()
        os.link(file.name, path)
