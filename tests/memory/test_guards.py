"""Strangers, junk and tampering, on loopback."""

import os
import random
import select
import socket
import struct
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from threading import Thread

import pytest

from ekiden.worker.memory import cipher, exporter, wire
from tests.memory.peers import HOST, PAGES, PATIENCE_SEC, Reader, altered, decode, pattern

HANDSHAKE_BYTES = 2 * wire.TOKEN_BYTES
PAGE_BYTES = 3 * 12 * 1024
FIRST_PAGE = (0, PAGE_BYTES)


def connect(source, family=socket.AF_INET):
    connection = socket.socket(family)
    connection.connect((HOST, decode(source).tcp_port) if family == socket.AF_INET else decode(source).socket_path)
    return connection


def heard_until_dropped(connection):
    """The number of bytes. No descriptor may come with them."""
    total = 0
    connection.settimeout(PATIENCE_SEC)
    with suppress(ConnectionResetError):
        while (message := connection.recvmsg(1 << 20, 64))[0]:
            assert not message[1]
            total += len(message[0])
    return total


def request(*spans):
    """Of (offset, size) in the owner's arena."""
    return (24 * len(spans)).to_bytes(wire.LENGTH_BYTES) + b"".join(
        struct.pack("<3q", at, 0, size) for at, size in spans
    )


class Impostor:
    """Takes one connection in an owner's place. `source` leads to it."""

    def __init__(self, source, behave):
        self.listener = socket.create_server((HOST, 0))
        self.source = altered(source, tcp_port=self.listener.getsockname()[1])
        self.thread = Thread(target=self.run, args=(behave,))
        self.thread.start()

    def run(self, behave):
        with suppress(OSError), self.listener.accept()[0] as connection:
            behave(connection)

    def close(self):
        wire.hang_up(self.listener)
        self.thread.join()
        self.listener.close()


def relay(source, edit_to_owner=None, edit_to_reader=None):
    """An edit maps (the offset of a byte, all that was sent so far) to the byte that is passed on."""

    def behave(reader):
        with connect(source) as owner:
            routes = {reader: (owner, edit_to_owner, bytearray()), owner: (reader, edit_to_reader, bytearray())}
            while data := (sender := select.select([reader, owner], [], [])[0][0]).recv(1 << 16):
                receiver, edit, sent = routes[sender]
                sent += data
                receiver.sendall(
                    bytes(edit(at, sent) for at in range(len(sent) - len(data), len(sent))) if edit else data
                )

    return Impostor(source, behave)


def flip(offset):
    return lambda at, sent: sent[at] ^ (at == offset)


def shift_second_request(at, sent):
    """Its offset is changed by 256. Only on an unguarded link does its length show."""
    tags = 0 if sent.startswith((24).to_bytes(wire.LENGTH_BYTES), HANDSHAKE_BYTES) else 3 * cipher.TAG_BYTES
    return sent[at] ^ (at == HANDSHAKE_BYTES + len(request(FIRST_PAGE)) + wire.LENGTH_BYTES + tags + 1)


def repeat_first_frame(at, sent):
    frame_bytes = PAGE_BYTES + cipher.TAG_BYTES
    return sent[at - frame_bytes if at >= HANDSHAKE_BYTES + frame_bytes else at]


@pytest.mark.parametrize("guarded", [False, True])
@pytest.mark.parametrize(
    "edits",
    [
        {"edit_to_reader": flip(HANDSHAKE_BYTES + PAGE_BYTES + 100)},
        {"edit_to_owner": shift_second_request},
        {"edit_to_reader": repeat_first_frame},
    ],
    ids=["payload", "request", "replay"],
)
def test_tampering_with_the_second_read_fails_it(export, keep, edits, guarded):
    source = keep(relay(export(1, guarded).source, **edits)).source
    reader = keep(Reader(tcp_only=True))
    assert reader.read(source, [(0, 0)])
    good = reader.read(source, [(2, 2)])
    if guarded:
        assert not good
    else:  # the edit is real
        assert not good or not reader.holds(1, [(0, 0), (2, 2)])


@pytest.mark.parametrize("guarded", [False, True])
def test_the_wire_never_shows_the_secret_and_when_guarded_no_page(export, keep, guarded):
    def note(at, sent):
        streams[id(sent)] = sent
        return sent[at]

    source, streams = export(1, guarded).source, {}
    path, reader = keep(relay(source, note, note)), keep(Reader(tcp_only=True))
    assert reader.read(path.source, [(0, 0)]) and reader.read(path.source, [(0, 1)])
    requests, pages = sorted(streams.values(), key=len)
    assert decode(source).secret not in requests + pages
    assert (pattern(1, reader.arena)[0, :4].numpy().tobytes() in pages) != guarded
    # The same page twice: a key and nonce that were used again would show as the same bytes.
    assert pages.count(pages[HANDSHAKE_BYTES : HANDSHAKE_BYTES + 32]) == (1 if guarded else 2)


