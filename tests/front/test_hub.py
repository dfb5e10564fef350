"""Downloads, from a hub of our own on loopback."""

import hashlib
import json
import os
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.front.helpers import SCRIPTED_EKIDEN

pytestmark = pytest.mark.slow

COMMIT = "c" * 40
INDEX = json.dumps({"weight_map": {"a": "part-1.safetensors", "b": "part-2.safetensors"}}).encode()


class Hub(BaseHTTPRequestHandler):
    """Has one model, `team/model`, with one branch."""

    def do_GET(self):
        files, path = self.server.files, self.path.partition("?")[0]
        name = path.partition(f"/resolve/{COMMIT}/")[2]
        if "/team/model" not in path:
            self.answer(404, {"X-Error-Code": "RepoNotFound"})
        elif name:
            self.server.fetched.add(name)
            self.answer(200, {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha1(files[name]).hexdigest()}, files[name])
        elif "/tree/" in path:
            tree = [
                {"type": "file", "path": name, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
                for name, data in files.items()
            ]
            self.answer(200, {}, json.dumps(tree).encode())
        elif path.endswith(("/model", "/main", COMMIT)):
            info = {"id": "team/model", "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]}
            self.answer(200, {}, json.dumps(info).encode())
        else:
            self.answer(404, {"X-Error-Code": "RevisionNotFound"})

    do_HEAD = do_GET

    def answer(self, status, headers, body=b""):
        self.send_response(status)
        for key, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(model, tmp_path):
    def chat(*arguments, **variables):
        environment = {key: value for key, value in os.environ.items() if not key.startswith("HF_")}
        environment |= {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path / "cache")}
        command = [*SCRIPTED_EKIDEN, "chat", *arguments]
        ran = subprocess.run(command, input="", capture_output=True, text=True, env=environment | variables)
        assert ran.stderr.count("\n") == ran.returncode, ran.stderr
        return ran.stderr

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files = {path.name: path.read_bytes() for path in model.glob("*.json")}
        server.small_files = set(server.files)
        unused = ["consolidated.safetensors", "onnx/config.json", "pytorch_model.bin"]
        server.files |= {name: name.encode() for name in ["part-1.safetensors", "part-2.safetensors", *unused]}
        server.files["model.safetensors.index.json"] = INDEX
        server.fetched, server.chat = set(), chat
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        yield server
        server.shutdown()
        thread.join()


def test_only_what_is_needed_is_fetched_and_then_works_offline(hub):
    assert hub.chat("team/model", "--load_format", "dummy") == ""
    assert hub.fetched == hub.small_files
    assert "not fully cached" in hub.chat("team/model", HF_HUB_OFFLINE="1")
    assert hub.chat("team/model") == ""
    assert hub.fetched - hub.small_files == {"model.safetensors.index.json", "part-1.safetensors", "part-2.safetensors"}
    assert hub.chat("team/model", HF_HUB_OFFLINE="1") == ""
    hub.shutdown()
    hub.server_close()
    assert hub.chat("team/model") == ""


def test_a_timeout_of_years_is_taken(hub):
    by_name = f"http://localhost:{hub.server_port}"
    assert hub.chat("team/model", HF_ENDPOINT=by_name, HF_HUB_ETAG_TIMEOUT="1000000000") == ""


def test_a_wrong_architecture_fails_before_the_weights(hub):
    hub.files["config.json"] = b'{"architectures": ["BertModel"]}'
    assert "'BertModel' is not supported" in hub.chat("team/model")
    assert hub.fetched == {"config.json", "generation_config.json"}


def test_an_unknown_model_or_revision(hub):
    assert "'team/other' is neither a folder nor a model" in hub.chat("team/other")
    assert "'a/b/c' is neither a folder nor a model" in hub.chat("a/b/c")
    assert "no revision 'v9'" in hub.chat("team/model", "--revision", "v9")
