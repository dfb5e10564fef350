"""Messages that are signed with the cluster key."""

import hmac

import msgspec
from msgspec import Struct

from ekiden.core.errors import EkidenError
from ekiden.curve import derive_secret


class ForgedError(EkidenError):
    """A message was not sealed with this cluster's key, or is no longer good."""


class Sealer:
    """Signs messages, and does not hide them. The signature covers the type, so none can pose as another."""

    def __init__(self, secret: bytes) -> None:
        self._secret = secret

    def seal(self, message: Struct) -> bytes:
        payload = msgspec.json.encode(message)
        return self._sign(type(message), payload) + b"." + payload

    def open[S: Struct](self, sealed: bytes, shape: type[S]) -> S:
        signature, _, payload = sealed.partition(b".")
        if not hmac.compare_digest(signature, self._sign(shape, payload)):
            raise ForgedError("the message is not signed with this cluster's key")
        try:
            return msgspec.json.decode(payload, type=shape)
        except msgspec.DecodeError as error:
            raise ForgedError(f"the message is from another version of Ekiden: {error}") from None

    def _sign(self, shape: type[Struct], payload: bytes) -> bytes:
        return hmac.new(self._secret, shape.__name__.encode() + payload, "sha256").hexdigest().encode()


def make_sealer(cluster_key: str) -> Sealer:
    return Sealer(derive_secret(cluster_key, "http"))
