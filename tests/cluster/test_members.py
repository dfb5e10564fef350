"""Real workers that are started separately, over HTTP."""

import shutil
from contextlib import ExitStack

import msgspec
import pytest
import yaml
import zmq
from safetensors.torch import load_file, save_file

from ekiden import curve
from ekiden.core.messages import Hello
from tests.cluster.helpers import BLOCK
from tests.front import helpers
from tests.front.helpers import CLUSTER_KEY, EKIDEN, disaggregated, eventually, frozen
from tests.support.driver import random_tokens

pytestmark = pytest.mark.slow

PATH = "/v1/completions"


def member(folder, model, role, port=0, kv=None, **options):
    options = {"device": "cpu", "cpu_threads": 1, "dtype": "bfloat16", "max_num_tokens": 200, **options}
    options["kv_cache_config"] = {"max_tokens": 8192, "tokens_per_block": BLOCK, **(kv or {})}
    path = folder / f"options-{len(list(folder.glob('options-*')))}.yaml"
    path.write_text(yaml.safe_dump(options))
    return helpers.member(EKIDEN, folder, model, role, "--config", path, port=port)


def body(seed, length=300, **fields):
    sampling = {"max_tokens": 12, "temperature": 1.0, "seed": seed, "logprobs": 2, "ignore_eos": True}
    return {"prompt": random_tokens(seed, length), "return_token_ids": True, **sampling, **fields}


@pytest.fixture(scope="module")
def members(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("members")
    with member(folder, model, "CONTEXT") as context, member(folder, model, "GENERATION") as generation:
        yield context, generation


@pytest.fixture(scope="module")
def plain(members):
    """A member that is asked directly serves alone; the salt keeps its cache out of it."""
    return lambda request: members[0].json(PATH, {**request, "cache_salt": "plain"})["choices"]


@pytest.mark.parametrize("transport", ["DEFAULT", "TCP"])
def test_echo_and_n_equal_plain_through_a_guarded_handoff(model, members, plain, tmp_path, transport):
    with (
        member(tmp_path, model, "GENERATION", cache_transceiver_config={"backend": transport}) as generation,
        disaggregated(tmp_path, [members[0]], [generation]) as front,
    ):
        front.wait_for_workers(2)
        request = body(len(transport), echo=True, n=2)
        reply = front.json(PATH, request)
        assert reply["choices"] == plain(request)
        assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
        assert reply["timings"]["transfer_ms"] > 0
        assert generation.worker()["fetched_tokens"] == 2 * 288


def test_disaggregated_params_yield_every_token_from_the_first_workers_pages(members, plain):
    context, generation = members
    request, before = body(20), generation.worker()["fetched_tokens"]
    first = context.json(PATH, {**request, "disaggregated_params": {"request_type": "context_only"}})
    params = {**first["choices"][0]["disaggregated_params"], "request_type": "generation_only"}
    computed = context.worker()["computed_tokens"]
    # The opaque state carries the seed.
    second = generation.json(
        PATH, {**request, "seed": None, "prompt": first["prompt_token_ids"], "disaggregated_params": params}
    )
    assert generation.worker()["fetched_tokens"] - before == 288
    assert context.worker()["computed_tokens"] == computed
    assert second["choices"] == plain(request)
    assert second["choices"][0]["token_ids"][:1] == params["first_gen_tokens"]


@pytest.mark.parametrize("role", ["context", "generation"])
def test_either_side_is_restarted_on_its_port(model, members, plain, tmp_path, role):
    with ExitStack() as stack:
        victim = stack.enter_context(member(tmp_path, model, role))
        sides = {"context": [members[0]], "generation": [members[1]], role: [victim]}
        front = stack.enter_context(disaggregated(tmp_path, **sides))
        front.wait_for_workers(2)
        salt = {"cache_salt": role}
        front.json(PATH, body(30, **salt))  # so that connections and mappings exist
        old = victim.worker()
        with frozen(old["pid"]):
            chunks = front.stream(PATH, body(31, **salt))
            eventually(lambda: front.worker("generation")["routed_requests"])
            victim.process.kill()
        stack.enter_context(member(tmp_path, model, role, port=victim.port))
        tokens = [token for chunk in chunks for token in chunk["choices"][0]["token_ids"]]
        assert tokens == plain(body(31))[0]["token_ids"]

        front.wait_for_workers(2, without=[old["id"]])
        before = front.worker("generation")["fetched_tokens"]
        assert front.json(PATH, body(32, **salt))["choices"] == plain(body(32))
        assert front.worker("generation")["fetched_tokens"] == before + 288
        front.wait_until_clean()


@pytest.mark.parametrize("field", ["weights", "dtype", "tokens_per_block", "KV dtype", "drafter"])
def test_workers_that_differ_exchange_no_pages_and_the_log_names_the_field(model, members, plain, tmp_path, field):
    options = {
        "dtype": {"dtype": "float16"},
        "tokens_per_block": {"kv": {"tokens_per_block": 32}},
        "KV dtype": {"kv": {"dtype": "fp8"}},
        "drafter": {"speculative_config": {"decoding_type": "Draft_Target", "speculative_model": str(model)}},
    }.get(field, {})
    if field == "weights":
        model = shutil.copytree(model, tmp_path / "tuned")
        tensors = load_file(model / "model.safetensors")
        tensors["model.layers.1.mlp.up_proj.weight"][5, 7] *= -1
        save_file({name: tensor.clone() for name, tensor in tensors.items()}, model / "model.safetensors")
    request, generation = body(40, cache_salt=field), members[1]
    with (
        member(tmp_path, model, "CONTEXT", **options) as context,
        disaggregated(tmp_path, [context], [generation]) as front,
    ):
        front.wait_for_workers(2)
        before = generation.worker()["fetched_tokens"]
        assert front.json(PATH, request)["choices"] == plain(request)
        assert (generation.worker()["fetched_tokens"], context.worker()["computed_tokens"]) == (before, 0)
        assert f"{field} differs" in context.log() and f"{field} differs" in generation.log()


def test_a_prompt_too_long_for_the_prefill_pool_is_computed_by_the_decode_worker(model, members, plain, tmp_path):
    with (
        member(tmp_path, model, "CONTEXT", kv={"max_tokens": 256}) as context,
        disaggregated(tmp_path, [context], [members[1]]) as front,
    ):
        front.wait_for_workers(2)
        assert front.json(PATH, body(50))["choices"] == plain(body(50))
        assert (context.worker()["computed_tokens"], front.metric("ekiden_local_prefills_total")) == (0, 1)


def test_a_workers_port_needs_the_key_and_drops_junk(members, plain):
    generation, hello = members[1], msgspec.msgpack.encode([Hello()])
    with zmq.Context() as context, ExitStack() as stack:
        sockets = {}
        for key in (None, "some other key, long enough", CLUSTER_KEY):
            socket = sockets[key] = stack.enter_context(context.socket(zmq.DEALER))
            socket.linger = 0
            if key:
                curve.guard_client(socket, key)
            socket.connect(f"tcp://127.0.0.1:{generation.worker()['tcp_port']}")
            for junk in (b"", b"\xc1\xff", msgspec.msgpack.encode([{"type": "Submit", "id": "x"}]), hello):
                socket.send(junk)
        assert sockets.pop(CLUSTER_KEY).poll(60_000)
        assert generation.json(PATH, body(60))["choices"] == plain(body(60))
        assert not any(socket.poll(0) for socket in sockets.values())
    assert generation.log().count("dropped a malformed message") == 3
