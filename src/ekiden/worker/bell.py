"""Waking a thread that sleeps on descriptors."""

import select
import socket
from contextlib import suppress


class Bell:
    """Readable from `ring` until `clear`. Neither blocks."""

    def __init__(self) -> None:
        self._inner, self._outer = socket.socketpair()
        self._inner.setblocking(False)
        self._outer.setblocking(False)

    def fileno(self) -> int:
        return self._outer.fileno()

    def ring(self) -> None:
        with suppress(BlockingIOError):
            self._inner.send(b"!")

    def clear(self) -> None:
        with suppress(BlockingIOError):
            self._outer.recv(1 << 16)

    def close(self) -> None:
        self._inner.close()
        self._outer.close()


def wait_readable(descriptors: list[int], timeout_sec: float | None = None) -> list[int]:
    """Those that have data or were closed by the other end."""
    poller = select.poll()
    for descriptor in descriptors:
        poller.register(descriptor, select.POLLIN)
    return [descriptor for descriptor, _ in poller.poll(None if timeout_sec is None else timeout_sec * 1000)]
