"""A commit: many writes, one transaction, one signature."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from msgspec.structs import astuple

from acc_ray.core import events as ev
from acc_ray.core.errors import Fenced, JournalError, Refused
from acc_ray.core.keys import Key
from acc_ray.journal import chain
from acc_ray.journal.engine import Connection
from acc_ray.journal.erasure import erase
from acc_ray.journal.schema import (
    FORMAT,
    FROM_FORMAT_1,
    MOVED,
    ControlRow,
    DecisionRow,
    Head,
    TaskRow,
    chunks,
    marks,
    upsert,
)
from acc_ray.journal.tables import Tables

_TASK_PROGRESS = ("state", "reason", "owner", "due", "held", "recoveries", "cancel", "ended_at")
_SET_HEAD = "UPDATE head SET " + ", ".join(f"{column} = ?" for column in Head.__struct_fields__)


@dataclass(slots=True)
class Write:
    """Events of one task, or control events, that commit together or not at all."""

    task_id: str | None
    events: Sequence[ev.Event]
    owner: str | None = None  # refuse unless this incarnation still owns the task
    control: int | None = None  # refuse if the control version has moved, or the task was cancelled
    artifacts: Sequence[bytes] = ()
    erased: Sequence[str] = ()  # artifacts that nothing else refers to
    bodies: list[tuple[bytes, bytes, bytes]] = field(init=False)

    def __post_init__(self) -> None:
        # Done here, so that none of it happens under the lock.
        self.bodies = []
        random = os.urandom(chain.SALT_BYTES * len(self.events))
        for event in self.events:
            salt, random, body = random[: chain.SALT_BYTES], random[chain.SALT_BYTES :], ev.encode_event(event)
            self.bodies.append((chain.body_digest(salt, body), salt, body))


@dataclass(frozen=True, slots=True)
class Receipt:
    control: int
    refusals: list[Refused | None]  # one for each write
    seq: int  # of the head that it left
    hash: bytes


def commit(db: Connection, key_at: Callable[[int], Key], writes: Sequence[Write], now: float) -> Receipt:
    tables = _load(db, writes)
    key = key_at(tables.head.control)
    if tables.head.format == MOVED:
        raise JournalError("The journal has moved to another engine, and nothing was written. Connect again.")
    tasks_before, decisions_before = dict(tables.tasks), dict(tables.decisions)
    seq, link = tables.head.seq, tables.head.hash
    rows: list[list[object]] = []
    refusals: list[Refused | None] = []
    for write in writes:
        refusals.append(refusal := _admit(tables, write, seq, now))
        if refusal:
            continue
        for event, (digest, salt, body) in zip(write.events, write.bodies, strict=True):
            seq += 1
            kind = event.kind
            link = chain.link(link, seq, now, kind, write.task_id, key.name, digest)
            rows.append([seq, now, kind, write.task_id, key.name, digest, link, None, salt, body])
            if type(event) is ev.Forgotten:
                erase(db, event)
        for content in write.artifacts if write.events else ():
            row = [chain.artifact_digest(content), content]
            db.query("INSERT INTO artifacts VALUES (?, ?) ON CONFLICT (digest) DO NOTHING", row)
        for digest_of_erased in write.erased:
            db.query("DELETE FROM artifacts WHERE digest = ?", [digest_of_erased])
    if rows:
        if tables.head.format == 1:
            db.query(FROM_FORMAT_1)
        rows[-1][7] = key.sign(chain.commit_message(link))
        tables.head.format, tables.head.seq, tables.head.hash = FORMAT, seq, link
        db.insert("INSERT INTO events VALUES {rows}", rows)
        db.query(_SET_HEAD, astuple(tables.head))
        if tasks := [astuple(row) for id, row in tables.tasks.items() if row is not tasks_before.get(id)]:
            db.insert(upsert("tasks", TaskRow, _TASK_PROGRESS), tasks)
        if decisions := [astuple(row) for id, row in tables.decisions.items() if row is not decisions_before.get(id)]:
            db.insert(upsert("decisions", DecisionRow), decisions)
        if tables.control:
            db.insert(upsert("control", ControlRow), [astuple(row) for row in tables.control.values()])
    return Receipt(tables.head.control, refusals, seq, link)


def _load(db: Connection, writes: Sequence[Write]) -> Tables:
    tables = Tables(Head(*db.query("SELECT * FROM head")[0]))
    named = [task_id for write in writes for task_id in ([write.task_id] if write.task_id else _forgotten_by(write))]
    _load_tasks(db, tables, named)
    parents = {row.parent for row in tables.tasks.values()} | {_parent_named_in(write) for write in writes}
    _load_tasks(db, tables, [task_id for task_id in parents if task_id])
    for ids in chunks([event.id for write in writes for event in write.events if type(event) is ev.DecisionAnswered]):
        for row in db.query(f"SELECT * FROM decisions WHERE id IN ({marks(len(ids))})", ids):
            tables.decisions[row[0]] = DecisionRow(*row)
    return tables


def _load_tasks(db: Connection, tables: Tables, named: Sequence[str]) -> None:
    for ids in chunks(named):
        for row in db.query(f"SELECT * FROM tasks WHERE id IN ({marks(len(ids))})", ids):
            tables.tasks[row[0]] = TaskRow(*row)


def _parent_named_in(write: Write) -> str | None:
    first = write.events[0] if write.events else None
    return first.lineage.parent if type(first) is ev.TaskAccepted and first.lineage else None


def _admit(tables: Tables, write: Write, seq: int, now: float) -> Refused | None:
    """Apply a write to the tables, or leave them as they were and say why not."""
    task = tables.tasks.get(write.task_id or "")
    if write.owner is not None and (task is None or task.owner != write.owner):
        return Fenced(f"Task {write.task_id!r} now belongs to another agent.")
    if write.control is not None and (write.control != tables.head.control or (task and task.cancel)):
        return Refused("The gate's input changed before the write.")
    trial = Tables(
        tables.head, {task.id: task} if task else {} if write.task_id else dict(tables.tasks), dict(tables.decisions)
    )
    if parent := tables.tasks.get((task.parent if task else _parent_named_in(write)) or ""):
        trial.tasks[parent.id] = parent
        if task is None and (parent.cancel or parent.ended_at):
            return Refused(f"Task {parent.id!r} is cancelled or has ended, and can have no more children.")
    try:
        for number, event in enumerate(write.events, seq + 1):
            trial.apply(number, now, write.task_id, event)
    except Refused as refusal:
        return refusal
    tables.head, tables.decisions = trial.head, trial.decisions
    tables.tasks.update(trial.tasks)
    tables.control.update(trial.control)
    return None


def _forgotten_by(write: Write) -> list[str]:
    return [task_id for event in write.events if type(event) is ev.Forgotten for task_id in event.tasks]
