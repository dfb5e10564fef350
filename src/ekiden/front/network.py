"""Addresses and listening sockets."""

import socket
from ipaddress import ip_address

from ekiden.core.cluster_config import Address
from ekiden.core.errors import StartupError


def listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=_family(host))
    except OSError as error:
        reason = str(error.strerror).partition(" (while")[0]
        raise StartupError(f"cannot listen on {host}:{port}: {reason}; choose another host or port") from None


def address_of(listener: socket.socket) -> Address:
    return Address(*listener.getsockname()[:2])


def is_loopback(host: str) -> bool:
    """No other name is looked up, as it might resolve differently by the time that it is used."""
    try:
        return host == "localhost" or ip_address(host).is_loopback
    except ValueError:
        return False


def is_wildcard(bound_host: str) -> bool:
    return ip_address(bound_host).is_unspecified


def host_toward(other: Address, wildcard: str) -> str:
    """This machine's address as the other sees it. Connecting a datagram socket only picks a route."""
    with socket.socket(_family(wildcard), socket.SOCK_DGRAM) as probe:
        probe.connect(other)
        return address_of(probe).host


def _family(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET
