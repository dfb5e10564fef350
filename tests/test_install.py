import subprocess
import sys
from pathlib import Path

import pytest

from tests.front.helpers import SMOLLM, start

ROOT = Path(__file__).parent.parent


@pytest.mark.slow
def test_a_built_wheel_serves_a_chat_outside_the_checkout(tmp_path, monkeypatch):
    pip = [sys.executable, "-m", "pip", "--quiet"]
    subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT], check=True)
    subprocess.run([*pip, "install", "--no-deps", "--target", tmp_path / "site", *tmp_path.glob("*.whl")], check=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
    found = subprocess.check_output([sys.executable, "-c", "import ekiden; print(ekiden.__file__)"], text=True)
    assert found.startswith(str(tmp_path))
    command = [tmp_path / "site/bin/ekiden"]
    with start(command, tmp_path, "serve", SMOLLM, "--port", 0) as server, server.client() as client:
        question = [{"role": "user", "content": "What is the capital of France?"}]
        stream = client.chat.completions.create(model=SMOLLM, messages=question, temperature=0, stream=True)
        assert "Paris" in "".join(chunk.choices[0].delta.content or "" for chunk in stream)
