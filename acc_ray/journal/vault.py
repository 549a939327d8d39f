"""A collective's private keys. In the home they are files; in a database they are wrapped under one secret."""

import os
from hashlib import sha256

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from acc_ray.core.errors import AccError
from acc_ray.core.keys import ARBITER, Key
from acc_ray.journal.engine import Engine
from acc_ray.journal.home import WRAPPING_KEY, Home

KEY_BYTES, NONCE_BYTES = 32, 12
CHECKPOINTS = "checkpoints"  # the key under which saved files are encrypted


class Vault:
    def __init__(self, home: Home, db: Engine) -> None:
        self._home, self._db = home, db

    def key(self, name: str, create: bool = False) -> Key:
        return Key(name, Ed25519PrivateKey.from_private_bytes(self.secret(name, create)))

    def new_key(self, name: str) -> str:
        """Returns its public half. It is kept beside the old one, and counts only once the journal names it."""
        public = Key(name, Ed25519PrivateKey.from_private_bytes(secret := os.urandom(KEY_BYTES))).public
        self.secret(ARBITER)
        self.keep(f"{name}.{public[:16]}", secret, replace=False)
        return public

    def rotated(self, name: str, public: str) -> Key:
        return Key(name, self.key(f"{name}.{public[:16]}").secret)

    def secret(self, name: str, create: bool = False) -> bytes:
        if create and self._db.read_file(_file(name)) is None:
            if name != ARBITER:
                self.secret(ARBITER)  # a key wrapped under a wrong secret would be of no use to anyone
            self.keep(name, os.urandom(KEY_BYTES), replace=False)
        stored = self._db.read_file(_file(name))
        if stored is None or len(secret := self._unwrapped(name, stored)) != KEY_BYTES:
            raise AccError(f"The key {_file(name)} of {self._db} is missing or damaged. Restore it from a backup.")
        return secret

    def keep(self, name: str, secret: bytes, replace: bool) -> None:
        if self._home.database:
            nonce = os.urandom(NONCE_BYTES)
            secret = nonce + self._cipher(create=name == ARBITER).encrypt(nonce, secret, name.encode())
        self._db.write_file(_file(name), secret, replace)

    def names(self) -> list[str]:
        """The arbiter's first."""
        files = (file for file in self._db.file_names() if file.startswith("keys/"))
        return sorted((file.removeprefix("keys/").removesuffix(".key") for file in files), key=ARBITER.__ne__)

    def _unwrapped(self, name: str, stored: bytes) -> bytes:
        if not self._home.database:
            return stored
        try:
            return self._cipher().decrypt(stored[:NONCE_BYTES], stored[NONCE_BYTES:], name.encode())
        except (InvalidTag, ValueError):
            raise self._locked() from None

    def _cipher(self, create: bool = False) -> AESGCM:
        if (secret := self._home.wrapping_key(create)) is None:
            raise self._locked()
        return AESGCM(sha256(secret.encode(errors="surrogateescape")).digest())

    def _locked(self) -> AccError:
        return AccError(
            f"The keys in {self._db} are wrapped under a secret that this process lacks. Set {WRAPPING_KEY} as it was "
            "when they were put there. If it was not set then, take it from the file journal-key in that home."
        )


def _file(name: str) -> str:
    return f"keys/{name}.key"
