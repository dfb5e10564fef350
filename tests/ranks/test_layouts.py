"""Workers of several real ranks: against transformers, against themselves, and handing off to each other."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.cluster.test_members import PATH, body, member
from tests.front.helpers import eventually, write_model
from tests.support.backends import CUDA, needs_gpu
from tests.support.checkpoints import logprobs_of, save_random_model

pytestmark = pytest.mark.slow

LAYOUTS = {
    "one rank": {},
    "TP 2": {"tensor_parallel_size": 2},
    "TP 3": {"tensor_parallel_size": 3},  # more ranks than KV heads
    "PP 2": {"pipeline_parallel_size": 2},
    "TP 2 x PP 2, experts 2": {"tensor_parallel_size": 2, "pipeline_parallel_size": 2, "moe_expert_parallel_size": 2},
    "attention DP 2": {"tensor_parallel_size": 2, "enable_attention_dp": True},
}
HANDOFFS = [
    ("one rank", "TP 2"),
    ("TP 2", "one rank"),
    ("PP 2", "TP 3"),
    ("TP 3", "TP 2 x PP 2, experts 2"),
    ("attention DP 2", "PP 2"),
    ("TP 2 x PP 2, experts 2", "attention DP 2"),
]
# Experts, a plain MLP, every bias and norm, and in the options two windows, so that there are page groups.
SHAPES = {"num_hidden_layers": 5, "num_attention_heads": 6, "attention_bias": True, "tie_word_embeddings": True}
WINDOWS = [4096, 50, 50]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_random_model(write_model(tmp_path_factory.mktemp("model")), "Qwen3Moe", **SHAPES)


@pytest.fixture(scope="module")
def reference(folder):
    """Transformers' Qwen3-MoE has one window for all layers or none, so each layer is handed its own mask."""
    model = AutoModelForCausalLM.from_pretrained(folder)

    def with_window(window):
        def hook(_, args, kwargs):
            ages = (positions := torch.arange(kwargs["hidden_states"].shape[1]))[:, None] - positions
            return args, kwargs | {"attention_mask": ((ages >= 0) & (ages < window))[None, None]}

        return hook

    for layer, window in zip(model.model.layers, WINDOWS * 2, strict=False):
        layer.self_attn.register_forward_pre_hook(with_window(window), with_kwargs=True)
    return model


@pytest.fixture(scope="module", params=["cpu", pytest.param("gpu", marks=needs_gpu)])
def members(request, folder, tmp_path_factory):
    logs, options = tmp_path_factory.mktemp("members"), {"dtype": "float32", "max_batch_size": 32}
    options |= {"kv": {"max_attention_window": WINDOWS}, "speculative_config": {"adaptive": False, "max_draft_len": 2}}
    options |= CUDA if request.param == "gpu" else {}
    with ExitStack() as stack:
        started = {name: member(logs, folder, "BOTH", **options, **layout) for name, layout in LAYOUTS.items()}
        yield {name: stack.enter_context(server) for name, server in started.items()}


def assert_like_transformers(reference, request, choice):
    tokens = request["prompt"] + choice["token_ids"]
    ours = torch.tensor(choice["logprobs"]["token_logprobs"][request.get("echo", False) :])
    error = (ours - logprobs_of(reference, tokens)[-len(ours) :]).abs().max()
    print(f"largest error {error:.1e} over {len(ours)} positions")
    assert error < 5e-3


@pytest.mark.parametrize("layout", LAYOUTS)
def test_logprobs_match_transformers(members, reference, layout):
    request = body(0, 450, echo=True, max_tokens=30)
    [choice] = members[layout].json(PATH, request)["choices"]
    assert len(choice["logprobs"]["token_logprobs"]) == 480
    assert_like_transformers(reference, request, choice)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_batching_chunking_and_reuse_change_no_bit(members, layout):
    server, narrow = members[layout], {"logit_bias": {"7": 30, "8": 30}}
    lengths = [1, 500, 16, 33, 230, 5, 90, 64, 170]
    requests = [body(10 + at, length, max_tokens=24, **(narrow if at % 2 else {})) for at, length in enumerate(lengths)]
    alone = [server.json(PATH, request | {"cache_salt": "alone"})["choices"] for request in requests]
    for _ in ("cold", "warm"):
        before = server.worker()
        with ThreadPoolExecutor(len(requests)) as pool:
            assert list(pool.map(lambda request: server.json(PATH, request)["choices"], requests)) == alone
    after = eventually(lambda: (worker := server.worker())["pages_held"] == 0 and worker)
    assert (
        after["reused_tokens"] - before["reused_tokens"] > 1000 and after["accepted_tokens"] > before["accepted_tokens"]
    )


@pytest.mark.parametrize(("owner", "reader"), HANDOFFS)
def test_pages_are_handed_between_splits(members, reference, owner, reader):
    def relay(seed):
        request = body(seed, 300, cache_salt=owner + reader)
        first = members[owner].json(PATH, request | {"disaggregated_params": {"request_type": "context_only"}})
        params = first["choices"][0]["disaggregated_params"] | {"request_type": "generation_only"}
        return request, members[reader].json(PATH, request | {"disaggregated_params": params})["choices"][0]

    before = members[reader].worker()
    with ThreadPoolExecutor(4) as pool:  # at once, so that every pool of attention DP takes part
        for request, choice in list(pool.map(relay, range(30, 34))):
            assert_like_transformers(reference, request, choice)
    after = members[reader].worker()
    assert [after[field] - before[field] for field in ("fetched_tokens", "computed_tokens")] == [4 * 288, 4 * 12]
