"""Moving a stopped collective from one engine to the other, or to another server."""

from collections.abc import Iterator
from contextlib import closing

from msgspec.structs import astuple, replace

from acc_ray.core.errors import BadInput, JournalDamaged, JournalError
from acc_ray.journal.engine import Connection, Row
from acc_ray.journal.home import Home
from acc_ray.journal.journal import Journal
from acc_ray.journal.reader import PAGE
from acc_ray.journal.rebuilding import Query
from acc_ray.journal.schema import FORMAT, MOVED, TABLES, TaskRow
from acc_ray.journal.verify import Verification, verify

_ORDER = {"events": ("seq", 0, PAGE), "artifacts": ("digest", "", 4)}  # the rest go by id


def migrate(source: Journal, home: Home) -> Verification:
    """The source is closed to writers only once the copy verifies. It can be run again after any failure."""
    if not (found := verify(source)):
        raise JournalDamaged(f"Nothing was moved. {found}")
    head = source.head()
    with closing(Journal(home)) as target:
        if str(target.db) == str(source.db):
            raise BadInput(f"The journal is in {source.db} already.")
        if target.db.has_table("head") and source.hash_at((other := target.head()).seq) != other.hash:
            raise BadInput(f"{target.db} holds a journal with events that this one lacks. Choose an empty one.")
        target.db.prepare()
        with target.db.transaction() as db:
            _copy_tables(source, target, db)
        _copy_files(source, target)
        if not (found := verify(target)):
            raise JournalDamaged(f"The copy is not used, and the collective stays where it was. {found}")
        with source.db.transaction(patient=False) as db:
            if db.query("SELECT seq FROM head") != [(found.events,)] or found.events != head.seq:
                raise JournalError("Something wrote to the journal meanwhile, so it stays where it was. Try again.")
            db.query("UPDATE head SET format = ?", [MOVED])
            target.mark_home()  # first, so that a crash cannot leave the home leading to a closed journal
    return found


def _copy_tables(source: Journal, target: Journal, db: Connection) -> None:
    for table in TABLES:
        db.query(f"DROP TABLE IF EXISTS {table}")
    target.create_tables(db, replace(source.head(), format=FORMAT))
    for table, rows in pages(source.db.query):
        db.insert(f"INSERT INTO {table} VALUES {{rows}}", rows)


def pages(query: Query) -> Iterator[tuple[str, list[Row]]]:
    """All that a copy needs beside the head, each with its table."""
    for table in (table for table in TABLES if table not in ("head", "leases")):
        column, after, size = _ORDER.get(table, ("id", "", PAGE))
        while page := query(f"SELECT * FROM {table} WHERE {column} > ? ORDER BY 1 LIMIT {size}", [after]):
            yield (
                table,
                [astuple(TaskRow(*row)) for row in page] if table == "tasks" else page,
            )  # format 1 lacks a column
            after = page[-1][0]


def _copy_files(source: Journal, target: Journal) -> None:
    for name in source.vault.names():
        target.vault.keep(name, source.vault.secret(name), replace=True)
    for name in source.db.file_names():
        if not name.startswith("keys/"):
            target.db.write_file(name, source.db.read_file(name) or b"")
