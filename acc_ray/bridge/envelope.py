"""An envelope: signed by its sender, and sealed so that only its recipient can read it."""

import os
from functools import lru_cache
from hashlib import sha256

import msgspec
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from acc_ray.core.events import Card, Value
from acc_ray.core.keys import Key, is_signed

MAX_BYTES = 8 * 2**20
_PURPOSE = b"acc-ray envelope 1\0"


class Unacceptable(Exception):
    """Why an envelope is refused, in one word."""


class Header(Value, frozen=True):
    sender: Card
    to: str  # the recipient's key
    nonce: bytes
    ticket: bytes = b""  # an invite's signature on the sender's card


class Envelope(Value, frozen=True, array_like=True):
    header: Header
    sealed: bytes
    signature: bytes


class Identity:
    """A collective, as its peers know it."""

    def __init__(self, name: str, key: Key) -> None:
        self._key = key
        self._box = X25519PrivateKey.from_private_bytes(_derived(key.secret.private_bytes_raw(), b"box"))
        self.card = Card(name, key.public, self._box.public_key().public_bytes_raw().hex())
        self._cipher = lru_cache(4096)(self._cipher_with)

    def seal(self, to: Card, body: bytes, ticket: bytes = b"") -> bytes:
        header = Header(self.card, to.key, os.urandom(12), ticket)
        sealed = self._cipher(to.box).encrypt(header.nonce, body, msgspec.msgpack.encode(header))
        return msgspec.msgpack.encode(Envelope(header, sealed, self._key.sign(_signed_part(header, sealed))))

    def open(self, data: bytes) -> tuple[Header, bytes]:
        """Whether the sender is anyone that we know is for the caller to judge. Raises Unacceptable."""
        try:
            if len(data) > MAX_BYTES:
                raise Unacceptable("oversized")
            envelope = msgspec.msgpack.decode(data, type=Envelope)
            header = envelope.header
            if not is_signed(header.sender.key, _signed_part(header, envelope.sealed), envelope.signature):
                raise Unacceptable("forged")
            if header.to != self.card.key:
                raise Unacceptable("misaddressed")
            cipher = self._cipher(header.sender.box)
            return header, cipher.decrypt(header.nonce, envelope.sealed, msgspec.msgpack.encode(header))
        except (ValueError, InvalidTag, RecursionError):
            raise Unacceptable("malformed") from None

    def _cipher_with(self, box: str) -> ChaCha20Poly1305:
        shared = self._box.exchange(X25519PublicKey.from_public_bytes(bytes.fromhex(box)))
        return ChaCha20Poly1305(_derived(shared, b"seal"))


def _signed_part(header: Header, sealed: bytes) -> bytes:
    return _PURPOSE + msgspec.msgpack.encode(header) + sha256(sealed).digest()


def _derived(secret: bytes, use: bytes) -> bytes:
    return HKDF(SHA256(), 32, None, _PURPOSE + use).derive(secret)
