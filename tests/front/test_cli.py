"""Flags, YAML and the commands, on the scripted worker."""

import signal
import socket
import subprocess
import sys

import openai
import psutil
import pytest
import typer

import ekiden
from ekiden import StartupError, cli
from ekiden.cli.flags import engine_flags
from ekiden.front.text.tokenizer import Tokenizer
from tests.front.helpers import (
    EKIDEN,
    SCRIPTED_EKIDEN,
    USES_COMPLETIONS,
    disaggregated,
    eventually,
    serve,
    submits,
    write_model,
)

pytestmark = USES_COMPLETIONS


@pytest.fixture
def options_of(tmp_path):
    app, seen = typer.Typer(context_settings=cli.app.info.context_settings), []

    @app.command()
    @engine_flags
    def command(*, options):
        seen.append(options)

    def parse(*arguments, yaml=None):
        if yaml is not None:
            (tmp_path / "options.yaml").write_bytes(yaml)
            arguments += ("--config", str(tmp_path / "options.yaml"))
        app(list(arguments), standalone_mode=False)
        return seen.pop()

    return parse


def test_flags_take_either_spelling(options_of):
    options = options_of("--max-batch-size", "3", "--max_num_tokens=9", "--skip-tokenizer_init", "--cp_size", "1")
    assert options == {"max_batch_size": 3, "max_num_tokens": 9, "skip_tokenizer_init": True}


def test_a_flag_turns_off_what_is_on_by_default(options_of):
    assert options_of("--no-enable-chunked-prefill") == {"enable_chunked_prefill": False}


def test_a_flag_beats_the_file(options_of):
    yaml = b"dtype: float16\nmax_seq_len: 9\nkv_cache_config: {max_tokens: 64, free_gpu_memory_fraction: 0.2}"
    options = options_of("--dtype", "float32", "--free_gpu_memory_fraction", "0.5", yaml=yaml)
    assert (options["dtype"], options["max_seq_len"]) == ("float32", 9)
    assert options["kv_cache_config"] == {"max_tokens": 64, "free_gpu_memory_fraction": 0.5}


def test_set_beats_a_flag_which_beats_any_spelling_in_the_file(options_of):
    flags = ("--kv-cache-free-gpu-memory-fraction", "0.5", "--max_seq_len", "8", "--set", "max_seq_len=016")
    options = options_of(*flags, "--set", "kv_cache_config.max_tokens=1e3", yaml=b"free_gpu_memory_fraction: 0.2")
    cache = options["kv_cache_config"]
    assert (options["max_seq_len"], cache["free_gpu_memory_fraction"], cache["max_tokens"]) == (16, 0.5, 1000)


def test_set_beats_a_servers_own_flags_too():
    app, seen = typer.Typer(), []

    @app.command()
    @engine_flags
    def command(server_role: str = "", *, options, registry):
        seen.append(options)

    flags = "--drain_timeout_sec 1 --set drain_timeout_sec=2 --allowed_host a --allowed_hosts b"
    for arguments in (flags.split(), []):
        app(arguments, standalone_mode=False)
    assert seen == [{"drain_timeout_sec": 2, "allowed_hosts": ("a", "b")}, {}]


def test_flags_for_tensorrt_llms_internals_are_logged_once(options_of, caplog):
    flags = "--backend pytorch --trust_remote_code --no-telemetry --cp_size 1 --log_level VERBOSE"
    assert options_of(*flags.split(), yaml=b"stream_interval: 20") == {}
    logged = sorted(message.split("'")[1] for message in caplog.messages)
    assert logged == ["backend", "no_telemetry", "stream_interval", "trust_remote_code"]


def test_serve_is_the_default_command():
    assert cli.with_command(["org/model", "--port", "1"]) == ["serve", "org/model", "--port", "1"]
    assert cli.with_command(["--port", "1", "model"]) == ["serve", "--port", "1", "model"]
    for arguments in ([], ["--help"], ["chat", "org/model"], ["chta", "org/model"]):
        assert cli.with_command(arguments) == arguments


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_yaml_as_people_save_it(options_of, encoding):
    assert options_of(yaml="dtype: float32 # é\r\nbackend: pytorch\r\n".encode(encoding)) == {"dtype": "float32"}
    assert options_of(yaml="# nothing yet\r\n".encode(encoding)) == options_of(yaml=b"") == {}


@pytest.mark.parametrize(
    ("arguments", "yaml", "message"),
    [
        (["--cp_size", "2"], None, "context parallelism"),
        (["--kv_cache_dtype", "nvfp4"], None, "a KV cache in NVFP4"),
        (["--dtype", "int3"], None, "dtype"),
        (["--config", "missing.yaml"], None, "missing.yaml"),
        ([], b"max_batch_sise: 3", "did you mean 'max_batch_size'"),
        ([], b"dtype: [", "line 1"),
        (["--middleware", "auth.Check"], None, "your own code"),
        (["--grpc"], None, "gRPC"),
        (["--max-model-len", "64"], None, "vLLM's; Ekiden has 'max_seq_len'"),
        (["--set", "dtype"], None, "KEY=VALUE"),
        (["--log_level", "loud"], None, "--log_level"),
        ([], b"kv_cache_config: {dtype: fp8}\nkv_cache_config: {max_tokens: 64}", "line 2 gives 'kv_cache_config' a"),
        ([], b"- dtype", "key: value"),
        (["--free_gpu_memory_fraction", "0.5"], b"kv_cache_config: 3", "kv_cache_config"),
    ],
)
def test_a_bad_option_is_named(options_of, arguments, yaml, message):
    with pytest.raises(StartupError, match=message):
        options_of(*arguments, yaml=yaml)


