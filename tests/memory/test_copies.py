"""Reads between healthy peers."""

import ctypes
import gc
import os
import random
import select
import threading

import psutil
import pytest
import torch

from ekiden.core.config import KvCacheConfig
from ekiden.core.errors import StartupError
from ekiden.worker.memory import wire
from ekiden.worker.memory.arena import Arena, allocate_arena
from ekiden.worker.memory.copier import Copier
from ekiden.worker.memory.exporter import Exporter
from tests.memory.peers import HOST, PAGES, Reader, altered, decode, make_arena, make_setup, mapped_arenas, wait_until
from tests.support.backends import needs_gpu

both_transports = pytest.mark.parametrize("tcp_only", [False, True], ids=["shared", "tcp"])


def scattered(pages):
    """Two thirds of the pages: a run that is contiguous on both sides, one that is on ours alone, and the rest."""
    rng, count = random.Random(0), pages * 2 // 3 - 8
    rest = zip(rng.sample(range(pages), count), rng.sample(range(8, pages), count), strict=True)
    return [(pages - 4, 0), (pages - 3, 1), (pages - 2, 2), (pages - 1, 3), (7, 4), (5, 5), (3, 6), (3, 7), *rest]


@pytest.mark.parametrize(("pages", "layers"), [(900, 1), (24, 96)], ids=["many-requests", "many-frames"])
@pytest.mark.parametrize(("tcp_only", "guarded"), [(False, False), (True, False), (True, True)])
@pytest.mark.parametrize(
    ("theirs", "ours"),
    [("cpu", "cpu")]
    + [pytest.param(*pair, marks=needs_gpu) for pair in [("cuda", "cuda"), ("cuda", "cpu"), ("cpu", "cuda")]],
)
def test_the_named_pages_arrive_and_no_others(export, keep, theirs, ours, tcp_only, guarded, pages, layers):
    source = export(1, guarded, device=theirs, pages=pages, layers=layers).source
    reader, pairs = keep(Reader(tcp_only, device=ours, pages=pages, layers=layers)), scattered(pages)
    assert reader.read(source, pairs)
    assert reader.holds(1, pairs)
    transport = "shared" if theirs == ours and not tcp_only else "tcp"
    assert reader.copier.bytes_by_transport == {transport: len(pairs) * reader.arena.page_bytes}


@both_transports
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
def test_a_page_is_opaque_bytes_of_any_dtype_and_as_few_as_256(keep, new_folder, device, tcp_only):
    def recut(arena):
        return Arena(arena.tensor.view(torch.float8_e4m3fn).view(-1, 256), os.dup(arena.descriptor))

    theirs, ours, pairs = recut(make_arena(1, device)), recut(make_arena(2, device)), scattered(100)
    expected = ours.tensor.view(torch.uint8).clone()
    for source, target in pairs:
        expected[target] = theirs.tensor.view(torch.uint8)[source]
    assert expected[0].ne(ours.tensor.view(torch.uint8)[0]).any()  # also waits for a GPU
    copier = keep(Copier(ours, "TCP" if tcp_only else "DEFAULT"))
    copier.read("ticket", "owner", HOST, keep(Exporter(theirs, new_folder(), None, True)).source, pairs)
    wait_until(lambda: copier.finished() == [("ticket", True)])
    assert torch.equal(ours.tensor.view(torch.uint8), expected)


def test_a_page_that_is_reused_while_it_is_sent_does_not_break_a_guarded_link(keep, new_folder, monkeypatch):
    """Its lease is revoked, which is the verdict's to say. Other reads share the link."""
    arena, move = make_arena(1), wire._move
    first_word = arena.tensor.view(-1).view(torch.int64).numpy()[:1]
    monkeypatch.setattr(wire, "_move", lambda *arguments: (move(*arguments), first_word.__iadd__(1)))
    assert keep(Reader(tcp_only=True)).read(keep(Exporter(arena, new_folder(), None, True)).source, [(0, 0)])


def test_a_shared_arena_is_sized_as_a_private_one_and_starts_untouched():
    arguments = (make_setup(), KvCacheConfig(), 1 << 30)
    arena, private = allocate_arena(*arguments, shared=True), allocate_arena(*arguments, shared=False).tensor
    assert (arena.tensor.shape, arena.tensor.dtype) == (private.shape, private.dtype)
    assert os.fstat(arena.descriptor).st_blocks == 0
    with pytest.raises(StartupError, match="too little memory"):
        allocate_arena(make_setup(), KvCacheConfig(), 1000, shared=True)


@needs_gpu
@pytest.mark.slow
def test_gpu_memory_is_refused_when_short_and_given_back_when_dropped():
    free, total = torch.cuda.mem_get_info()
    with pytest.raises(StartupError, match="too little memory"):
        allocate_arena(make_setup("cuda", layers=100), KvCacheConfig(), total * 2, shared=True)
    arena = allocate_arena(make_setup("cuda"), KvCacheConfig(), 4 << 30, shared=True)
    assert torch.cuda.mem_get_info()[0] < free - (3 << 30)
    del arena
    assert torch.cuda.mem_get_info()[0] > free - (1 << 30)


