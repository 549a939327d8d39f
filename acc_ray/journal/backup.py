"""A whole journal with its keys, as one encrypted file. It is read at one moment, beside running agents."""

import os
import struct
import time
import zlib
from collections.abc import Iterator
from contextlib import closing
from itertools import count
from typing import Any, BinaryIO

import msgspec
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.kdf.scrypt import Scrypt
from msgspec.structs import replace

from acc_ray.core import events as ev
from acc_ray.core.errors import BadInput, JournalDamaged
from acc_ray.core.keys import OPERATOR, Key
from acc_ray.journal.commit import Write, commit
from acc_ray.journal.home import Home
from acc_ray.journal.journal import Journal
from acc_ray.journal.migration import pages
from acc_ray.journal.schema import FORMAT, TABLES, Head
from acc_ray.journal.verify import Verification, verify

MAGIC, SALT_BYTES = b"acc-ray backup 1\n", 16
_LENGTH = struct.Struct(">I")


class Header(msgspec.Struct, frozen=True):
    collective: str
    taken_at: float
    head: Head
    files: dict[str, bytes]
    keys: dict[str, bytes]
    operator: bytes  # the key in force
    runs: tuple[str, ...]


def write_backup(journal: Journal, file: BinaryIO, passphrase: str) -> Header:
    file.write(MAGIC + (salt := os.urandom(SALT_BYTES)))
    cipher, numbers = _cipher(passphrase, salt), count()

    def put(value: object) -> None:
        sealed = cipher.encrypt(next(numbers).to_bytes(12), zlib.compress(msgspec.msgpack.encode(value), 1), MAGIC)
        file.write(_LENGTH.pack(len(sealed)) + sealed)

    # The seal and the cursors come first, so that none is past the head. The keys come last, so that none is missing.
    names = (name for name in journal.db.file_names() if not name.startswith("keys/"))
    files = {name: journal.db.read_file(name) or b"" for name in names}
    with closing(Journal(journal.home)) as still, still.db.snapshot() as db:
        head, taken_at = Head(*db.query("SELECT * FROM head")[0]), time.time()
        keys = {name: journal.vault.secret(name) for name in journal.vault.names()}
        ids = [row[0] for row in db.query("SELECT id FROM tasks WHERE id > 'schedule:' AND id < 'schedule;'")]
        schedules = journal.tasks([id for id in ids if "/" not in id], head.seq)
        runs = tuple(f"{task.id}/{task.run.number if task.run else 1}" for task in schedules)
        operator = journal.key(OPERATOR).secret.private_bytes_raw()
        put(header := Header(journal.control().name, taken_at, head, files, keys, operator, runs))
        for page in pages(db.query):
            put(page)
    put(None)
    return header


class Backup:
    def __init__(self, file: BinaryIO, passphrase: str) -> None:
        if file.read(len(MAGIC)) != MAGIC:
            raise BadInput(f"{file.name} is no backup of this release's. Make one with `acc backup`.")
        self._file, self._cipher, self._numbers = file, _cipher(passphrase, file.read(SALT_BYTES)), count()
        self.header = msgspec.convert(self._next(), Header)
        if self.header.head.format > FORMAT:
            raise BadInput(f"{file.name} is from a later release. Upgrade acc-ray.")

    def restore(self, home: Home, by: str) -> Verification:
        """The journal and the event that marks its restore commit together, so no agent finds one alone."""
        with Journal.starting(home), closing(Journal(home)) as target:
            if target.db.has_table("head"):
                fix = "Set journal.url to another database" if home.database else "Pass a new --home"
                raise BadInput(f"{target.db} holds a collective, which is left as it is. {fix}.")
            target.db.prepare()
            try:
                found = self._fill(target, by)
            except BaseException:
                target.db.remove_files()  # or the next collective here would be founded on these keys
                raise
            target.mark_home()
            return found

    def _fill(self, target: Journal, by: str) -> Verification:
        header = self.header
        for name, secret in header.keys.items():
            target.vault.keep(name, secret, replace=True)
        for name, content in header.files.items():
            target.db.write_file(name, content)
        with target.db.transaction() as db:
            target.create_tables(db, replace(header.head, format=FORMAT))
            for table, rows in self._pages():
                db.insert(f"INSERT INTO {table} VALUES {{rows}}", rows)
            key = Key(OPERATOR, Ed25519PrivateKey.from_private_bytes(header.operator))
            commit(
                db,
                lambda _: key,
                [Write(None, [ev.Restored(header.taken_at, time.time(), header.runs, by)])],
                time.time(),
            )
        if not (found := verify(target)):
            with target.db.transaction() as db:
                for table in TABLES:
                    db.query(f"DROP TABLE {table}")
            raise JournalDamaged(f"Nothing was restored. Try an earlier backup. {found}")
        return found

    def _pages(self) -> Iterator[Any]:
        return (page for page in iter(self._next, None) if page[0] in TABLES)

    def _next(self) -> Any:
        number = next(self._numbers)
        try:
            (length,) = _LENGTH.unpack(self._file.read(_LENGTH.size))
            sealed = self._file.read(min(length, os.fstat(self._file.fileno()).st_size))
            return msgspec.msgpack.decode(zlib.decompress(self._cipher.decrypt(number.to_bytes(12), sealed, MAGIC)))
        except (struct.error, InvalidTag):
            why = "is damaged or cut short" + (", or the passphrase is wrong" if number == 0 else "")
            raise BadInput(f"{self._file.name} {why}. Nothing was restored.") from None


def _cipher(passphrase: str, salt: bytes) -> AESGCM:
    return AESGCM(Scrypt(salt, 32, n=2**16, r=8, p=1).derive(passphrase.encode(errors="surrogateescape")))
