"""A rank may find its line closed before it learns in any other way that its worker has ended."""

import os
import socket
from unittest.mock import Mock

from ekiden.worker import __main__ as entry
from ekiden.worker.ranks import processes, rank


def test_a_closed_line_is_no_crash(monkeypatch):
    monkeypatch.setattr(rank, "Rank", lambda *_: Mock(reader=None))
    monkeypatch.setattr(processes, "end_with_parent", Mock())
    monkeypatch.setattr(entry, "_settle_down", Mock())
    monkeypatch.setattr(entry, "logging", Mock())
    ours, theirs = socket.socketpair()
    ours.close()
    lifeline, recorder = Mock(), Mock()
    lifeline.launch.result.return_value = Mock(rank=1, line_fd=theirs.detach())
    entry.serve(lifeline, os.open(os.devnull, os.O_WRONLY), recorder)
    recorder.end.assert_called_once_with("rank 0 has gone")