def test_without_memfd_pages_go_over_tcp(export, keep, monkeypatch):
    reader = keep(Reader(tcp_only=False))
    with monkeypatch.context() as patch:
        patch.setattr(ctypes, "CDLL", lambda *_, **__: object())
        owner = export(1)
    assert reader.read(owner.source, [(3, 4)])
    assert reader.holds(1, [(3, 4)])
    assert set(reader.copier.bytes_by_transport) == {"tcp"}


@pytest.mark.parametrize("at_that_path", ["nothing", "another owner"])
def test_an_owner_on_another_host_is_read_over_tcp(export, keep, new_folder, at_that_path):
    folder, reader = new_folder(), keep(Reader(tcp_only=False))
    if at_that_path == "another owner":
        keep(Exporter(make_arena(2), folder, None, False))
    assert reader.read(altered(export(1).source, socket_path=str(folder / "arena")), [(3, 4)])
    assert reader.holds(1, [(3, 4)])
    assert set(reader.copier.bytes_by_transport) == {"tcp"}


@both_transports
def test_a_read_that_makes_no_sense_fails_and_writes_nothing(export, keep, tcp_only):
    source, reader = export(1).source, keep(Reader(tcp_only))
    for pair in [(PAGES, 0), (0, PAGES), (-1, 0), (0, -1)]:
        assert not reader.read(source, [(1, 1), pair])
    assert not reader.read(b"junk", [(1, 1)])
    assert not reader.read(export(2, layers=4).source, [(1, 1)], "other pages")
    assert reader.read(source, [])
    assert reader.holds(1, [])


def test_an_abort_does_not_look_through_the_other_reads(export, keep):
    class Ticket:
        __hash__ = object.__hash__

        def __eq__(self, other):
            compared.append(other)
            return self is other

    source, reader, tickets, compared = export(1).source, keep(Reader()), [Ticket() for _ in range(100)], []
    for ticket in tickets:
        reader.copier.read(ticket, "owner", HOST, source, [(0, 0)])
    for ticket in tickets:
        reader.copier.abort(ticket)
    assert [good for _, good in reader.collect(100)] == [False] * 100
    assert len(compared) < 100


@both_transports
def test_in_a_storm_of_aborts_every_read_is_reported_once(export, keep, tcp_only):
    source, reader, rng = export(1).source, keep(Reader(tcp_only)), random.Random(0)
    expected, results = [], []
    for ticket in range(300):
        reader.copier.read(ticket, "owner", HOST, source, [(page, page) for page in range(ticket % PAGES)])
        select.select([], [], [], rng.choice([0, 0, 0.001]))
        if aborted := rng.random() < 0.5:
            reader.copier.abort(ticket)
        expected.append((ticket, not aborted))
        results += reader.copier.finished()
    results += reader.collect(len(expected) - len(results))
    assert sorted(results) == expected
    assert not select.select([reader.copier], [], [], 0)[0]
    assert reader.read(source, every_page := [(page, page) for page in range(PAGES)])
    assert reader.holds(1, every_page)


def test_a_mapping_lasts_until_the_owner_is_forgotten_or_closes(export, keep):
    exporter, reader = export(1), keep(Reader(tcp_only=False))
    gc.collect()
    before = mapped_arenas()
    for end in (lambda: reader.copier.forget("owner"), exporter.close):
        assert reader.read(exporter.source, [(0, 0)]) and reader.read(exporter.source, [(1, 1)])
        assert mapped_arenas() == before + 1
        end()
        wait_until(lambda: mapped_arenas() == before)
    assert not reader.read(exporter.source, [(2, 2)])


@both_transports
@pytest.mark.parametrize("reader_first", [False, True])
def test_closing_leaves_no_thread_descriptor_mapping_or_file(new_folder, tcp_only, reader_first):
    def held():
        return set(threading.enumerate()), psutil.Process().num_fds(), mapped_arenas(), list(folder.iterdir())

    folder = new_folder()
    gc.collect()
    before = held()
    exporter, reader = Exporter(make_arena(1), folder, None, False), Reader(tcp_only)
    assert reader.read(exporter.source, [(0, 0)])
    for ticket in range(20):
        reader.copier.read(ticket, f"owner {ticket % 3}", HOST, exporter.source, scattered(PAGES))
    for side in (reader, exporter) if reader_first else (exporter, reader):
        side.close()
    assert set(threading.enumerate()) == before[0]
    del exporter, reader, side
    gc.collect()
    assert held() == before


def test_an_address_that_is_taken_stops_start_up(export, new_folder):
    with pytest.raises(StartupError, match="cannot offer KV pages"):
        Exporter(make_arena(2), new_folder(), None, False, decode(export(1).source).tcp_port)
