"""The PostgreSQL engine. A collective is a schema, and its writers take turns under an advisory lock."""

import itertools
import math
import re
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache
from hashlib import sha256
from typing import ClassVar, TypeVar

import psycopg
from psycopg.conninfo import conninfo_to_dict, make_conninfo
from psycopg.types.numeric import Int8BinaryDumper

from acc_ray.core.errors import AccError, BadInput, JournalError
from acc_ray.journal import engine
from acc_ray.journal.engine import CommitUnheard, Row
from acc_ray.journal.home import Database

# A node that is switched off closes no socket. These are defaults, which the URL outranks.
_NOTICE_SILENCE: dict[str, str | int | None] = {
    "connect_timeout": 5,
    "keepalives_idle": 5,
    "keepalives_interval": 2,
    "keepalives_count": 3,
    "tcp_user_timeout": 10_000,
    "application_name": "acc-ray",
}
# A plan made while a table was empty is kept for a minute, and must not be a scan.
_SESSION = """
    SET search_path = {schema}; SET enable_seqscan = off; SET jit = off; SET statement_timeout = 0;
    SET default_transaction_isolation = 'read committed';
    SET tcp_keepalives_idle = 5; SET tcp_keepalives_interval = 2; SET tcp_keepalives_count = 3;
    SELECT set_config('synchronous_commit', 'on', false) WHERE current_setting('synchronous_commit') = 'off'
"""
_EVICT_A_STALLED_WRITER = "SET idle_in_transaction_session_timeout = '10s'"
_OLDER_SNAPSHOTS = """
    SELECT 1 FROM pg_stat_activity WHERE datname = current_database() AND pid != pg_backend_pid()
    AND backend_type IS DISTINCT FROM 'autovacuum worker'
    AND greatest(age(backend_xmin), age(backend_xid)) >= age(?::text::xid)
"""
_STILL_THERE = (
    "A long transaction, such as a backup, keeps the erased text in the database's files. Try again after it."
)
PURGE_PATIENCE = 5.0
_T = TypeVar("_T")


class Connection(engine.Connection):
    BODY_HOLDS = "position(? IN body) > 0"

    def __init__(self, conninfo: str, session: str) -> None:
        self._db = psycopg.connect(conninfo, autocommit=True, prepare_threshold=1, client_encoding="utf8")
        self._db.prepared_max = 400
        self._db.adapters.register_dumper(int, Int8BinaryDumper)  # else each size of number makes another statement
        if (encoding := self._db.info.parameter_status("server_encoding")) != "UTF8":
            raise BadInput(f"The journal's database has the encoding {encoding}. Create one with ENCODING 'UTF8'.")
        self._cursor = psycopg.RawCursor(self._db)
        self.script(session)

    def query(self, sql: str, parameters: Sequence[object] = ()) -> list[Row]:
        cursor = self._cursor.execute(_numbered(sql), parameters, binary=True)
        return cursor.fetchall() if cursor.pgresult and cursor.pgresult.nfields else []

    def script(self, statements: str) -> None:
        self._cursor.execute(statements, prepare=False)

    def vacuum(self, rewrite: bool) -> None:
        """It would keep what an older snapshot can see. And while it waits for a lock, everyone waits behind it."""
        ((now,),), deadline = self.query("SELECT pg_current_xact_id()::xid::text"), time.monotonic() + PURGE_PATIENCE
        while rewrite and self.query(_OLDER_SNAPSHOTS, [now]):
            if time.monotonic() > deadline:
                raise JournalError(_STILL_THERE)
            time.sleep(0.1)
        self.script("SET lock_timeout = '2s'")
        try:
            self.script(f"VACUUM ({'FULL, ' * rewrite}ANALYZE) events, artifacts, tasks, decisions")
        except psycopg.errors.LockNotAvailable:
            raise JournalError(_STILL_THERE) from None

    @property
    def is_lost(self) -> bool:
        return self._db.closed

    def close(self) -> None:
        self._db.close()

    def __del__(self) -> None:
        with suppress(AttributeError):
            self.close()


