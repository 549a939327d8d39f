"""The SQLite engine. All that is particular to SQLite is in this file; the SQL elsewhere is also PostgreSQL's."""

import fcntl
import os
import sqlite3
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import Any

from acc_ray.core.errors import JournalError
from acc_ray.journal.home import open_private
from acc_ray.journal.schema import chunks, marks

Row = tuple[Any, ...]
ROWS_PER_STATEMENT = 64
PATIENCE = 15.0


class Connection:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._db = sqlite3.connect(
            path, timeout=5, isolation_level=None, check_same_thread=False, cached_statements=400
        )

    def query(self, sql: str, parameters: Sequence[object] = ()) -> list[Row]:
        try:
            return self._db.execute(sql, parameters).fetchall()  # an unfinished cursor would pin the WAL
        except sqlite3.Error as error:
            raise self._failure(error) from None

    def insert(self, sql: str, rows: Sequence[Sequence[object]]) -> None:
        """`{rows}` in the statement stands for many at once: `executemany` would wait for the GIL after each."""
        for some in chunks(rows, ROWS_PER_STATEMENT):
            values = ",".join([f"({marks(len(some[0]))})"] * len(some))
            self.query(sql.format(rows=values), [*chain.from_iterable(some)])

    @contextmanager
    def transaction(self, begin: str) -> Iterator["Connection"]:
        self.query(begin)
        try:
            yield self
            self.query("COMMIT")
        finally:
            if self._db.in_transaction:
                self.query("ROLLBACK")

    def close(self) -> None:
        self._db.close()

    def _failure(self, error: sqlite3.Error) -> JournalError:
        return JournalError(f"The journal {self._path} cannot be used: {error}. Check the file and its disk.")


class Sqlite:
    """One connection that reads and one that writes, so that a read never waits for a commit."""

    SEQ, BYTES = "INTEGER", "BLOB"  # column types; only INTEGER makes a primary key the row id

    def __init__(self, path: Path) -> None:
        try:
            if not path.exists():  # SQLite gives its side files the mode of this one
                os.close(open_private(path))
            self._turn = os.fdopen(open_private(path.with_suffix(".lock")))
            self._reader, self._writer = Connection(path), Connection(path)
        except (OSError, sqlite3.Error) as error:
            raise JournalError(f"The journal {path} cannot be opened: {error}. Check its permissions.") from None
        self._reading, self._writing = threading.Lock(), threading.Lock()
        self._writer.query("PRAGMA synchronous=FULL")
        self._writer.query("PRAGMA secure_delete=ON")

    def prepare(self) -> None:
        with self._my_turn():
            self._writer.query("PRAGMA journal_mode=WAL")

    def purge(self, rewrite: bool = True) -> None:
        """Leave no copy of what was erased: in the log, nor, after a rewrite, in the unused corners of pages."""
        with self._my_turn(patient=False):
            if rewrite:
                self._writer.query("VACUUM")
            if self._writer.query("PRAGMA wal_checkpoint(TRUNCATE)")[0][0]:
                raise JournalError("A reader holds the journal's log, which still has the erased text. Try again.")

    def has_table(self, name: str) -> bool:
        return bool(self.query("SELECT 1 FROM sqlite_master WHERE name = ?", [name]))

    def query(self, sql: str, parameters: Sequence[object] = ()) -> list[Row]:
        with self._reading:
            return self._reader.query(sql, parameters)

    @contextmanager
    def snapshot(self) -> Iterator[Connection]:
        with self._reading, self._reader.transaction("BEGIN") as db:
            yield db

    @contextmanager
    def transaction(self, patient: bool = True) -> Iterator[Connection]:
        """One writer at a time, across processes. A person should not be kept waiting for one that is stuck."""
        with self._my_turn(patient), self._writer.transaction("BEGIN IMMEDIATE") as db:
            yield db

    @contextmanager
    def _my_turn(self, patient: bool = True) -> Iterator[None]:
        # The kernel hands a file lock to the next waiter at once, where SQLite's own lock sleeps and retries.
        with self._writing:
            if patient:
                fcntl.flock(self._turn, fcntl.LOCK_EX)
            else:
                self._try_for_turn()
            try:
                yield
            finally:
                fcntl.flock(self._turn, fcntl.LOCK_UN)

    def _try_for_turn(self) -> None:
        deadline = time.monotonic() + PATIENCE
        while time.monotonic() < deadline:
            with suppress(BlockingIOError):
                return fcntl.flock(self._turn, fcntl.LOCK_EX | fcntl.LOCK_NB)
            time.sleep(0.001)
        raise JournalError(
            f"Nothing was written: another process has held the journal's lock for {PATIENCE:g} s, and no agent can "
            "act meanwhile. Resume or end any acc command or script that is suspended."
        )

    def close(self) -> None:
        with self._reading, self._writing:
            self._reader.close()
            self._writer.close()
            self._turn.close()
