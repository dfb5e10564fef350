"""Requests while their grammars compile."""

import json
import select
import threading
from contextlib import closing

import pytest
from msgspec import structs

from ekiden.core.config import parse_options
from ekiden.core.messages import Cancel, Launch, Stats
from ekiden.core.spec import parse_spec
from ekiden.worker.grammars import compiler, gate, vocabulary
from tests.front.helpers import write_model
from tests.support.driver import request

pytestmark = pytest.mark.slow

A, B = b"a", b"b"


class Engine:
    """Notes the requests that reach it."""

    idle, has_deadlines = True, False

    def __init__(self):
        self.submits = []

    def receive(self, client, message, now_sec):
        if not isinstance(message, Cancel):
            self.submits.append((client, message.id))

    def drop_client(self, client, now_sec):
        pass

    def stats(self):
        return Stats()

    def take_updates(self):
        return {}


class Rig:
    """A grammar that holds "slow" compiles only once `go` is set."""

    def __init__(self, launch):
        self.engine, self.go, self.compiled = Engine(), threading.Event(), []
        self.gate = gate.Gate(self.engine, compiler.Compiler(launch))

    def submit(self, id_, word, client=A, **fields):
        submit = request([1], max_tokens=1, grammar=word and f"start: {word}", **fields)
        self.gate.receive(client, structs.replace(submit, id=id_), 0.0)

    def wait(self, left=0):
        while self.gate.stats().waiting > left:
            assert select.select([self.gate], [], [], 60)[0]
            self.gate.release()

    def refusals(self):
        updates = self.gate.take_updates().values()
        return [(one.id, one.reason, one.message) for update in updates for one in update.finished]

    def close(self):
        self.go.set()
        self.gate.close()


@pytest.fixture
def launch(tmp_path):
    spec = parse_spec(json.loads((write_model(tmp_path) / "config.json").read_text()))
    return Launch(str(tmp_path), spec, parse_options({}), "", 0, tokenizer_file=str(tmp_path / "tokenizer.json"))


@pytest.fixture
def rig(launch, monkeypatch):
    def compile(self, grammar, compile=vocabulary.Vocabulary.compile):
        rig.compiled.append(grammar.removeprefix("start: "))
        assert "slow" not in grammar or rig.go.wait(60)
        return compile(self, grammar)

    monkeypatch.setattr(vocabulary.Vocabulary, "compile", compile)
    monkeypatch.setattr(compiler, "MASK_THREADS", 1)
    with closing(Rig(launch)) as rig:
        yield rig


def test_nothing_starts_before_the_first_grammar(rig):
    rig.submit(0, None)
    assert rig.engine.submits == [(A, 0)]
    assert not [thread for thread in threading.enumerate() if "grammar" in thread.name]


def test_a_slow_grammar_holds_up_only_its_own_requests_and_compiles_once(rig):
    for id_, word in enumerate(['"slow"', None, '"slow"', '"quick"']):
        rig.submit(id_, word)
    rig.wait(left=2)
    assert rig.engine.submits == [(A, 1), (A, 3)] and not rig.gate.idle
    rig.go.set()
    rig.wait()
    rig.submit(4, '"slow"')
    assert [id_ for _, id_ in rig.engine.submits] == [1, 3, 0, 2, 4] and rig.gate.idle
    assert sorted(rig.compiled) == ['"quick"', '"slow"']


def test_cancelling_dropping_and_repeating_an_id_while_compiling(rig):
    rig.submit(0, '"slow"')
    rig.submit(0, None)
    rig.submit(1, '"slow"')
    rig.submit(1, '"slow" nonsense', B)
    rig.submit(2, '"unwanted"', B)  # both threads are taken
    rig.submit(3, '"wanted again"')
    rig.gate.receive(A, Cancel(1), 0.0)
    rig.gate.receive(A, Cancel(3), 0.0)
    rig.gate.drop_client(B, 0.0)
    rig.submit(4, '"wanted again"')
    assert rig.gate.stats().waiting == 2
    rig.go.set()
    rig.wait()
    assert sorted(rig.engine.submits) == [(A, 0), (A, 4)] and not rig.refusals()
    assert '"unwanted"' not in rig.compiled and rig.gate.idle


def test_a_request_waits_only_so_long(rig):
    rig.submit(0, '"slow"')
    rig.gate.tick(gate.COMPILE_TIMEOUT_SEC)
    assert not rig.refusals()
    rig.gate.tick(gate.COMPILE_TIMEOUT_SEC + 1)
    assert rig.refusals() == [(0, "error", "the grammar was not compiled within 30 s")] and rig.gate.idle


@pytest.mark.parametrize(("word", "cause"), [("nonsense", "nonsense"), ("x" * 2**21, "at most")], ids=["bad", "huge"])
def test_a_refusal_names_its_cause_and_logs_nothing(rig, capfd, word, cause):
    for id_ in range(2):
        rig.submit(id_, word)
        rig.wait()
        [(refused, reason, message)] = rig.refusals()
        assert (refused, reason) == (id_, "invalid") and cause in message
    assert len(rig.compiled) <= 1 and not rig.engine.submits and capfd.readouterr() == ("", "")


@pytest.mark.parametrize("text", [None, "{", "{}", '{"added_tokens": [{"id": 1, "special": true}]}'])
def test_a_tokenizer_that_is_missing_or_of_no_use(rig, launch, tmp_path, text):
    (tmp_path / "tokenizer.json").write_text(text or "")
    launch.tokenizer_file = text and launch.tokenizer_file
    rig.submit(0, '"a"')
    rig.wait()
    [(_, reason, message)] = rig.refusals()
    assert reason == "invalid" and "tokenizer cannot be used" in message


def test_the_cache_is_bounded_and_divided_by_salt(rig, monkeypatch):
    monkeypatch.setattr(compiler, "MAX_CACHED", 2)
    monkeypatch.setattr(vocabulary, "MAX_COPIES", 4)
    for id_, letter in enumerate("abacabaaA"):
        rig.submit(id_, f'"{letter.lower()}"', cache_salt="other" * letter.isupper())
        rig.wait()
    assert "".join(rig.compiled).replace('"', "") == "abcbaa"


def test_a_repeated_grammar_gets_a_lexer_for_each_thread_of_masks(launch):
    with closing(compiler.Compiler(launch)) as one:
        futures = [one.compile('start: "a"', "") for _ in range(20)]
        assert len({future.result() for future in futures}) == vocabulary.MASK_THREADS
