"""Reads through the real NIXL, on loopback."""

import gc
import os
import random
import select
import sys
from pathlib import Path
from threading import Event

import psutil
import pytest
import torch

from ekiden.core.config import KvCacheConfig
from ekiden.core.errors import StartupError
from ekiden.worker.memory import wire
from ekiden.worker.memory.arena import allocate_arena
from ekiden.worker.memory.copier import Copier
from ekiden.worker.memory.exporter import Exporter
from ekiden.worker.memory.links import NixlLink
from ekiden.worker.memory.nixl_agent import IDLE_WAKE_USEC, Agent
from tests.memory.peers import (
    HOST,
    PAGES,
    OwnerProcess,
    Reader,
    altered,
    decode,
    make_arena,
    make_setup,
    needs_nixl,
    wait_until,
    words,
)
from tests.memory.test_copies import scattered
from tests.memory.test_faults import EVERY_PAGE, devices
from tests.memory.test_ranges import apply, random_ranges

pytestmark = [pytest.mark.slow, needs_nixl]


@pytest.fixture(autouse=True)
def own_environment():
    """Loading NIXL sets variables."""
    before = set(os.environ)
    yield
    for name in set(os.environ) - before:
        del os.environ[name]


def listeners():
    return {line.laddr for line in psutil.Process().net_connections() if line.status == psutil.CONN_LISTEN}


def after_each_start(monkeypatch, action):
    """Run `action()` in the copying thread, when a batch has just been asked for."""
    start = Agent.start_read
    monkeypatch.setattr(Agent, "start_read", lambda *arguments: (start(*arguments), action()))


@devices
def test_pages_and_ranges_arrive_and_no_other_byte(export, keep, new_folder, monkeypatch, device):
    """Without an RDMA card, UCX may have no path between GPU arenas."""
    monkeypatch.setattr(NixlLink, "batch_bytes", 200_000)
    reader, pairs = keep(Reader(backend="NIXL", device=device)), scattered(PAGES)
    assert reader.read(export(1, guarded=True, backend="NIXL", device=device).source, pairs)
    assert reader.holds(1, pairs)

    arena, expected = make_arena(2, device, layers=5), words(reader.arena)
    ranges = random_ranges(random.Random(0), arena.page_bytes, 512, reader.arena.page_bytes, 2048)
    assert reader.read(keep(Exporter(arena, new_folder(), None, False, backend="UCX")).source, pairs, ranges=ranges)
    apply(expected, arena, pairs, ranges)
    assert torch.equal(words(reader.arena), expected)
    size = len(pairs) * (reader.arena.page_bytes + sum(size for *_, size in ranges))
    assert reader.copier.bytes_by_transport.total() == size
    assert device == "cuda" or set(reader.copier.bytes_by_transport) == {"nixl"}


@pytest.mark.parametrize(("theirs", "ours", "transport"), [("NIXL", "DEFAULT", "shared"), ("DEFAULT", "NIXL", "tcp")])
def test_workers_with_and_without_nixl_read_each_other(export, keep, theirs, ours, transport):
    reader = keep(Reader(backend=ours))
    assert reader.read(export(1, backend=theirs).source, [(3, 4)])
    assert reader.holds(1, [(3, 4)]) and set(reader.copier.bytes_by_transport) == {transport}


def test_where_ucx_has_only_tcp_our_own_is_used_with_a_warning(export, keep, monkeypatch, caplog):
    monkeypatch.setenv("UCX_TLS", "tcp")
    source, reader = export(1, backend="NIXL").source, keep(Reader(backend="NIXL"))
    before = listeners()
    assert reader.read(source, [(3, 4)])
    assert reader.holds(1, [(3, 4)]) and set(reader.copier.bytes_by_transport) == {"tcp"}
    assert "over TCP in place of NIXL" in caplog.text and listeners() == before


def test_without_the_secret_there_is_no_metadata(export, keep, monkeypatch):
    source, reader, met = export(1, backend="NIXL").source, keep(Reader(backend="NIXL")), []
    monkeypatch.setattr(Agent, "meet", lambda *arguments: met.append(arguments))
    assert not reader.read(altered(source, secret=os.urandom(32)), [(1, 1)])
    assert not met and reader.holds(1, [])


def test_a_missing_library_stops_start_up_and_names_the_extra(new_folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "nixl", None)
    with pytest.raises(StartupError, match=r"pip install '\.\[nixl\]'"):
        Exporter(make_arena(1), folder := new_folder(), None, False, backend="NIXL")
    with pytest.raises(StartupError, match=r"pip install '\.\[nixl\]'"):
        Copier(make_arena(1), "NIXL")
    assert not list(folder.iterdir())


def test_a_ucx_that_cannot_start_stops_start_up(new_folder, monkeypatch):
    monkeypatch.setenv("UCX_TLS", "none")
    with pytest.raises(StartupError, match=r"cannot offer KV pages.*NIXL"):
        Exporter(make_arena(1), new_folder(), None, False, backend="NIXL")


