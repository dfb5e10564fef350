"""The API key, and what a request or another site's page cannot do."""

import json
import os
import subprocess

import pytest

from ekiden import LLM, RequestError
from tests.front.helpers import SCRIPTED_EKIDEN, disaggregated, member, serve, submits, write_model
from tests.lifecycle.helpers import PATH

pytestmark = pytest.mark.slow

KEY = "a-key-for-these-tests"
BODY = {"prompt": "hi"}
CHAT = {"messages": [{"role": "user", "content": "hi"}]}
ROUTES = {
    PATH: BODY,
    "/v1/chat/completions": CHAT,
    "/tokenize": BODY,
    "/detokenize": {"tokens": [9]},
    **dict.fromkeys(["/", "/v1/models", "/health_generate", "/version", "/server_info", "/cluster_info"]),
    **dict.fromkeys(["/metrics", "/prometheus/metrics"]),
}


def test_every_route_but_health_needs_the_key(model, tmp_path):
    with (
        member(SCRIPTED_EKIDEN, tmp_path, model, "BOTH", "--api-key", KEY) as one,
        disaggregated(tmp_path, generation=[one], environment={"EKIDEN_API_KEY": KEY}) as front,
    ):
        for server in (one, front):
            server.headers = {"Authorization": f"bearer {KEY}", "Host": "any.example"}
            server.wait_for_workers(1)
            for wrong in ("", "Bearer", f"Bearer {KEY}x", f"Bearer {KEY[:-1]}", f"Basic {KEY}", KEY, "Bearer é\xff"):
                headers = {"Authorization": wrong}
                assert {server.fetch(path, body, headers)[0] for path, body in ROUTES.items()} == {401}
                assert [server.fetch(path, None, headers)[0] for path in ("/health", "/missing")] == [200, 401]
                assert server.fetch("/cluster/../cluster_info", None, headers)[0] in (401, 404)
            for path, body in ROUTES.items():
                status, text = server.fetch(path, body)
                assert status == 200 and KEY not in text
            assert KEY not in server.log()


def test_an_empty_key_is_not_taken_for_none():
    environment = {**os.environ, "EKIDEN_API_KEY": ""}
    ran = subprocess.run([*SCRIPTED_EKIDEN, "serve", "/missing"], capture_output=True, text=True, env=environment)
    assert ran.returncode == 1 and "API key" in ran.stderr


def test_without_a_key_only_other_sites_pages_are_refused(model, tmp_path):
    with serve(SCRIPTED_EKIDEN, tmp_path, model, "--allowed_host", "Proxy.example") as server:
        refused = [
            {"Host": "rebound.example:8000"},
            {"Host": "localhost.rebound.example", "Sec-Fetch-Site": "same-origin"},
            {"Origin": "http://other.example"},
            {"Origin": "http://127.0.0.1:1"},
            {"Origin": "null"},
            {"Sec-Fetch-Site": "cross-site"},
            {"Sec-Fetch-Site": "same-site"},
        ]
        for headers in refused:
            assert {server.fetch(path, body, headers)[0] for path, body in ROUTES.items() if path != "/"} == {403}
        assert not submits(model)
        taken = [
            *({"Host": host} for host in ("localhost:1", "[::1]:8000", "0.0.0.0", "proxy.example")),
            {"Origin": server.url},
            {"Origin": "https://proxy.example"},
            {"Origin": "https://rewritten.example", "Sec-Fetch-Site": "same-origin"},
        ]
        assert {server.fetch(PATH, BODY, headers)[0] for headers in taken} == {200}
        assert server.fetch("/", None, {"Sec-Fetch-Site": "cross-site"})[0] == 200

        for name, value in {"chat_template": "x", "fetch": {"peer": {"id": "x", "address": "ipc://x"}}}.items():
            status, text = server.fetch("/v1/chat/completions", {**CHAT, name: value})
            assert (status, json.loads(text)["error"]["param"]) == (400, name)


@pytest.mark.usefixtures("scripted")
def test_a_template_runs_in_a_sandbox(tmp_path):
    model = write_model(tmp_path / "model", template="{{ messages.__class__.__mro__[1].__name__ }}")
    with LLM(model) as llm:
        with pytest.raises(RequestError, match="unsafe"):
            llm.chat(**CHAT)
        with pytest.raises(RequestError):
            llm.chat(**CHAT, chat_template_kwargs={"chat_template": "mine"})
