"""Small models without weights, and servers as child processes."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path

import msgspec
import pytest
import yaml
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

from ekiden.core.messages import Command, Submit
from tests.front import scripted_worker

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
BOS, EOS, END, CONFIG_EOS, TOKENIZER_EOS = range(5)
SPECIAL = ["<s>", "</s>", "<|end|>", "<|config|>", "<|tokenizer|>"]
VOCAB_SIZE = 1003  # far more than the tokenizers have
CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "max_position_embeddings": 4096,
    "eos_token_id": CONFIG_EOS,
}
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}] {{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}[assistant{{ mood }}] {% endif %}"
)
TEXT = "the relay passes 駅伝 to 😀 runners, naïve or not"

# The openai client calls its completions endpoint deprecated.
USES_COMPLETIONS = pytest.mark.filterwarnings("ignore:^deprecated$:DeprecationWarning")

CLUSTER_KEY = "a key for these tests alone"
EKIDEN = (sys.executable, "-m", "ekiden")
SCRIPTED_EKIDEN = (
    sys.executable,
    "-c",
    f"from ekiden import cli; from ekiden.front import launch; launch.WORKER_COMMAND = {scripted_worker.COMMAND}; "
    "cli.main()",
)


def byte_level_tokenizer():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(special_tokens=SPECIAL, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(["the relay passes to runners"], trainer)
    return tokenizer


def byte_fallback_tokenizer():
    """Llama 2's kind: it drops the space that opens a text, and spells rare characters in bytes."""
    pieces = [*SPECIAL, *(f"<0x{byte:02X}>" for byte in range(256)), *"▁abcdefghijklmnopqrstuvwxyz,", "▁t", "▁r"]
    merges = [("▁", "t"), ("▁", "r")]
    tokenizer = Tokenizer(models.BPE({piece: id for id, piece in enumerate(pieces)}, merges, byte_fallback=True))
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer


def write_model(folder, make_tokenizer=byte_level_tokenizer, template=TEMPLATE, generation=None, **config):
    folder.mkdir(exist_ok=True)
    tokenizer = make_tokenizer()
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    tokenizer.save(str(folder / "tokenizer.json"))
    files = {
        "config.json": {**CONFIG, **config},
        "generation_config.json": {"eos_token_id": [EOS, END], **(generation or {"do_sample": False})},
        "tokenizer_config.json": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "bos_token": "<s>",
            "eos_token": "<|tokenizer|>",
            "chat_template": template,
        },
    }
    for name, values in files.items():
        (folder / name).write_text(json.dumps(values))
    (folder / "commands.jsonl").touch()
    return folder


def messages_received(folder):
    """The lists of commands that the scripted worker of this model has received."""
    lines = Path(folder, "commands.jsonl").read_bytes().splitlines()
    return [msgspec.json.decode(line, type=list[Command]) for line in lines]


def submits(folder):
    return [command for message in messages_received(folder) for command in message if isinstance(command, Submit)]


def eventually(condition, timeout_sec=60):
    deadline = time.monotonic() + timeout_sec
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)
    return value


@contextmanager
def frozen(*pids):
    for pid in pids:
        os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        for pid in pids:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGCONT)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        return taken.getsockname()[1]


class Server:
    def __init__(self, process, log_path):
        self.process, self.log = process, log_path.read_text
        self.headers = {}  # sent with every request

    @cached_property
    def url(self):
        """Waits until it serves."""

        def announced():
            assert self.process.poll() is None, self.log()
            return re.search(r"serving .* at (http://\S+)\n", self.log())

        return eventually(announced, timeout_sec=300)[1]

    @property
    def port(self):
        return int(self.url.rpartition(":")[2])

    def client(self):
        from openai import OpenAI

        return OpenAI(base_url=f"{self.url}/v1", api_key="unused", max_retries=0)

    def open(self, path, body=None, headers=None):
        """The response, whatever its status. `body` is bytes, or values to send as JSON."""
        data = body if isinstance(body, bytes | None) else json.dumps(body).encode()
        try:
            return urllib.request.urlopen(urllib.request.Request(self.url + path, data, headers or self.headers))
        except urllib.error.HTTPError as error:
            return error

    def fetch(self, path, body=None, headers=None):
        """The status and the text of the reply."""
        with self.open(path, body, headers) as response:
            return response.status, response.read().decode()

    def json(self, path, body=None):
        status, text = self.fetch(path, body)
        assert status == 200, text
        return json.loads(text)

    def stream(self, path, body):
        """The chunks of a streamed reply. The request is sent at once."""
        response = self.open(path, {**body, "stream": True})
        assert response.status == 200, response.read()

        def chunks():
            with response:
                yield from (json.loads(line[6:]) for line in response if line.startswith(b"data: {"))

        return chunks()

    def workers(self, role=None):
        return [worker for worker in self.json("/cluster_info")["workers"] if role in (None, worker["role"])]

    def worker(self, role=None):
        return self.workers(role)[0]

    def wait_for_workers(self, count, without=()):
        """Until it has exactly this many, none with an id in `without`. Returns them."""

        def arrived():
            workers = self.workers()
            return len(workers) == count and not any(worker["id"] in without for worker in workers) and [workers]

        return eventually(arrived, timeout_sec=300)[0]

    def wait_until_clean(self):
        fields = ("running", "waiting", "pages_held", "routed_requests")
        eventually(lambda: not any(worker[field] for worker in self.workers() for field in fields))

    def metric(self, name):
        """The sum over its labels."""
        return sum(map(float, re.findall(rf"^{name}(?:{{.*}})? (\S+)$", self.fetch("/metrics")[1], re.MULTILINE)))


@contextmanager
def start(command, log_folder, *arguments, **environment):
    """A server that may still be starting, so that several can start together. A variable set to None is removed."""
    log_path = log_folder / f"server-{len(list(log_folder.glob('server-*.log')))}.log"
    variables = {**os.environ, "EKIDEN_CLUSTER_KEY": CLUSTER_KEY, **environment}
    variables = {name: str(value) for name, value in variables.items() if value is not None}
    with log_path.open("w") as log:
        process = subprocess.Popen([*command, *map(str, arguments)], stdout=log, stderr=log, env=variables)
    with process:
        try:
            yield Server(process, log_path)
        finally:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(1)
            process.terminate()  # if it still drains
    assert "Traceback" not in log_path.read_text(), log_path.read_text()


@contextmanager
def serve(command, log_folder, *arguments):
    """`ekiden serve`, once it serves."""
    with start(command, log_folder, "serve", "--port", 0, *arguments) as server:
        assert server.url
        yield server


def member(command, log_folder, model, role, *arguments, port=0, **environment):
    """`ekiden serve --server_role`, still starting."""
    return start(command, log_folder, "serve", model, "--server_role", role, "--port", port, *arguments, **environment)


def disaggregated(log_folder, context=(), generation=(), environment=None, **config):
    """`ekiden disaggregated`, still starting. `context` and `generation` are members; `config` is more of its file."""
    for section, members in (("context_servers", context), ("generation_servers", generation)):
        config[section] = {"urls": [one.url for one in members], **config.get(section, {})}
    path = log_folder / f"disagg-{len(list(log_folder.glob('disagg-*.yaml')))}.yaml"
    path.write_text(yaml.safe_dump({"hostname": "127.0.0.1", "port": 0, **config}))
    return start(EKIDEN, log_folder, "disaggregated", "-c", path, **(environment or {}))
