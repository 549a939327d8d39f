"""The tables, and the rows of those that hold state."""

import re
from collections.abc import Iterator, Sequence
from functools import cache
from typing import TypeVar

from msgspec import Struct

from acc_ray.core import events as ev

FORMAT = 2
FROM_FORMAT_1 = "ALTER TABLE tasks ADD COLUMN parent TEXT"  # at the first write. Until then it is read as it is.
MOVED = 0  # the format of a journal that has gone to another engine
NEVER = 1e18  # a timer that does not fire

# `events` and `artifacts` are the truth. `head`, `tasks`, `decisions` and `control` follow from them.
# `leases` say who is alive, and are not history.
SCHEMA = """
CREATE TABLE head (format INTEGER NOT NULL, seq BIGINT NOT NULL, hash {bytes} NOT NULL, control BIGINT NOT NULL,
    completed BIGINT NOT NULL, failed BIGINT NOT NULL, blocked BIGINT NOT NULL, cancelled BIGINT NOT NULL);
CREATE TABLE events (seq {seq} PRIMARY KEY, at DOUBLE PRECISION NOT NULL, kind {text} NOT NULL, task {text},
    writer {text} NOT NULL, digest {bytes} NOT NULL, hash {bytes} NOT NULL, signature {bytes},
    salt {bytes}, body {bytes});
CREATE INDEX events_of_task ON events (task, seq) WHERE task IS NOT NULL;
CREATE INDEX events_of_no_task ON events (kind, seq) WHERE task IS NULL;
CREATE TABLE artifacts (digest {text} PRIMARY KEY, content {bytes} NOT NULL);
CREATE TABLE tasks (id {text} PRIMARY KEY, seq BIGINT NOT NULL, role {text} NOT NULL, principal {text} NOT NULL,
    session {text}, batch {text}, created_at DOUBLE PRECISION NOT NULL, state {text} NOT NULL, reason {text} NOT NULL,
    owner {text}, due DOUBLE PRECISION, held BIGINT, recoveries INTEGER NOT NULL, cancel INTEGER NOT NULL,
    ended_at DOUBLE PRECISION, parent {text});
CREATE INDEX open_tasks ON tasks (role, due, seq) WHERE ended_at IS NULL;
CREATE INDEX tasks_of_session ON tasks (session, seq) WHERE session IS NOT NULL;
CREATE INDEX tasks_of_batch ON tasks (batch) WHERE batch IS NOT NULL;
CREATE TABLE decisions (id {text} PRIMARY KEY, seq BIGINT NOT NULL, task {text} NOT NULL, type {text} NOT NULL,
    expires_at DOUBLE PRECISION, answer {text});
CREATE INDEX open_decisions ON decisions (seq) WHERE answer IS NULL;
CREATE TABLE control (id {text} PRIMARY KEY, seq BIGINT NOT NULL);
CREATE TABLE leases (id {text} PRIMARY KEY, holder {text} NOT NULL, host {text} NOT NULL, pid INTEGER NOT NULL,
    note {text} NOT NULL, expires_at DOUBLE PRECISION NOT NULL)
"""
TABLES = re.findall(r"CREATE TABLE (\w+)", SCHEMA)


class Head(Struct, gc=False):
    format: int = FORMAT
    seq: int = 0
    hash: bytes = bytes(32)
    control: int = 0  # the number of the newest control event
    completed: int = 0
    failed: int = 0
    blocked: int = 0
    cancelled: int = 0


class TaskRow(Struct, gc=False):
    id: str
    seq: int
    role: str
    principal: str
    session: str | None
    batch: str | None
    created_at: float
    state: ev.State = "accepted"
    reason: str = ""
    owner: str | None = None
    due: float | None = None  # when an agent should next look at it
    held: int | None = None  # the control version that it waits to see change
    recoveries: int = 0  # since it last made progress
    cancel: int = 0
    ended_at: float | None = None
    parent: str | None = None  # a child's id is its parent's, a slash, and more


class DecisionRow(Struct, gc=False):
    id: str
    seq: int
    task: str
    type: ev.DecisionKind
    expires_at: float | None
    answer: ev.Answer | None = None


class ControlRow(Struct, gc=False):
    id: str
    seq: int


def marks(count: int) -> str:
    return ",".join("?" * count)


@cache
def upsert(table: str, row_type: type[Struct], changing: tuple[str, ...] = ()) -> str:
    """Naming only the columns that can change spares the indexes on the others."""
    columns = row_type.__struct_fields__
    updates = ", ".join(f"{column} = excluded.{column}" for column in changing or columns[1:])
    return f"INSERT INTO {table} VALUES {{rows}} ON CONFLICT (id) DO UPDATE SET {updates}"


_T = TypeVar("_T")


def chunks(items: Sequence[_T], size: int = 500) -> Iterator[Sequence[_T]]:
    """Pieces that stay under any engine's limit on parameters."""
    return (items[start : start + size] for start in range(0, len(items), size))
