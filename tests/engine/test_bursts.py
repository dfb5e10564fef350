"""A worker starts on a burst of messages while the rest of it is still queued."""

from itertools import count
from types import SimpleNamespace

import msgspec
import pytest
import zmq

from ekiden.core.config import Options
from ekiden.core.messages import Launch
from ekiden.worker import server
from tests.support.driver import drive, request

BURST = 30


def test_steps_go_on_and_deadlines_wait(checkpoint, monkeypatch, tmp_path_factory):
    folder, path = checkpoint("Llama"), tmp_path_factory.mktemp("s") / "s"
    # Each look at the clock takes a millisecond.
    monkeypatch.setattr(server, "time", SimpleNamespace(monotonic=count(0, 0.001).__next__))
    with drive(folder, kernels="reference") as driver, zmq.Context.instance().socket(zmq.DEALER) as client:
        worker, received, at_steps, at_ticks = driver.worker, [], [], []
        serving = server.Server(worker, Launch(str(folder), worker.runner.ops.setup.spec, Options(), str(path), 0))
        monkeypatch.setattr(serving._gate, "receive", lambda _client, message, _now: received.append(message.id))
        monkeypatch.setattr(serving._gate, "tick", lambda _now: at_ticks.append(len(received)))

        def step(_flush):
            at_steps.append(len(received))
            if len(received) == BURST:
                raise SystemExit
            return False

        monkeypatch.setattr(worker, "step", step)
        # Within a process, what has been sent has arrived.
        with serving._socket, pytest.raises(SystemExit):
            serving._socket.bind("inproc://burst")
            client.connect("inproc://burst")
            for id_ in range(BURST):
                client.send(msgspec.msgpack.encode([msgspec.structs.replace(request([1], max_tokens=1), id=id_)]))
            serving.run()
    assert received == list(range(BURST))
    assert len(at_steps) >= BURST / 3 and at_steps[0] > 0
    assert at_ticks == [BURST]
