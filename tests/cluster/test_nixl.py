"""A handoff between two worker processes through the real NIXL."""

import os
import signal

import psutil
import pytest

from tests.cluster.helpers import BLOCK, outputs, seeded, start, total, wait_clean, workers
from tests.front.helpers import eventually
from tests.memory.peers import needs_nixl

pytestmark = [pytest.mark.slow, needs_nixl]


def ucx_listeners(worker):
    """All but the exporter's own."""
    lines = psutil.Process(worker["pid"]).net_connections("tcp")
    addresses = [line.laddr.ip for line in lines if line.status == psutil.CONN_LISTEN]
    assert set(addresses) == {"127.0.0.1"}
    return len(addresses) - 1


def test_a_handoff_equals_plain_also_after_its_owner_is_killed(model, backend, plain):
    requests = [seeded(seed, length) for seed, length in enumerate([BLOCK, BLOCK + 1, 199, 700, 1500])]
    with start(model, backend, prefill=1, decode=1, cache_transceiver_config={"backend": "NIXL"}) as llm:
        [owner], [reader] = workers(llm, "context"), workers(llm, "generation")
        assert ucx_listeners(reader) == 1
        assert outputs(llm, requests) == outputs(plain, requests)
        # A link through NIXL has an agent of its own. Between GPUs UCX may find no path, and TCP steps in.
        assert ucx_listeners(reader) == 2 or reader["device"] != "cpu"
        wait_clean(llm, 2)
        assert total(llm, "fetched_tokens") == sum((len(prompt) - 1) // BLOCK * BLOCK for prompt, _ in requests)
        assert total(llm, "missed_fetches") == 0

        os.kill(owner["pid"], signal.SIGKILL)
        assert outputs(llm, [seeded(9, 300)]) == outputs(plain, [seeded(9, 300)])
        eventually(lambda: ucx_listeners(reader) == 1)
