"""Members started separately, with scripted workers: `urls`, the registry, the key and `disaggregated_params`."""

import base64
import json
import os
import signal
import stat
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from threading import Event

import pytest

from ekiden.front.members.protocol import (
    DESCRIBE_PATH,
    INVITE_PATH,
    REGISTER_PATH,
    Heartbeat,
    Question,
)
from ekiden.front.seal import make_sealer
from tests.front import helpers
from tests.front.helpers import (
    CLUSTER_KEY,
    SCRIPTED_EKIDEN,
    TEXT,
    disaggregated,
    eventually,
    free_port,
    frozen,
    submits,
)

pytestmark = pytest.mark.slow

member = partial(helpers.member, SCRIPTED_EKIDEN)
COMPLETIONS = "/v1/completions"
PROMPT = list(range(10, 110))
BODY = {"prompt": PROMPT, "max_tokens": 200, "return_token_ids": True}
QUICK = {"heartbeat_interval_sec": 0.2, "inactive_timeout_sec": 1.5}


@pytest.fixture(scope="module")
def pair(shared_model, tmp_path_factory):
    logs = tmp_path_factory.mktemp("members")
    with member(logs, shared_model, "CONTEXT") as context, member(logs, shared_model, "GENERATION") as generation:
        yield context, generation


def tokens_of(chunks):
    return [token for chunk in chunks for token in chunk["choices"][0]["token_ids"]]


def problems(server):
    return " ".join(server.json("/cluster_info")["problems"].values())


def test_a_front_learns_the_model_and_a_restarted_one_relearns_the_caches(pair, shared_model, tmp_path):
    context, generation = pair
    for expected_peer in (context.worker()["id"], None):
        with disaggregated(tmp_path, [context], [generation]) as front:
            front.wait_for_workers(2)
            reply = front.json(COMPLETIONS, {"prompt": TEXT * 2, "cache_salt": "restart"})
            assert (reply["model"], reply["timings"]["worker"]) == (str(shared_model), generation.worker()["id"])
            assert TEXT.startswith(reply["choices"][0]["text"][:10]) and front.json("/cluster_info")["is_ready"]
            fetch = submits(shared_model)[-1].fetch
            assert (fetch and fetch.peer.id) == expected_peer
            for server in (front, context):
                assert CLUSTER_KEY not in server.log() + server.fetch("/server_info")[1]


def test_members_that_do_not_suit_are_named_and_left_out(pair, server, tmp_path):
    context, generation = pair
    other = helpers.write_model(tmp_path / "other", hidden_size=128)
    with (
        disaggregated(tmp_path, [generation], [server, generation], model=str(other), served_model_name="x") as front,
        disaggregated(tmp_path, [context], environment={"EKIDEN_CLUSTER_KEY": "another key, as long"}) as stranger,
        disaggregated(tmp_path, [generation]) as confused,
    ):
        eventually(lambda: "--server_role" in problems(front))
        eventually(lambda: "not signed with this cluster's key" in problems(stranger))
        eventually(lambda: "its role is generation" in problems(confused))
        for one in (front, stranger, confused):
            assert (one.workers(), one.fetch("/health")[0], one.fetch(COMPLETIONS, BODY)[0]) == ([], 503, 503)
    with disaggregated(tmp_path, [context], model=str(other)) as front:
        eventually(lambda: "another shape" in problems(front))


def test_a_member_restarted_on_its_port_is_a_new_worker_and_no_key_is_needed_on_loopback(model, tmp_path):
    keyless = {"EKIDEN_CLUSTER_KEY": None, "XDG_CACHE_HOME": tmp_path}
    with (
        member(tmp_path, model, "generation", **keyless) as first,
        disaggregated(tmp_path, generation=[first], environment=keyless) as front,
    ):
        [old] = front.wait_for_workers(1)
        chunks = front.stream(COMPLETIONS, {**BODY, "cache_salt": "hold"})
        received = []
        while len(received) < len(PROMPT):
            received += tokens_of([next(chunks)])
        first.process.kill()
        front.wait_for_workers(0)
        with member(tmp_path, model, "generation", port=first.port, **keyless):
            assert received + tokens_of(chunks) == 2 * PROMPT
            assert front.worker()["id"] != old["id"]
    assert stat.S_IMODE((tmp_path / "ekiden/cluster-key").stat().st_mode) == 0o600


