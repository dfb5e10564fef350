"""Small models without weights, and servers as child processes."""

import json
import re
import subprocess
import sys
import time
import urllib.error
import urllib.request
from contextlib import contextmanager
from pathlib import Path

import msgspec
import pytest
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


class Server:
    def __init__(self, process, log_path):
        self.process, self.log = process, log_path.read_text
        eventually(lambda: "serving" in self.log() or process.poll() is not None, timeout_sec=300)
        assert process.poll() is None, self.log()
        self.url = eventually(lambda: re.search(r"(http://\S+)\n", self.log()))[1]

    def client(self):
        from openai import OpenAI

        return OpenAI(base_url=f"{self.url}/v1", api_key="unused", max_retries=0)

    def fetch(self, path, body=None):
        """The status and the text of the reply. `body` is bytes, or values to send as JSON."""
        data = body if isinstance(body, bytes | None) else json.dumps(body).encode()
        try:
            response = urllib.request.urlopen(self.url + path, data)
        except urllib.error.HTTPError as error:
            response = error
        with response:
            return response.status, response.read().decode()

    def json(self, path, body=None):
        status, text = self.fetch(path, body)
        assert status == 200, text
        return json.loads(text)

    def worker(self):
        return self.json("/cluster_info")["workers"][0]


@contextmanager
def serve(command, log_folder, *arguments):
    log_path = log_folder / "server.log"
    with log_path.open("w") as log:
        process = subprocess.Popen([*command, "serve", "--port", "0", *map(str, arguments)], stdout=log, stderr=log)
    with process:
        try:
            yield Server(process, log_path)
        finally:
            process.terminate()
    assert "Traceback" not in log_path.read_text(), log_path.read_text()