class Postgres:
    TYPES: ClassVar = {"seq": "BIGINT", "bytes": "BYTEA", "text": 'TEXT COLLATE "C"'}
    BODY_HOLDS: ClassVar = Connection.BODY_HOLDS

    def __init__(self, database: Database) -> None:
        try:
            given = conninfo_to_dict(database.url)
            if "@" in str(given.get("host")) or not re.fullmatch(r"[\d,]*", str(given.get("port", ""))):
                raise psycopg.Error
        except psycopg.Error:  # its message would quote the password
            raise BadInput(
                "journal.url is malformed. Write postgresql://USER:PASSWORD@HOST:PORT/DATABASE, "
                "with any @, / or % in the password percent-encoded."
            ) from None
        self.location = make_conninfo("", **{k: v for k, v in given.items() if "password" not in k})
        self._conninfo = make_conninfo("", **_NOTICE_SILENCE | given)
        self._schema = f'"acc_{database.collective[:59]}"'
        self._place = "{host}:{port}/{dbname}".format(**{"host": "", "port": 5432, "dbname": ""} | given)
        self._lock = int.from_bytes(sha256(self._schema.encode()).digest()[:7])
        self._connections: dict[str, Connection] = {}
        self._reading, self._writing, self._starting = threading.Lock(), threading.Lock(), threading.Lock()
        self._purging = threading.Lock()
        self._is_closed, self.waits_out_outages = False, True
        self._wait_until: float | None = 0  # None while all is well. A wrong URL is not waited for.
        self.lost_at = -math.inf

    def __str__(self) -> str:
        return f"schema {self._schema[1:-1]} of PostgreSQL at {self._place}"

    def prepare(self) -> None:
        with self.transaction() as db:
            if not db.query("SELECT to_regnamespace(?)::text", [self._schema])[0][0]:  # its owner needs no more rights
                db.query(f"CREATE SCHEMA {self._schema}")
            db.query("CREATE TABLE IF NOT EXISTS files (name TEXT PRIMARY KEY, content BYTEA NOT NULL)")

    def has_table(self, name: str) -> bool:
        sql = "SELECT 1 FROM pg_tables WHERE schemaname = ? AND tablename = ?"
        return bool(self.query(sql, [self._schema[1:-1], name]))

    def query(self, sql: str, parameters: Sequence[object] = ()) -> list[Row]:
        with self._reading:
            return self._try("reader", lambda db: db.query(sql, parameters))

    @contextmanager
    def snapshot(self) -> Iterator[Connection]:
        with self._reading, self._transaction("reader", "BEGIN ISOLATION LEVEL REPEATABLE READ") as db:
            yield db

    @contextmanager
    def transaction(self, patient: bool = True) -> Iterator[Connection]:
        limit = "" if patient else f"SET LOCAL lock_timeout = {int(engine.PATIENCE * 1000)};"
        begin = f"BEGIN; {limit} SELECT pg_advisory_xact_lock({self._lock})"
        with self._writing, self._transaction("writer", begin) as db:
            yield db

    @contextmanager
    def starting(self) -> Iterator[None]:
        with self._starting:
            self._try("starter", lambda db: db.script(f"SELECT pg_advisory_lock({self._lock + 1})"))
            try:
                yield
            finally:
                self._connections.pop("starter").close()

    def purge(self, rewrite: bool = True) -> None:
        """The planner's statistics hold samples of rows, and so are made afresh."""
        with self._purging:
            try:
                self._try("purger", lambda db: db.vacuum(rewrite))
            finally:
                if db := self._connections.pop("purger", None):
                    db.close()

    def read_file(self, name: str) -> bytes | None:
        return next((row[0] for row in self.query("SELECT content FROM files WHERE name = ?", [name])), None)

    def write_file(self, name: str, content: bytes, replace: bool = True) -> None:
        otherwise = "UPDATE SET content = excluded.content" if replace else "NOTHING"
        sql = f"INSERT INTO files VALUES (?, ?) ON CONFLICT (name) DO {otherwise}"
        with self._writing:
            self._try("writer", lambda db: db.query(sql, [name, content]))

    def is_at_hand(self) -> bool:
        return False

    def remove_files(self) -> None:
        with self.transaction() as db:
            db.query("DELETE FROM files")

    def file_names(self) -> list[str]:
        return [row[0] for row in self.query("SELECT name FROM files")]

    def close(self) -> None:
        self._is_closed = True
        with self._reading, self._writing:
            while self._connections:
                self._connections.popitem()[1].close()

    @contextmanager
    def _transaction(self, use: str, begin: str) -> Iterator[Connection]:
        self._try(use, lambda db: db.script(begin))
        db, is_committing = self._connections[use], False
        try:
            yield db
            is_committing = True
            db.script("COMMIT")
        except BaseException as error:
            self._give_up(use, error)
            if not isinstance(error, psycopg.Error):
                raise
            failure = self._failure(error)
            raise CommitUnheard(str(failure)) if is_committing and db.is_lost else failure from None

    def _try(self, use: str, work: Callable[[Connection], _T]) -> _T:
        """For work that can be done twice. It waits through the start of an outage, so that a short one goes unseen."""
        while True:
            was_connected = use in self._connections
            try:
                done = work(self._connections.get(use) or self._connect(use))
                self._wait_until = None
                return done
            except BaseException as error:
                is_lost = self._give_up(use, error)
                if not isinstance(error, psycopg.Error):
                    raise
                is_worth_a_wait = self.waits_out_outages and time.monotonic() < (self._wait_until or 0)
                if not is_lost or not (was_connected or is_worth_a_wait):
                    raise self._failure(error) from None
                time.sleep(0 if was_connected else 0.1)

    def _connect(self, use: str) -> Connection:
        if self._is_closed:
            raise JournalError("This handle on the journal is closed.")
        session = _SESSION.format(schema=self._schema) + f"; {_EVICT_A_STALLED_WRITER}" * (use == "writer")
        self._connections[use] = Connection(self._conninfo, session)
        return self._connections[use]

    def _give_up(self, use: str, error: BaseException) -> bool:
        """End whatever the connection was doing, and say whether it was lost."""
        if db := self._connections.get(use):
            with suppress(psycopg.Error):
                if not isinstance(error, psycopg.errors.ReadOnlySqlTransaction):  # a primary that was demoted
                    db.script("ROLLBACK")
                    return False
            self._connections.pop(use).close()
        self.lost_at = time.monotonic()
        if self._wait_until is None:
            self._wait_until = self.lost_at + engine.PATIENCE
        return True

    def _failure(self, error: psycopg.Error) -> AccError:
        cause = " ".join((error.diag.message_primary or str(error)).partition("\n")[0].split()).rstrip(".")
        if isinstance(error, psycopg.errors.LockNotAvailable):
            return engine.lock_is_stuck()
        if isinstance(error, psycopg.DataError | psycopg.errors.ProgramLimitExceeded):
            return BadInput(f"PostgreSQL cannot hold this name: {cause}. Use a shorter, printable one.")
        fix = "Give it in journal.url or PGPASSWORD" if "no password" in cause else "Check journal.url and the server"
        return JournalError(f"The journal in {self} cannot be used: {cause}. {fix}.")


@lru_cache(1024)
def _numbered(sql: str) -> bytes:
    numbers = itertools.count(1)
    return re.sub(r"\?", lambda _: f"${next(numbers)}", sql).encode()