def test_members_join_and_leave_under_load_and_outlast_their_registry(model, tmp_path):
    def load():
        served_by = set()
        while not enough.is_set():
            reply = front.json(COMPLETIONS, BODY)
            assert reply["choices"][0]["token_ids"] == 2 * PROMPT
            served_by.add(reply["timings"]["worker"])
        return served_by

    def join(role):
        return stack.enter_context(member(tmp_path, model, role, "--disagg_cluster_uri", f"http://127.0.0.1:{port}"))

    def start_front():
        router = {"router": {"type": "round_robin"}}
        return stack.enter_context(disaggregated(tmp_path, port=port, disagg_cluster=QUICK, generation_servers=router))

    port, enough = free_port(), Event()
    with ExitStack() as stack:
        front, leaver = start_front(), join("GENERATION")
        [old] = front.wait_for_workers(1)
        status, text = front.fetch(COMPLETIONS, BODY)
        assert status == 503 and "minimal_instances" in text
        context = join("CONTEXT")
        eventually(lambda: front.fetch("/health")[0] == 200)

        loading = stack.enter_context(ThreadPoolExecutor(1)).submit(load)
        stack.callback(enough.set)
        joiner = join("GENERATION")
        eventually(lambda: joiner.worker()["generated_tokens"])
        leaver.process.terminate()
        staying = {worker["id"] for worker in front.wait_for_workers(2, without=[old["id"]])}
        eventually(lambda: "has left" in front.log())

        # No heartbeat reaches the registry for longer than its timeout, but the workers live.
        with frozen(context.process.pid, joiner.process.pid):
            time.sleep(QUICK["inactive_timeout_sec"] + 0.5)
            assert {worker["id"] for worker in front.workers()} == staying
        enough.set()
        assert loading.result() == {old["id"], joiner.worker()["id"]}
        assert "lost worker" not in front.log() and not problems(front)
        assert front.json("/cluster_info")["moved_requests"] == 0

        os.kill(front.process.pid, signal.SIGKILL)
        eventually(lambda: "cannot be reached" in problems(joiner))
        assert {worker["id"] for worker in start_front().wait_for_workers(2)} == staying


def test_the_registry_takes_no_forged_replayed_or_stale_heartbeat(pair, tmp_path):
    def heartbeat(key=CLUSTER_KEY, name="relay", ticket=None):
        ticket = ticket or front.json(INVITE_PATH, b"")["ticket"]
        return make_sealer(key).seal(Heartbeat(ticket, name, "127.0.0.1", context.port))

    context, generation = pair
    with disaggregated(tmp_path, disagg_cluster={**QUICK, "cluster_name": "relay"}) as front:
        stale = heartbeat()
        time.sleep(QUICK["inactive_timeout_sec"])
        redirected = heartbeat().replace(b'"port":%d' % context.port, b'"port":%d' % generation.port)
        forged = [
            b"",
            b"\xff.{",
            stale,
            redirected,
            heartbeat("another key"),
            heartbeat(name=""),
            heartbeat(ticket="é"),
        ]
        assert {front.fetch(REGISTER_PATH, body)[0] for body in forged} == {403}
        assert (front.workers(), problems(front)) == ([], "")
        earlier, genuine = heartbeat(), heartbeat()
        assert [front.fetch(REGISTER_PATH, body)[0] for body in (genuine, genuine, earlier)] == [200, 403, 403]
        assert [worker["role"] for worker in front.wait_for_workers(1)] == ["context"]
    assert context.fetch(DESCRIBE_PATH, make_sealer("another key").seal(Question("")))[0] == 403


def first_half(context, path, body):
    reply = context.json(path, {**body, "disaggregated_params": {"request_type": "context_only"}})
    return reply, {**reply["choices"][0]["disaggregated_params"], "request_type": "generation_only"}


@pytest.mark.parametrize("chat", [False, True])
def test_a_client_relays_a_request_between_members(pair, shared_model, chat):
    context, generation = pair
    path = "/v1/chat/completions" if chat else COMPLETIONS
    asked = {"messages": [{"role": "user", "content": TEXT}]} if chat else {"prompt": TEXT}
    body = {**asked, "max_tokens": 9, "min_tokens": 9, "n": 2, "temperature": 1, "return_token_ids": True}
    first, baton = first_half(context, path, body)
    tokens = {"prompt_token_ids" if chat else "prompt": first["prompt_token_ids"]}
    second = generation.json(path, {**body, **tokens, "disaggregated_params": baton})
    for begun, whole in zip(first["choices"], second["choices"], strict=True):
        assert begun["disaggregated_params"]["first_gen_tokens"] == whole["token_ids"][:1]
        assert len(whole["token_ids"]) == 9
    assert second["usage"]["prompt_tokens_details"] == first["usage"]["prompt_tokens_details"]
    worker, peer = context.worker(), submits(shared_model)[-1].fetch.peer
    assert (peer.id, peer.address) == (worker["id"], f"tcp://127.0.0.1:{worker['tcp_port']}")


def test_a_forged_or_foreign_state_is_refused(pair, server, shared_model):
    context, generation = pair
    _, baton = first_half(context, COMPLETIONS, BODY)
    sealed, port = base64.b64decode(baton["encoded_opaque_state"]), context.worker()["tcp_port"]
    redirected = base64.b64encode(sealed.replace(b':%d"' % port, b':%d"' % generation.port)).decode()
    sent = len(submits(shared_model))
    cases = [(generation, {}, {"encoded_opaque_state": state}) for state in (redirected, None, "", "é", "AAAA")]
    cases += [(generation, other, {}) for other in ({"prompt": [9]}, {"cache_salt": "x"}, {"prompt": [PROMPT] * 2})]
    cases += [(server, {}, {}), (generation, {}, {"request_type": "both"})]
    for target, changed, changed_params in cases:
        status, text = target.fetch(COMPLETIONS, {**BODY, **changed, "disaggregated_params": baton | changed_params})
        assert (status, json.loads(text)["error"]["param"]) == (400, "disaggregated_params")
    assert len(submits(shared_model)) == sent