def test_a_read_that_a_frozen_owner_holds_up_is_reported_once_its_agent_is_gone(export, keep, new_folder, monkeypatch):
    """Only in an emulated read does the owner take part. Here that stands for a network that has stalled."""
    monkeypatch.setenv("UCX_TLS", "tcp")
    monkeypatch.setenv("UCX_PROTO_EMULATION_ENABLE", "y")
    owner, started = keep(OwnerProcess(1, new_folder(), backend="NIXL")), Event()
    aborting, forgetting, waiting, impatient = readers = [keep(Reader(backend="NIXL")) for _ in range(4)]
    assert all(reader.read(owner.source, [(0, 0)]) for reader in readers)
    owner.freeze()
    monkeypatch.setattr(NixlLink, "grace_sec", 0.05)
    after_each_start(monkeypatch, started.set)
    for reader in readers:
        if reader is impatient:
            assert waiting.read(export(1, backend="NIXL").source, [(3, 3)], "healthy")
            agents = len(listeners())
            monkeypatch.setattr(wire, "FRAME_SEC", 0.05)
        started.clear()
        reader.copier.read("stuck", "owner", HOST, owner.source, [(1, 1)])
        wait_until(started.is_set)

    for reader, end in [
        (impatient, lambda: None),
        (aborting, lambda: aborting.copier.abort("stuck")),
        (forgetting, lambda: forgetting.copier.forget("owner")),
        (waiting, owner.close),
    ]:
        end()
        assert reader.collect() == [("stuck", False)]
        assert len(listeners()) == (agents := agents - 1)
        assert reader.holds(1, [(0, 0), (3, 3)] if reader is waiting else [(0, 0)])


def test_a_read_behind_one_that_is_stuck_and_aborted_gets_a_new_link(export, keep, monkeypatch):
    source, reader, stuck = export(1, backend="NIXL").source, keep(Reader(backend="NIXL")), []
    assert reader.read(source, [(0, 0)])
    is_reading = Agent.is_reading
    monkeypatch.setattr(NixlLink, "grace_sec", 0.05)
    monkeypatch.setattr(Agent, "is_reading", lambda it: (stuck.append(it), it is stuck[0] or is_reading(it))[1])
    reader.copier.read("stuck", "owner", HOST, source, [(0, 0)])
    reader.copier.read("spared", "owner", HOST, source, [(2, 2)])
    wait_until(lambda: stuck)
    reader.copier.abort("stuck")
    assert reader.collect(2) == [("stuck", False), ("spared", True)]
    assert reader.holds(1, [(0, 0), (2, 2)]) and set(reader.copier.bytes_by_transport) == {"nixl"}


def test_an_abort_is_reported_once_the_batch_has_landed_and_keeps_the_agent(export, keep, monkeypatch):
    source, reader = export(1, backend="NIXL").source, keep(Reader(backend="NIXL"))
    assert reader.read(source, EVERY_PAGE[:1])
    started, go_on, agents = Event(), Event(), listeners()
    after_each_start(monkeypatch, lambda: (started.set(), go_on.wait(10)))
    monkeypatch.setattr(NixlLink, "batch_bytes", 1)
    monkeypatch.setattr(NixlLink, "grace_sec", 10)
    reader.copier.read("ticket", "owner", HOST, source, EVERY_PAGE[1:])
    wait_until(started.is_set)
    reader.copier.abort("ticket")
    assert not select.select([reader.copier], [], [], 0.05)[0]
    go_on.set()
    assert reader.collect() == [("ticket", False)]
    assert reader.holds(1, EVERY_PAGE[:2])
    assert reader.read(source, EVERY_PAGE) and reader.holds(1, EVERY_PAGE)
    assert listeners() == agents


def test_a_kill_fails_the_read_and_the_successor_is_not_taken_for_the_dead(keep, new_folder, monkeypatch):
    folder, reader = new_folder(), keep(Reader(backend="NIXL"))
    owner = keep(OwnerProcess(1, folder, backend="NIXL"))
    assert reader.read(owner.source, [(0, 0)])
    owner.freeze()
    assert reader.read(owner.source, [(1, 1)]), "the owner takes no part"
    with monkeypatch.context() as patch:
        patch.setattr(NixlLink, "batch_bytes", 1)
        after_each_start(patch, owner.close)
        assert not reader.read(owner.source, EVERY_PAGE)

    successor = keep(Exporter(make_arena(2), folder, None, False, decode(owner.source).tcp_port, backend="NIXL"))
    assert reader.read(successor.source, EVERY_PAGE, "successor")
    assert not reader.read(owner.source, [(2, 2)])
    assert reader.holds(2, EVERY_PAGE)


def test_it_listens_on_loopback_sleeps_when_idle_and_leaves_nothing(new_folder):
    def held():
        gc.collect()
        segments = sum(name in Path("/proc/self/maps").read_text() for name in ("ucx_shm", "SYSV"))
        return {thread.id for thread in process.threads()}, process.num_fds(), segments

    def wake_ups(threads):
        return sum(sum(psutil.Process(thread).num_ctx_switches()) for thread in threads)

    def cpu_sec(threads):
        return sum(each.user_time + each.system_time for each in process.threads() if each.id in threads)

    process, arena, reader = psutil.Process(), make_arena(1), Reader(backend="NIXL")
    # The first agent of a process opens descriptors that UCX keeps.
    Exporter(arena, new_folder(), None, False, backend="NIXL").close()
    before, others = held(), listeners()
    exporter = Exporter(arena, new_folder(), None, False, backend="NIXL")
    assert reader.read(exporter.source, EVERY_PAGE)
    assert [address.ip for address in listeners() - others] == [HOST] * 3  # ours, and each side's agent

    threads = held()[0] - before[0]
    spent_sec, woken = cpu_sec(threads), wake_ups(threads)
    select.select([], [], [], 5 * IDLE_WAKE_USEC / 1e6)
    assert cpu_sec(threads) - spent_sec < 0.05 and wake_ups(threads) - woken < 100

    reader.copier.read("ticket", "owner", HOST, exporter.source, EVERY_PAGE * 100)
    exporter.close()
    reader.collect()
    wait_until(lambda: held() == before)
    reader.close()


def test_registering_touches_no_page(keep, new_folder):
    arena = allocate_arena(make_setup(), KvCacheConfig(), 1 << 30, shared=True)
    keep(Exporter(arena, new_folder(), None, False, backend="NIXL"))
    assert os.fstat(arena.descriptor).st_blocks == 0
