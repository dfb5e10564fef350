"""Workers as children of this process."""

import logging

from msgspec import structs

from ekiden.core.messages import Launch, Peering, Role, Share
from ekiden.front.drafter import fetch_drafter
from ekiden.front.launch import WorkerProcess
from ekiden.front.model import Found


class LocalSite:
    link_key: str | None = None  # their sockets are in private folders

    def __init__(self, roles: list[Role], peering: Peering | None) -> None:
        self._roles, self._peering = roles, peering or (Peering() if len(roles) > 1 else None)

    def start(self) -> WorkerProcess:
        return WorkerProcess()

    def prepare(self, found: Found) -> list[Launch]:
        level = logging.getLogger("ekiden").getEffectiveLevel()
        launch = with_files(Launch("", found.spec, found.options, "", level, peering=self._peering), found)
        count = len(self._roles)
        return [structs.replace(launch, role=role, share=Share(index, count)) for index, role in enumerate(self._roles)]

    def close(self) -> None:
        pass


def with_files(launch: Launch, found: Found) -> Launch:
    """Fetch what a worker on this machine needs, and name it in the launch."""
    if found.options.load_format != "dummy":
        found.files.fetch_weights()
    tokenizer_file = found.tokenizer_folder / "tokenizer.json" if found.tokenizer_folder else None
    return structs.replace(
        launch,
        folder=str(found.folder),
        tokenizer_file=str(tokenizer_file) if tokenizer_file else None,
        drafter=fetch_drafter(found.spec, found.options, tokenizer_file),
    )
