"""The journal: founding it, opening it and writing to it."""

import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress

import msgspec
from msgspec.structs import astuple

from acc_ray.core import events as ev
from acc_ray.core.errors import BadInput, Fenced, JournalError, NotFound, check_installed
from acc_ray.core.keys import ARBITER, OPERATOR, Key
from acc_ray.journal.commit import Receipt, Write, commit
from acc_ray.journal.engine import CommitUnheard, Connection, Engine
from acc_ray.journal.home import Home, write_private
from acc_ray.journal.reader import Reader
from acc_ray.journal.schema import FORMAT, MOVED, SCHEMA, Head
from acc_ray.journal.sqlite import Sqlite
from acc_ray.journal.vault import CHECKPOINTS, Vault

ASK_AFTER_COMMIT_FOR = 60.0


class Journal(Reader):
    def __init__(self, home: Home) -> None:
        super().__init__(_engine_of(home))
        self.home, self.vault = home, Vault(home, self.db)
        self._rotated: dict[str, tuple[int, Key | None]] = {}  # as of a control version

    @classmethod
    def exists(cls, home: Home) -> bool:
        if home.database is None:
            return home.marker.exists()
        with closing(cls(home)) as journal:
            return journal.db.has_table("head")

    @classmethod
    def open(cls, home: Home) -> "Journal":
        journal = cls(home) if home.database or home.journal.is_file() else None
        if journal is None or not journal.db.has_table("head"):
            where, other = (journal.db, "--collective") if journal and home.database else (home.path, "--home")
            raise NotFound(f"There is no collective in {where}. Start one with `acc up`, or pass {other}.")
        if (found := journal.db.query("SELECT format FROM head")) == [(MOVED,)]:
            raise BadInput(f"The journal has moved from {journal.db}. Set journal.url to its new place, or unset it.")
        if found not in ([(1,)], [(FORMAT,)]):
            raise JournalError(
                f"The journal in {journal.db} has format {found[0][0] if found else 'none'}, and this release reads "
                f"formats up to {FORMAT}. Upgrade acc-ray."
            )
        return journal

    @classmethod
    @contextmanager
    def starting(cls, home: Home) -> Iterator[None]:
        with closing(cls(home)) as journal, journal.db.starting():
            yield

    @classmethod
    def create(cls, home: Home, name: str) -> "Journal":
        """Open the collective's journal, founding it first if need be. The caller is `starting`."""
        with closing(cls(home)) as new:
            is_founded = new.db.has_table("head")
            if home.database and home.marker.exists():
                new._check_is_of_home(is_founded)
            if not is_founded:
                new._found(name)
        journal = cls.open(home)
        if (found := journal.control().name) != name:
            raise BadInput(f"{journal.db} is the home of collective {found!r}. Give {name!r} its own home.")
        journal.vault.secret(CHECKPOINTS, create=True)
        journal.mark_home()
        return journal

    def mark_home(self) -> None:
        """So that the home alone leads to this journal."""
        home = self.home
        if home.database:
            pointer = {"url": self.db.location, "collective": home.database.collective}
            write_private(home.pointer, msgspec.json.encode(pointer))
        else:
            home.pointer.unlink(missing_ok=True)
        if not home.marker.exists():
            write_private(home.marker, self.control().uuid.encode())

    def create_tables(self, db: Connection, head: Head) -> None:
        for statement in SCHEMA.format(**self.db.TYPES).split(";"):
            db.query(statement)
        db.insert("INSERT INTO head VALUES {rows}", [astuple(head)])

    def _check_is_of_home(self, is_founded: bool) -> None:
        """A mistyped URL must not begin an empty collective in the place of the one that has the tasks."""
        if not is_founded or self.control().uuid != self.home.marker.read_text():
            fix = "Correct journal.url" if self.home.pointer.exists() else "Move it with `acc journal migrate`"
            raise BadInput(
                f"{self.home.path} is the home of a collective that is not in {self.db}. {fix}, or pass another --home."
            )

    def _found(self, name: str) -> None:
        self.db.prepare()
        key, operator = self.vault.key(ARBITER, create=True), self.vault.key(OPERATOR, create=True)
        events: list[ev.Event] = [
            ev.CollectiveCreated(name, str(uuid.uuid4()), key.public),
            ev.KeyRegistered(OPERATOR, operator.public),
        ]
        with self.db.transaction() as db:
            self.create_tables(db, Head())
            commit(db, lambda _: key, [Write(None, events)], time.time())

    def close(self) -> None:
        self.db.close()

    def commit(self, key: Key, writes: Sequence[Write], patient: bool = True) -> Receipt:
        """After a JournalError nothing was written, so the same writes can be tried again."""
        try:
            with self.db.transaction(patient) as db:
                receipt = commit(db, lambda version: self._rotated_key(key.name, version) or key, writes, time.time())
        except CommitUnheard:
            if not self._has_landed(receipt):
                raise
        return receipt

    def key(self, name: str, create: bool = False) -> Key:
        """The one in force."""
        return self._rotated_key(name, self.head().control) or self.vault.key(name, create)

    def _rotated_key(self, name: str, version: int) -> Key | None:
        """So a process goes over to a new key with its next commit, and needs no restart."""
        if self._rotated.get(name, (0,))[0] != version:
            records = self._records("WHERE seq IN (SELECT seq FROM control WHERE id = ?)", [f"key.rotated/{name}"])
            keys = (self.vault.rotated(name, r.body.public_key) for r in records if isinstance(r.body, ev.KeyRotated))
            self._rotated[name] = version, next(keys, None)
        return self._rotated[name][1]

    def _has_landed(self, receipt: Receipt) -> bool:
        """Asked under the writers' lock, by when the lost transaction has ended one way or the other."""
        deadline = time.monotonic() + ASK_AFTER_COMMIT_FOR
        while time.monotonic() < deadline:
            with suppress(JournalError), self.db.transaction() as db:
                return db.query("SELECT hash FROM events WHERE seq = ?", [receipt.seq]) == [(receipt.hash,)]
            time.sleep(0.2)
        # An agent then lets go of the task, and takes it up again from whatever the journal holds.
        raise Fenced(f"{self.db} went away during a write, which may have been stored. Look before you repeat it.")

    def write(self, key: Key, write: Write) -> None:
        if refusal := self.commit(key, [write], patient=False).refusals[0]:
            raise refusal


def _engine_of(home: Home) -> Engine:
    if home.database is None:
        return Sqlite(home.journal)
    check_installed("postgres", "psycopg")
    from acc_ray.journal.postgres import Postgres

    return Postgres(home.database)
