"""Seals: the signed head of the chain, kept outside it. A chain alone cannot show that its tail was cut."""

from pathlib import Path

import msgspec
from msgspec.structs import replace

from acc_ray.core.control import Control
from acc_ray.core.errors import BadInput, JournalDamaged
from acc_ray.core.keys import ARBITER, Key, is_signed
from acc_ray.core.values import digest_of
from acc_ray.journal.journal import Journal

SEAL = "seal.json"


class Seal(msgspec.Struct, frozen=True):
    collective: str  # its UUID
    seq: int
    hash: str
    public_key: str
    signature: bytes = b""

    @classmethod
    def of_head(cls, journal: Journal, key: Key) -> "Seal":
        head = journal.head()
        seal = cls(journal.control().uuid, head.seq, head.hash.hex(), key.public)
        return replace(seal, signature=key.sign(seal._message()))

    @classmethod
    def read(cls, path: Path) -> "Seal":
        try:
            return msgspec.json.decode(path.read_text(encoding="utf-8-sig"), type=cls)
        except (OSError, ValueError) as error:
            raise BadInput(f"{path} is not a seal ({error}). Make one with `acc verify --export-seal FILE`.") from None

    @classmethod
    def newest(cls, journal: Journal) -> "Seal | None":
        """The arbiter's."""
        try:
            return None if (kept := journal.db.read_file(SEAL)) is None else msgspec.json.decode(kept, type=cls)
        except ValueError:
            raise JournalDamaged(f"the seal {SEAL} of {journal.db} is damaged") from None

    def encode(self) -> bytes:
        return msgspec.json.format(msgspec.json.encode(self)) + b"\n"

    def problem(self, journal: Journal, control: Control) -> str | None:
        """How the journal contradicts this seal, if it does."""
        if self.collective != control.uuid or self.public_key not in control.keys_of(ARBITER):
            return "the seal belongs to another collective or key"
        if not is_signed(self.public_key, self._message(), self.signature):
            return "the seal's signature is wrong"
        if (found := journal.hash_at(self.seq)) is None:
            return f"the tail was cut: a seal covers events up to {self.seq}"
        return None if found.hex() == self.hash else "history was rewritten at or before this sealed event"

    def _message(self) -> bytes:
        return digest_of(["seal", self.collective, self.seq, self.hash]).encode()
