"""Reads from owners that freeze, die and come back."""

import gc
import select
import socket
import threading
from threading import Event

import pytest
import torch

from ekiden.worker.memory import movers
from ekiden.worker.memory.exporter import Exporter
from tests.memory.peers import HOST, PAGES, OwnerProcess, Reader, decode, make_arena, mapped_arenas, wait_until, words
from tests.support.backends import needs_gpu

devices = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
EVERY_PAGE = [(page, PAGES - 1 - page) for page in range(PAGES)]


def before_calls(monkeypatch, device, method, action):
    """Run `action(number of the call)` in the copying thread, which stops a read at a known point."""
    mover, calls = movers.GpuMover if device == "cuda" else movers.HostMover, iter(range(1 << 30))
    original = getattr(mover, method)
    monkeypatch.setattr(mover, "copy_bytes", 1)
    monkeypatch.setattr(mover, method, lambda *arguments: (action(next(calls)), original(*arguments)))


@pytest.mark.slow
def test_a_frozen_owner_delays_no_one_and_writes_nothing_after_an_abort(export, keep, new_folder, monkeypatch):
    owner, reader, waiting = keep(OwnerProcess(1, new_folder())), keep(Reader(tcp_only=True)), Event()
    mapper = keep(Reader(tcp_only=False))
    assert reader.read(owner.source, [(0, 0)])
    owner.freeze()
    before_calls(monkeypatch, "cpu", "receive", lambda _: waiting.set())
    reader.copier.read("receiving", "owner", HOST, owner.source, [(1, 1)])
    reader.copier.read("queued", "owner", HOST, owner.source, [(2, 2)])
    reader.copier.read("connecting", "not yet met", HOST, owner.source, [(3, 3)])
    reader.copier.read("spared", "owner", HOST, owner.source, [(4, 4)])
    mapper.copier.read("mapping", "owner", HOST, owner.source, [(1, 1)])
    wait_until(waiting.is_set)
    assert reader.read(export(1).source, [(5, 5)], "healthy")
    for ticket in ("queued", "connecting", "receiving"):
        reader.copier.abort(ticket)
        assert reader.collect() == [(ticket, False)]
    mapper.copier.forget("owner")
    assert mapper.collect() == [("mapping", False)]

    owner.thaw()
    assert reader.collect() == [("spared", True)]
    assert reader.read(owner.source, [(6, 6)], "not yet met") and mapper.read(owner.source, [(6, 6)])
    assert reader.holds(1, [(0, 0), (4, 4), (5, 5), (6, 6)]) and mapper.holds(1, [(6, 6)])


@devices
def test_an_aborted_copy_is_reported_only_once_it_has_stopped(export, keep, monkeypatch, device):
    source, reader = export(1, device=device).source, keep(Reader(tcp_only=False, device=device))
    copying, go_on = Event(), Event()
    before_calls(monkeypatch, device, "copy", lambda _: (copying.set(), go_on.wait(10)))
    reader.copier.read("ticket", "owner", HOST, source, EVERY_PAGE)
    wait_until(copying.is_set)
    reader.copier.abort("ticket")
    assert not select.select([reader.copier], [], [], 0.05)[0]
    go_on.set()
    assert reader.collect() == [("ticket", False)]
    assert reader.holds(1, EVERY_PAGE[:1])


@needs_gpu
@pytest.mark.parametrize("tcp_only", [False, True], ids=["shared", "tcp"])
def test_a_gpu_read_is_reported_only_once_its_stream_has_drained(export, keep, monkeypatch, tcp_only):
    source, reader = export(1, device="cuda").source, keep(Reader(tcp_only, device="cuda"))
    assert reader.read(source, [(0, 0)])
    before = words(reader.arena)
    before_calls(monkeypatch, "cuda", "receive" if tcp_only else "copy", lambda _: torch.cuda._sleep(10**9))
    assert reader.read(source, [(1, 1)])
    assert not torch.equal(words(reader.arena), before)


@pytest.mark.slow
@devices
def test_a_mapping_outlives_its_killed_owner_until_the_copy_ends(keep, new_folder, monkeypatch, device):
    """On a GPU it reads the free memory, so nothing else may use that GPU."""

    def released():
        return torch.cuda.mem_get_info()[0] >= before if device == "cuda" else mapped_arenas() == before

    reader = keep(Reader(tcp_only=False, device=device, layers=400))
    gc.collect()
    # On a GPU, less than the owner's arena is allowed for the copying thread's own allocations.
    before = torch.cuda.mem_get_info()[0] - (100 << 20) if device == "cuda" else mapped_arenas()
    owner, held_when_dead = keep(OwnerProcess(1, new_folder(), device, layers=400)), []
    before_calls(
        monkeypatch, device, "copy", lambda call: call == 3 and (owner.close(), held_when_dead.append(not released()))
    )
    assert reader.read(owner.source, EVERY_PAGE)
    assert reader.holds(1, EVERY_PAGE) and held_when_dead == [True]
    wait_until(released)
    assert not reader.read(owner.source, [(0, 0)])


@pytest.mark.slow
def test_a_kill_fails_a_tcp_read_and_the_successor_is_not_taken_for_the_dead(keep, new_folder, monkeypatch):
    folder = new_folder()
    owner, reader = keep(OwnerProcess(1, folder)), keep(Reader(tcp_only=True))
    before_calls(monkeypatch, "cpu", "receive", lambda call: call == 1 and owner.close())
    assert not reader.read(owner.source, EVERY_PAGE * 100)
    assert reader.holds(1, EVERY_PAGE)  # so the kill came in mid-copy

    successor = keep(Exporter(make_arena(2), folder, None, False, port=decode(owner.source).tcp_port))
    assert decode(successor.source).socket_path == decode(owner.source).socket_path
    for tcp_only in (False, True):
        reader = keep(Reader(tcp_only))
        assert reader.read(successor.source, [(1, 1)], "successor")
        assert not reader.read(owner.source, [(2, 2)])
        assert reader.holds(2, [(1, 1)])


@pytest.mark.parametrize("tcp_only", [False, True], ids=["shared", "tcp"])
def test_an_owner_that_is_forgotten_just_before_it_is_dialled_keeps_no_thread(export, keep, monkeypatch, tcp_only):
    source, reader, connect = export(1).source, keep(Reader(tcp_only)), socket.socket.connect
    threads, dialling, go_on = set(threading.enumerate()), Event(), Event()
    monkeypatch.setattr(socket.socket, "connect", lambda *them: (dialling.set(), go_on.wait(10), connect(*them)))
    reader.copier.read("ticket", "owner", HOST, source, EVERY_PAGE)
    wait_until(dialling.is_set)
    reader.copier.forget("owner")
    go_on.set()
    assert reader.collect() == [("ticket", False)]
    wait_until(lambda: set(threading.enumerate()) <= threads)
