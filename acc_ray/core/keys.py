"""Ed25519 identities."""

from dataclasses import dataclass

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

ARBITER = "arbiter"  # holds the collective's key
OPERATOR = "operator"  # whoever can read the home


@dataclass(frozen=True)
class Key:
    name: str
    secret: Ed25519PrivateKey

    @property
    def public(self) -> str:
        return self.secret.public_key().public_bytes_raw().hex()

    def sign(self, message: bytes) -> bytes:
        return self.secret.sign(message)


def is_signed(public: str, message: bytes, signature: bytes) -> bool:
    try:
        Ed25519PublicKey.from_public_bytes(bytes.fromhex(public)).verify(signature, message)
    except (InvalidSignature, ValueError):
        return False
    return True
