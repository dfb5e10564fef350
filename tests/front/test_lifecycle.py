"""Starting and ending an `LLM`."""

import os
import signal
import stat
import subprocess
import sys
import tempfile

import psutil
import pytest

from ekiden import LLM, StartupError, WorkerError
from ekiden.front import launch
from tests.front import scripted_worker
from tests.front.helpers import eventually, write_model

pytestmark = pytest.mark.usefixtures("scripted", "nothing_is_left")


def worker_pid(llm):
    return llm.cluster_info()["workers"][0]["pid"]


def test_shutdown_fails_requests_in_flight_and_later_ones(model, temp_folder):
    llm = LLM(model)
    assert [stat.S_IMODE(entry.stat().st_mode) for entry in os.scandir(temp_folder)] == [0o700]
    assert os.getsid(worker_pid(llm)) != os.getsid(0)
    result = llm.generate_async([9], cache_salt="hold")
    llm.shutdown()
    llm.shutdown()
    for call in (result.result, lambda: llm.generate([9])):
        with pytest.raises(WorkerError, match="shut down"):
            call()


def test_dropping_the_last_reference_shuts_down(model):
    llm = LLM(model)
    pid, result = worker_pid(llm), llm.generate([9])
    del llm
    assert result.finished and not psutil.pid_exists(pid)


def test_a_frozen_worker_is_killed(model, monkeypatch):
    monkeypatch.setattr(launch, "EXIT_GRACE_SEC", 0.2)
    with LLM(model) as llm:
        pid = worker_pid(llm)
        os.kill(pid, signal.SIGSTOP)
        llm.generate_async([9])
    eventually(lambda: not psutil.pid_exists(pid))


def test_a_long_temp_path_does_not_break_the_socket(model, tmp_path, monkeypatch):
    (long := tmp_path / ("x" * 120)).mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(long))
    with LLM(model) as llm:
        assert llm.generate([9]).finished


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("exit 3", "exited with code 3"),
        ("kill -KILL $$", "lack of memory"),
        ("""read line; echo '{"type": "Failed", "message": "no luck"}'""", "^no luck$"),
    ],
)
def test_a_worker_that_fails_to_start(model, monkeypatch, script, message):
    monkeypatch.setattr(launch, "WORKER_COMMAND", ("sh", "-c", script))
    with pytest.raises(StartupError, match=message):
        LLM(model)


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("config.json", None, "no config.json"),
        ("config.json", "{", "config.json"),
        ("config.json", '{"architectures": ["BertModel"]}', "BertModel"),
        ("generation_config.json", '{"top_p": 7}', "generation_config.json.*top_p"),
        ("tokenizer.json", None, "no tokenizer.json"),
        ("tokenizer.json", "[]", "tokenizer.json"),
    ],
)
def test_a_bad_file_is_named(model, file, content, message):
    (model / file).unlink()
    if content:
        (model / file).write_text(content)
    with pytest.raises(StartupError, match=message):
        LLM(model)


def test_options_that_name_files(model, tmp_path):
    other = write_model(tmp_path / "other", template="other")
    (model / "tokenizer.json").unlink()
    with LLM(model, tokenizer=other) as llm:
        assert llm.chat([{"role": "user", "content": "hi"}]).prompt == "other"
    with pytest.raises(StartupError, match=r"missing\.jinja"):
        LLM(other, chat_template="missing.jinja")


@pytest.mark.slow
def test_a_script_without_shutdown_exits_clean_and_never_imports_torch(model, temp_folder):
    script = f"""
import pkgutil, sys, threading
import ekiden
assert "ekiden.front" not in sys.modules
import ekiden.cli, ekiden.front.launch
for module in pkgutil.walk_packages(ekiden.front.__path__, "ekiden.front."):
    __import__(module.name)
assert threading.active_count() == 1
ekiden.front.launch.WORKER_COMMAND = {scripted_worker.COMMAND}
llm = ekiden.LLM({str(model)!r})
llm.chat([{{"role": "user", "content": "hi"}}])
llm.generate_async([9], cache_salt="hold")
assert "torch" not in sys.modules
print(llm.cluster_info()["workers"][0]["pid"])
"""
    environment = {**os.environ, "TMPDIR": temp_folder}
    ran = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, env=environment)
    assert (ran.returncode, ran.stderr) == (0, "")
    assert not psutil.pid_exists(int(ran.stdout))
