"""The SQLite engine: one file in the home, with its keys and seal beside it."""

import fcntl
import math
import os
import sqlite3
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import ClassVar

from acc_ray.core.errors import JournalError
from acc_ray.journal import engine
from acc_ray.journal.engine import Row
from acc_ray.journal.home import open_private, write_private

_FILES = ("keys/*.key", "seal.json", "*.cursor", "constitution-*.wasm")


class Connection(engine.Connection):
    BODY_HOLDS = "instr(body, ?) > 0"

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
    TYPES: ClassVar = {"seq": "INTEGER", "bytes": "BLOB", "text": "TEXT"}  # only INTEGER makes a primary key the row id
    BODY_HOLDS: ClassVar = Connection.BODY_HOLDS
    lost_at, waits_out_outages = -math.inf, False

    def __init__(self, path: Path) -> None:
        self._folder, self.location = path.parent, str(path)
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

    def __str__(self) -> str:
        return str(self._folder)

    def prepare(self) -> None:
        with self._my_turn():
            self._writer.query("PRAGMA journal_mode=WAL")

    def purge(self, rewrite: bool = True) -> None:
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
        with self._my_turn(patient), self._writer.transaction("BEGIN IMMEDIATE") as db:
            yield db

    @contextmanager
    def starting(self) -> Iterator[None]:
        with os.fdopen(open_private(self._folder / "start.lock")) as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    def read_file(self, name: str) -> bytes | None:
        try:
            return (self._folder / name).read_bytes()
        except FileNotFoundError:
            return None
        except OSError as error:
            raise JournalError(f"{self._folder / name} cannot be read: {error.strerror}.") from None

    def write_file(self, name: str, content: bytes, replace: bool = True) -> None:
        if replace or not (self._folder / name).exists():
            write_private(self._folder / name, content)

    def is_at_hand(self) -> bool:
        if not self._writing.acquire(blocking=False):
            return False
        try:
            fcntl.flock(self._turn, fcntl.LOCK_EX | fcntl.LOCK_NB)
            fcntl.flock(self._turn, fcntl.LOCK_UN)
        except BlockingIOError:
            return False
        finally:
            self._writing.release()
        return True

    def remove_files(self) -> None:
        for name in self.file_names():
            (self._folder / name).unlink()

    def file_names(self) -> list[str]:
        return [str(path.relative_to(self._folder)) for pattern in _FILES for path in self._folder.glob(pattern)]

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
        deadline = time.monotonic() + engine.PATIENCE
        while time.monotonic() < deadline:
            with suppress(BlockingIOError):
                return fcntl.flock(self._turn, fcntl.LOCK_EX | fcntl.LOCK_NB)
            time.sleep(0.001)
        raise engine.lock_is_stuck()

    def close(self) -> None:
        with self._reading, self._writing:
            self._reader.close()
            self._writer.close()
            self._turn.close()