@pytest.mark.parametrize("trick", ["none", "reordered", "reflected", "from another connection"])
def test_a_guarded_frame_is_good_only_in_its_own_place(export, keep, trick):
    def join():
        ours, theirs = keep(socket.create_connection(listener.getsockname())), keep(listener.accept()[0])
        with ThreadPoolExecutor() as pool:
            return pool.map(wire.Channel, (ours, theirs), (source, source), ("reader", "owner"))

    def intercept(sender, receiver):
        sender.send([memoryview(b"page")])
        return receiver.connection.recv(4 + cipher.TAG_BYTES, socket.MSG_WAITALL)

    source, listener = decode(export(1, guarded=True).source), keep(socket.create_server((HOST, 0)))
    (reader, owner), (other_reader, other_owner), received = join(), join(), bytearray(4)
    frames = {
        "none": intercept(owner, reader),
        "reordered": intercept(owner, reader),
        "reflected": intercept(reader, owner),
        "from another connection": intercept(other_owner, other_reader),
    }
    owner.connection.sendall(frames[trick])
    with nullcontext() if trick == "none" else pytest.raises(ConnectionError, match="altered"):
        reader.receive([memoryview(received)])
    assert (received == b"page") == (trick == "none")


@pytest.mark.parametrize("tcp_only", [False, True])
def test_a_wrong_secret_reads_nothing_even_beside_a_good_link(export, keep, tcp_only):
    source, reader = export(1).source, keep(Reader(tcp_only))
    assert reader.read(source, [(0, 0)])
    assert not reader.read(altered(source, secret=os.urandom(32)), [(1, 1)])
    assert reader.holds(1, [(0, 0)])


def reflect_handshake(connection):
    for _ in range(2):
        connection.sendall(connection.recv(wire.TOKEN_BYTES, socket.MSG_WAITALL))


def test_an_owner_that_echoes_the_readers_proof_is_not_believed(export, keep):
    impostor = keep(Impostor(export(1).source, lambda it: (reflect_handshake(it), it.sendall(bytes(PAGE_BYTES)))))
    reader = keep(Reader(tcp_only=True))
    assert not reader.read(impostor.source, [(0, 0)])
    assert reader.holds(1, [])


@pytest.mark.parametrize("family", [socket.AF_INET, socket.AF_UNIX])
def test_strangers_get_no_page_and_no_descriptor(export, keep, family):
    source = export(1).source
    reflect_handshake(mirror := keep(connect(source, family)))
    with suppress(ConnectionError):
        mirror.sendall(request(FIRST_PAGE))
    assert heard_until_dropped(mirror) == 0
    (junk := keep(connect(source, family))).sendall(random.Random(0).randbytes(HANDSHAKE_BYTES) + request(FIRST_PAGE))
    assert heard_until_dropped(junk) <= HANDSHAKE_BYTES
    assert keep(Reader(tcp_only=family == socket.AF_INET)).read(source, [(0, 0)])


@pytest.mark.parametrize(
    "frame",
    [
        request(FIRST_PAGE, (PAGES * PAGE_BYTES, 256)),
        request((-256, 256)),
        request((256, PAGE_BYTES)),
        request((256, 2**63 - 256)),
        request((256, -256)),
        request((0, 0)),
        request((8, 256)),
        request((0, 8)),
        request(),
        (1).to_bytes(wire.LENGTH_BYTES) + b"!",
        random.Random(0).randbytes(100),
    ],
    ids=[
        "high",
        "negative",
        "two pages",
        "overflow",
        "backwards",
        "empty",
        "odd offset",
        "odd size",
        "none",
        "cut",
        "junk",
    ],
)
def test_a_reader_that_asks_for_no_such_bytes_is_dropped(export, keep, frame):
    source = export(1).source
    wire.Channel(connection := keep(connect(source)), decode(source), "reader").send([memoryview(frame)])
    assert heard_until_dropped(connection) == 0
    assert keep(Reader(tcp_only=True)).read(source, [(0, 0)])


def test_silent_and_stalled_connections_lock_no_reader_out(export, keep):
    source = export(1).source
    stalled = wire.Channel(keep(connect(source)), decode(source), "reader")
    stalled.send([memoryview(request(*[FIRST_PAGE] * 512))])
    silent = [keep(connect(source)) for _ in range(exporter.MAX_STRANGERS + 1)]
    assert heard_until_dropped(silent[0]) <= wire.TOKEN_BYTES
    assert keep(Reader(tcp_only=True)).read(source, [(0, 0)])


def test_each_side_gives_up_on_a_stall(export, keep, monkeypatch):
    monkeypatch.setattr(wire, "FRAME_SEC", 0.05)
    source = export(1).source
    wire.Channel(connection := keep(connect(source)), decode(source), "reader").send(
        [memoryview(request(FIRST_PAGE)[:-1])]
    )
    assert heard_until_dropped(connection) == 0
    mute = keep(Impostor(source, lambda it: (wire.Channel(it, decode(source), "owner"), heard_until_dropped(it))))
    assert not keep(Reader(tcp_only=True)).read(mute.source, [(0, 0)])
    monkeypatch.setattr(wire, "HANDSHAKE_SEC", 0.05)
    assert heard_until_dropped(keep(connect(source))) == wire.TOKEN_BYTES


def test_a_reader_past_the_limit_fails_and_the_others_go_on(export, keep, monkeypatch):
    monkeypatch.setattr(exporter, "MAX_READERS", 1)
    source, first, second = export(1).source, keep(Reader(tcp_only=True)), keep(Reader(tcp_only=False))
    assert first.read(source, [(0, 0)])
    assert not second.read(source, [(0, 0)])
    assert first.read(source, [(1, 1)])
