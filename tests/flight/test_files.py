"""The ring, its folders and its readers, with no worker."""

import json
import os
import random
import resource
import struct
from contextlib import closing, contextmanager, suppress

import pytest

from ekiden.core.errors import EkidenError
from ekiden.core.handoff.messages import Abandon
from ekiden.core.messages import Stats
from ekiden.core.plan import Plan
from ekiden.flight import runs
from ekiden.flight.format import EVENT, HEADER_BYTES, Kind
from ekiden.flight.reader import RecordError, read_record
from ekiden.flight.worker_recorder import WorkerRecorder
from tests.flight.helpers import inspect, processes


@contextmanager
def recording(steps=0, slots=64):
    with closing(WorkerRecorder(slots)) as recorder:
        recorder.open()
        for step in range(1, steps + 1):
            recorder.enter(Kind.SCHEDULE, step)
            recorder.batch(step, Plan(slots=[0, 1], tokens=[5] * step), Stats(preemptions=step // 2, pages_held=7))
            recorder.enter(Kind.COMPUTE, step)
        yield recorder


def ended_record(steps=0):
    with recording(steps) as recorder:
        return recorder.path


def enter_run(monkeypatch, number):
    monkeypatch.setenv(runs.RUN_VARIABLE, f"run-0-0-{number}")


def overwrite(path, offset, data):
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(data)


def test_the_ring_wraps_and_keeps_the_latest(root):
    size, path = ended_record().stat().st_size, ended_record(steps=1000)
    assert path.stat().st_size == size
    assert len(read_record(path).events) == 64
    [worker] = processes(path, "--last", 3)
    facts = [(one["step"], one["tokens"], one["sequences"], one["preempted"]) for one in worker["steps"]]
    assert facts == [(998, 998, 2, 1), (999, 999, 2, 0), (1000, 1000, 2, 1)]


def test_format_1_stays_readable(tmp_path):
    """Written out byte by byte, with a field and a kind of some later release."""
    header = b'{"process":"worker","pid":5,"started_ns":0,"started_unix_ns":0,"later":1}'
    events = [(0, 0, 0, 0, 0), (1, 10, 32, 9, 3), (2, 20, 6, 9, 0), (3, 30, 999, 9, 0)]
    ring = b"".join(struct.pack("<QqIqI24xQ", *event, event[0]) for event in events)
    path = tmp_path / "old.flight"
    path.write_bytes((b"EKIDENFR\1\0\0\0\4\0\0\0" + header).ljust(4096, b"\0") + ring + b"how\nstacks\0\0")
    [worker] = processes(path)
    assert (worker["position"]["step"], worker["position"]["phase"]) == (9, "compute")
    assert (worker["steps"][0]["sequences"], worker["ending"], worker["stacks"]) == (3, "how", "stacks")


def test_a_torn_event_is_left_out(root):
    path = ended_record(steps=1)
    overwrite(path, HEADER_BYTES + 4 * EVENT.size - 8, bytes(8))
    assert [event.kind for event in read_record(path).events] == [Kind.SCHEDULE, Kind.BATCH]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.write_bytes(b""), "not a flight record"),
        (lambda path: path.write_text("hello " * 1000), "not a flight record"),
        (lambda path: os.truncate(path, HEADER_BYTES + 100), "cut short"),
        (lambda path: overwrite(path, 8, b"\2"), "has format 2"),
        (lambda path: overwrite(path, 20, b"\xff\0"), "header cannot be read"),
        (lambda path: path.unlink(), "no flight record"),
    ],
)
def test_a_damaged_file_is_named_and_hides_no_other(root, damage, message):
    path, other = ended_record(), ended_record()
    damage(path)
    with pytest.raises(RecordError, match=message):
        inspect(path)
    assert [one["file"] for one in processes()] == [str(other)]


def test_random_damage_gives_a_reading_or_a_message(root, tmp_path):
    path, rng = ended_record(steps=30), random.Random(0)
    whole = path.read_bytes()
    for _ in range(60):
        path.write_bytes(whole)
        for _ in range(100):
            overwrite(path, HEADER_BYTES + rng.randrange(65 * EVENT.size), rng.choice([b"\x1b", rng.randbytes(1)]))
        overwrite(path, rng.randrange(300), rng.randbytes(1))
        with suppress(RecordError):
            assert "\x1b" not in inspect(path, "--perfetto", tmp_path / "trace.json")


