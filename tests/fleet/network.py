"""Hosts in network namespaces of the test's own. They need no privilege, and nothing leads out of them."""

import os
import shutil
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from threading import Lock
from unittest.mock import patch

from tests.fleet.helpers import needs

IP = shutil.which("ip", path=f"{os.environ['PATH']}:/usr/sbin:/sbin") or "ip"
ISOLATE = ("unshare", "--user", "--map-root-user", "--net")
# Keeps a namespace alive. A socket stays in the namespace where it was made, so it makes the test's.
HOLDER = """
import socket
line = socket.socket(fileno=0)
line.send(b"!")
while line.recv(1):
    with socket.socket() as made:
        socket.send_fds(line, [b"!"], [made.fileno()])
"""


def _namespaces_work():
    command = [*ISOLATE, IP, "link", "add", "type", "veth"]
    return shutil.which("unshare") and subprocess.run(command, capture_output=True).returncode == 0


needs_namespaces = needs(_namespaces_work(), "iproute2 and unprivileged network namespaces")


class Host:
    def __init__(self, stack, unshare, address):
        self.address = address
        self._line, theirs = socket.socketpair()
        self._lock = Lock()
        with theirs:
            holder = subprocess.Popen([*unshare, sys.executable, "-IS", "-c", HOLDER], stdin=theirs)
        stack.enter_context(holder)
        stack.enter_context(self._line)
        assert self._line.recv(1), "no namespace was made"
        self.pid = holder.pid
        self.prefix = ("nsenter", f"--target={self.pid}", "--user", "--net", "--preserve-credentials")
        self.ip("link set lo up")

    def ip(self, *commands):
        subprocess.run([*self.prefix, IP, "-batch", "-"], input="\n".join(commands) + "\n", text=True, check=True)

    def connect(self, address, *ignored):
        with self._lock:
            self._line.send(b"?")
            connection = socket.socket(fileno=socket.recv_fds(self._line, 1, 1)[1][0])
        connection.connect(address)
        return connection


class Network:
    """Hosts around one router, which can lose all packets between two of them without a word to either."""

    def __init__(self, stack):
        self._stack, self._hosts = stack, 0
        self.router = Host(stack, ISOLATE, "10.0.0.1")

    def add_host(self):
        self._hosts += 1
        router, wire = self.router, f"wire{self._hosts}"
        host = Host(self._stack, (*router.prefix, "unshare", "--net"), f"10.0.{self._hosts}.2")
        gateway = f"10.0.{self._hosts}.1"
        router.ip(
            f"link add {wire} type veth peer name eth0 netns {host.pid}",
            f"address add {gateway}/24 dev {wire}",
            f"link set {wire} up",
        )
        forward = f"echo 1 > /proc/sys/net/ipv4/conf/{wire}/forwarding"
        subprocess.run([*router.prefix, "sh", "-c", forward], check=True)
        host.ip(f"address add {host.address}/24 dev eth0", "link set eth0 up", f"route add 10.0.0.0/16 via {gateway}")
        return host

    @contextmanager
    def partition(self, these, those):
        pairs = [(one.address, other.address) for one in these for other in those]
        rules = [f"from {a} to {b} blackhole" for pair in pairs for a, b in (pair, pair[::-1])]
        self.router.ip(*(f"rule add {rule}" for rule in rules))
        yield
        self.router.ip(*(f"rule del {rule}" for rule in rules))


@contextmanager
def private_network():
    """Meanwhile this process makes its own connections from the router, which no partition cuts off."""
    with ExitStack() as stack:
        network = Network(stack)
        with patch.object(socket, "create_connection", network.router.connect):
            yield network
