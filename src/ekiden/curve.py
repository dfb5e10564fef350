"""Guards a ZeroMQ socket with the cluster key. Both sides of the cluster use this; it needs neither."""

import hashlib
from functools import cache

import zmq
from zmq.utils import z85


@cache
def derive_secret(cluster_key: str, purpose: str) -> bytes:
    # Slow on purpose: a recorded handshake lets an eavesdropper test guesses of the key.
    return hashlib.scrypt(cluster_key.encode(), salt=f"ekiden {purpose}".encode(), n=2**14, r=8, p=1, dklen=32)


def guard_server(socket: "zmq.Socket[bytes]", cluster_key: str) -> None:
    """Call before `bind`. CURVE never sends the server's public key, and no client gets in without it."""
    socket.curve_server = True
    socket.curve_secretkey = z85.encode(derive_secret(cluster_key, "curve"))


def guard_client(socket: "zmq.Socket[bytes]", cluster_key: str) -> None:
    """Call before `connect`."""
    socket.curve_publickey, socket.curve_secretkey = zmq.curve_keypair()
    socket.curve_serverkey = zmq.curve_public(z85.encode(derive_secret(cluster_key, "curve")))