def test_a_peer_cannot_break_the_recorder(root):
    with recording() as recorder:
        recorder.transfer(Abandon(("\x1b駅" * 99, -(2**63))))
        assert [one["kind"] for one in processes()[0]["transfers"]] == ["miss"]


def test_the_first_cause_of_an_end_stands(root):
    with recording() as recorder:
        recorder.end("it failed")
        recorder.end("it was dismissed")
    assert [(one["ending"], one["stacks"]) for one in processes()] == [("it failed", "")]


def test_a_header_cannot_give_orders_to_the_terminal(root):
    with recording() as recorder:
        recorder.describe(device="\x1b[2J")
        assert "(?[2J, rank 0" in inspect(root)


def test_a_folder_that_cannot_be_read_is_not_called_empty(tmp_path):
    (tmp_path / "loop").symlink_to("loop")  # as root, whom no mode keeps out
    with pytest.raises(RecordError, match="symbolic links"):
        inspect(tmp_path / "loop")


def test_the_folder_may_be_given_with_a_tilde(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv(runs.ROOT_VARIABLE, "~/flight")
    monkeypatch.chdir(tmp_path)
    assert ended_record().parents[1] == tmp_path / "flight"


def test_records_are_private(root):
    path = ended_record()
    assert [one.stat().st_mode & 0o077 for one in (path, path.parent, root)] == [0, 0, 0]


@pytest.mark.parametrize("limit", ["MAX_RUNS", "MAX_BYTES"])
def test_old_runs_are_pruned_but_no_live_one(root, monkeypatch, limit):
    enter_run(monkeypatch, 0)
    with recording() as live:
        monkeypatch.setattr(runs, limit, 2 if limit == "MAX_RUNS" else 2 * live.path.stat().st_size)
        (root / "notes").mkdir()
        for number in range(1, 7):
            os.utime(runs.this_run(), (number, number))
            enter_run(monkeypatch, number)
            latest = ended_record()
        kept = sorted(path.name for path in root.iterdir())
        assert kept == ["notes", "run-0-0-0", "run-0-0-4", "run-0-0-5", "run-0-0-6"]
        assert [one["file"] for one in processes()] == [str(latest)]


def test_restarts_do_not_grow_a_live_run_for_ever(root, monkeypatch):
    monkeypatch.setattr(runs, "MAX_ENDED_IN_RUN", 2)
    with recording() as live:
        for _ in range(6):
            ended_record()
        assert len(runs.list_records(runs.this_run())) == 4
        assert live.path.exists()


@contextmanager
def no_room(root):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@contextmanager
def no_folder(root):
    root.touch()
    yield


@pytest.mark.parametrize("trouble", [no_room, no_folder])
def test_a_disk_that_takes_nothing_costs_one_warning(root, caplog, trouble):
    with trouble(root), recording(steps=100, slots=32768) as recorder:
        recorder.end("fine")
    assert len(caplog.messages) == 1 and "keeps no flight record" in caplog.messages[0]
    assert not list(root.glob("*/*"))


def test_the_timeline_has_every_process_on_one_clock(root, tmp_path):
    ended_record(steps=2), ended_record(steps=2)
    inspect("--perfetto", tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert {event["ph"] for event in events} == {"M", "X", "C", "i"}
    slices = [event for event in events if event["ph"] == "X"]
    assert [(one["pid"], one["args"]["step"]) for one in slices if one["name"] == "compute"] == [
        (pid, step) for pid in (1, 2) for step in (1, 2)
    ]
    assert [one["ts"] for one in slices] == sorted(one["ts"] for one in slices)
    assert slices[0]["ts"] + slices[0]["dur"] == pytest.approx(slices[1]["ts"])
    with pytest.raises(EkidenError, match="cannot write"):
        inspect("--perfetto", tmp_path / "missing" / "trace.json")
