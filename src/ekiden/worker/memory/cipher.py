"""AES-256-GCM for the frames that go one way over one connection."""

import hmac
from collections.abc import Iterator
from itertools import count

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

TAG_BYTES = 16
# A piece is still in the core's cache when the socket takes it, and the other end works on the one before.
PIECE_BYTES = 1 << 20


class FrameCipher:
    """A frame travels as its ciphertext and a tag, wherever either end's buffers are cut.

    Each frame has a key of its own, made from its number. So one that is out of place fails, the fixed nonce is used
    once a key, and no key nears GCM's limit on data however long the connection lasts.
    """

    def __init__(self, key: bytes) -> None:
        self._key, self._frame_numbers = key, count()
        self._scratch = memoryview(bytearray(PIECE_BYTES))

    def seal(self, buffers: list[memoryview]) -> Iterator[list[memoryview]]:
        """Yields what to send, which is good until the next."""
        encryptor = self._next_cipher().encryptor()
        for plain, sealed in self._pieces(buffers):
            encryptor.update_into(plain, sealed)
            yield [sealed]
        encryptor.finalize()
        yield [memoryview(encryptor.tag)]

    def unseal(self, buffers: list[memoryview]) -> Iterator[list[memoryview]]:
        """Yields what to fill from the connection. Until it returns, no one vouches for the bytes in `buffers`."""
        decryptor, tag = self._next_cipher().decryptor(), bytearray(TAG_BYTES)
        for plain, sealed in self._pieces(buffers):
            yield [sealed]
            decryptor.update_into(sealed, plain)
        yield [memoryview(tag)]
        try:
            decryptor.finalize_with_tag(bytes(tag))
        except InvalidTag:
            raise ConnectionError("a frame was altered on its way") from None

    def _next_cipher(self) -> Cipher[modes.GCM]:
        key = hmac.digest(self._key, next(self._frame_numbers).to_bytes(8), "sha256")
        return Cipher(algorithms.AES256(key), modes.GCM(bytes(12)))

    def _pieces(self, buffers: list[memoryview]) -> Iterator[tuple[memoryview, memoryview]]:
        for buffer in buffers:
            for start in range(0, len(buffer), PIECE_BYTES):
                plain = buffer[start : start + PIECE_BYTES]
                yield plain, self._scratch[: len(plain)]
