"""Taking connections, on the loop that the server uses."""

import asyncio
import resource
import socket
from contextlib import ExitStack, closing

import uvloop

from ekiden.front.http import acceptor
from ekiden.front.network import listen


class Greeter(asyncio.Protocol):
    def connection_made(self, transport):
        transport.close()


async def turns_until_accepted(clients, meanwhile=None):
    accepted, turns = [], 0
    with listen("127.0.0.1", 0) as listener, ExitStack() as stack:
        stack.enter_context(closing(acceptor.Acceptor(listener, lambda: accepted.append(Greeter()) or accepted[-1])))
        for _ in range(clients):
            stack.enter_context(socket.create_connection(listener.getsockname()))
        if meanwhile:
            await meanwhile(accepted)
        while len(accepted) < clients:
            turns += 1
            await asyncio.sleep(0)
        await asyncio.sleep(0.01)  # for the transports to close
    return turns


def test_a_burst_of_clients_takes_a_few_turns_of_the_loop():
    assert uvloop.run(turns_until_accepted(100)) < 10


def test_clients_wait_while_descriptors_are_short(monkeypatch, caplog):
    async def run_short(accepted):
        limits = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
        try:
            while "new connections must wait" not in caplog.text:
                await asyncio.sleep(0)
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        assert not accepted

    monkeypatch.setattr(acceptor, "_RETRY_SEC", 0.01)
    uvloop.run(turns_until_accepted(3, run_short))