@pytest.mark.parametrize(
    ("yaml", "message"),
    [("port: 9000", "'port', which can be given only on the command line"), ("context_servers:", "add --server_role")],
)
def test_a_file_for_another_program_or_command_is_named_as_such(tmp_path, yaml, message):
    (path := tmp_path / "options.yaml").write_text(yaml)
    with pytest.raises(StartupError, match=message):
        cli.app(["serve", str(tmp_path), "--config", str(path)], standalone_mode=False)


def test_help_imports_nothing_heavy():
    script = (
        "import sys; from ekiden.cli import app; app(['serve', '--help'], standalone_mode=False); print(*sys.modules)"
    )
    words = set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
    assert "--max_batch_size" in words
    assert not words & {"aiohttp", "huggingface_hub", "numpy", "tokenizers", "transformers", "zmq"}


def test_the_version():
    assert subprocess.check_output([*EKIDEN, "--version"], text=True) == f"ekiden {ekiden.__version__}\n"


def error_of(*arguments):
    ran = subprocess.run([*SCRIPTED_EKIDEN, *map(str, arguments)], capture_output=True, text=True)
    assert (ran.returncode, ran.stderr.count("\n")) == (1, 1), ran.stderr
    return ran.stderr


def test_a_port_in_use_fails_before_the_model_is_looked_for():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"127.0.0.1:{port}: Address already in use" in error_of("serve", "/missing", "--port", port)


def test_an_error_is_one_line_with_the_users_text_intact():
    assert "'/missing/[red]x[/red]' is not a folder" in error_of("chat", "/missing/[red]x[/red]")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("signals", "drain_sec"), [([signal.SIGINT], 9999), ([signal.SIGTERM] * 2, 9999), ([signal.SIGTERM], 0.2)]
)
def test_ctrl_c_a_second_sigterm_or_the_drains_end_stops_the_server(model, tmp_path, signals, drain_sec):
    with serve(SCRIPTED_EKIDEN, tmp_path, model, "--drain_timeout_sec", drain_sec) as server, server.client() as client:
        pid = server.worker()["pid"]
        stream = client.completions.create(model="model", prompt=[9], stream=True, extra_body={"cache_salt": "hold"})
        next(stream)
        for number in signals[:-1]:
            server.process.send_signal(number)
            eventually(lambda: server.fetch("/health")[0] == 503)
        server.process.send_signal(signals[-1])
        with pytest.raises(openai.APIError, match="shut down"):
            list(stream)
        assert server.process.wait() == 0
    assert not psutil.pid_exists(pid)


@pytest.mark.slow
def test_defaults_and_a_missing_template(tmp_path):
    model = write_model(tmp_path / "model", template=None, generation={"temperature": 0.25, "top_k": 5})
    with serve(SCRIPTED_EKIDEN, tmp_path, model) as server, server.client() as client:
        with pytest.raises(openai.BadRequestError, match="no chat template"):
            client.chat.completions.create(model=str(model), messages=[{"role": "user", "content": "hi"}])
        client.completions.create(model=str(model), prompt="hi", extra_body={"top_k": 0})
        sampling = submits(model)[-1].sampling
        assert (sampling.temperature, sampling.top_k) == (0.25, 0)


@pytest.mark.slow
def test_members_with_no_role_take_it_from_the_clusters_file(model, tmp_path):
    arguments = (SCRIPTED_EKIDEN, tmp_path, model, "--set", "cache_transceiver_config.backend=DEFAULT")
    with serve(*arguments) as first, serve(*arguments) as second, disaggregated(tmp_path, [first], [second]) as front:
        roles = {worker["id"]: worker["role"] for worker in front.wait_for_workers(2)}
        assert roles == {first.worker()["id"]: "context", second.worker()["id"]: "generation"}
        front.json("/v1/completions", {"prompt": list(range(10, 210))})
        assert submits(model)[-1].fetch.peer.id == first.worker()["id"]


@pytest.mark.slow
def test_chat_keeps_the_conversation_and_prints_only_text(model):
    typed = "[red]one\x1b[2J\n\ntwo\n/clear\nthree\n"
    shown = subprocess.check_output([*SCRIPTED_EKIDEN, "chat", model], input=typed, text=True)
    assert shown.splitlines() == ["[user] [red]one[2J"] * 2 + ["[user] three"]
    prompts = [Tokenizer(model).decode(submit.tokens, skip_special_tokens=True) for submit in submits(model)]
    assert [prompt.count("[assistant]") for prompt in prompts] == [1, 2, 1]


@pytest.mark.slow
def test_chat_keeps_reasoning_off_stdout(tmp_path):
    model = write_model(tmp_path / "model", template="<think>{{ messages[-1].content }}<|end|>")
    command = [*SCRIPTED_EKIDEN, "chat", model]  # whose worker repeats the prompt
    shown = subprocess.run(command, input="hm</think>yes\n", capture_output=True, text=True, check=True)
    assert (shown.stdout, shown.stderr.split()) == ("yes\n", ["hm"])
