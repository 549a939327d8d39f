"""The journal: opening it, writing to it and every question asked of it."""

import time
import uuid
from collections.abc import Iterator, Sequence

import msgspec
from msgspec.structs import astuple

from acc_ray.core import events as ev
from acc_ray.core.control import Control
from acc_ray.core.errors import BadInput, JournalDamaged, JournalError, NotFound
from acc_ray.core.keys import ARBITER, OPERATOR, Key
from acc_ray.core.task import TaskState, replay
from acc_ray.journal import chain
from acc_ray.journal.commit import Receipt, Write, commit
from acc_ray.journal.home import CHECKPOINTS, Home, write_private
from acc_ray.journal.schema import FORMAT, SCHEMA, DecisionRow, Head, TaskRow, chunks, marks
from acc_ray.journal.sqlite import Row, Sqlite
from acc_ray.journal.tables import FORGOTTEN

END = 2**62
PAGE = 2000
SESSION_TURNS = 100  # how far back a session's prompt looks
_RECORDS = "SELECT seq, at, task, writer, digest, salt, body FROM (SELECT * FROM events WHERE body IS NOT NULL) AS kept"


class Journal:
    def __init__(self, home: Home) -> None:
        self.home = home
        self.db = Sqlite(home.journal)

    @classmethod
    def open(cls, home: Home) -> "Journal":
        if not home.journal.is_file() or not (journal := cls(home)).db.has_table("head"):
            raise NotFound(f"There is no collective in {home.path}. Start one with `acc up`, or pass --home.")
        if (found := journal.db.query("SELECT format FROM head")) not in ([(1,)], [(FORMAT,)]):
            raise JournalError(
                f"The journal in {home.path} has format {found[0][0] if found else 'none'}, and this release reads "
                f"formats up to {FORMAT}. Upgrade acc-ray."
            )
        return journal

    @classmethod
    def create(cls, home: Home, name: str) -> "Journal":
        """Open the collective's journal, founding it first if need be. The caller holds the start lock."""
        new = cls(home)
        if not new.db.has_table("head"):
            new._found(name)
        new.close()
        journal = cls.open(home)
        control = journal.control()
        if control.name != name:
            raise BadInput(f"{home.path} is the home of collective {control.name!r}. Give {name!r} its own home.")
        home.secret(CHECKPOINTS, create=True)
        if not home.marker.exists():
            write_private(home.marker, control.uuid.encode())
        return journal

    def _found(self, name: str) -> None:
        key, operator = self.home.key(ARBITER, create=True), self.home.key(OPERATOR, create=True)
        events: list[ev.Event] = [
            ev.CollectiveCreated(name, str(uuid.uuid4()), key.public),
            ev.KeyRegistered(OPERATOR, operator.public),
        ]
        self.db.prepare()
        with self.db.transaction() as db:
            for statement in SCHEMA.format(seq=self.db.SEQ, bytes=self.db.BYTES).split(";"):
                db.query(statement)
            db.query(f"INSERT INTO head VALUES ({marks(len(Head.__struct_fields__))})", astuple(Head()))
            commit(db, key, [Write(None, events)], time.time())

    def close(self) -> None:
        self.db.close()

    def commit(self, key: Key, writes: Sequence[Write], patient: bool = True) -> Receipt:
        with self.db.transaction(patient) as db:
            return commit(db, key, writes, time.time())

    def write(self, key: Key, write: Write) -> None:
        if refusal := self.commit(key, [write], patient=False).refusals[0]:
            raise refusal

    # Events

    def head(self) -> Head:
        return Head(*self.db.query("SELECT * FROM head")[0])

    def control(self) -> Control:
        return Control.of(self._records("WHERE seq IN (SELECT seq FROM control) ORDER BY seq"))

    def records(self, after: int = 0, task_id: str | None = None, kinds: Sequence[str] = ()) -> Iterator[ev.Record]:
        """In order, read a page at a time."""
        where = "WHERE seq > ?" + (" AND task = ?" if task_id else "")
        where += f" AND kind IN ({marks(len(kinds))})" if kinds else ""
        filters = [task_id, *kinds] if task_id else kinds
        while True:
            page = self._records(f"{where} ORDER BY seq LIMIT {PAGE}", [after, *filters])
            yield from page
            if len(page) < PAGE:
                return
            after = page[-1].seq

    def record(self, seq: int) -> ev.Record:
        return self._records("WHERE seq = ?", [seq])[0]

    def records_at(self, seqs: Sequence[int]) -> list[ev.Record]:
        """Those that have not been erased."""
        return [r for some in chunks(seqs) for r in self._records(f"WHERE seq IN ({marks(len(some))})", some)]

    def hash_at(self, seq: int) -> bytes | None:
        return next((row[0] for row in self.db.query("SELECT hash FROM events WHERE seq = ?", [seq])), None)

    def artifact(self, digest: str) -> bytes:
        rows = self.db.query("SELECT content FROM artifacts WHERE digest = ?", [digest])
        if not rows or chain.artifact_digest(content := bytes(rows[0][0])) != digest:
            raise JournalDamaged(f"Artifact {digest} is missing or altered. Run `acc verify`.")
        return content

    def _records(self, where: str, parameters: Sequence[object] = ()) -> list[ev.Record]:
        return [_record(row) for row in self.db.query(f"{_RECORDS} {where}", parameters)]

    # Tasks

    def task(self, task_id: str) -> TaskState:
        if not (tasks := self.tasks([task_id])):
            if self.task_rows([task_id]):
                raise NotFound(f"Task {task_id!r} was forgotten. Give new work a new id.")
            raise NotFound(f"There is no task {task_id!r}. `acc logs` lists recent ones.")
        return tasks[0]

    def tasks(self, ids: Sequence[str], until: int = END) -> list[TaskState]:
        """The state of those that exist, as it was at the given event."""
        events: dict[str | None, list[ev.Event]] = {}
        for some in chunks(ids):
            where = f"WHERE task IN ({marks(len(some))}) AND seq <= ? ORDER BY task, seq"
            for record in self._records(where, [*some, until]):
                events.setdefault(record.task_id, []).append(record.body)
        return [replay(task_id, events[task_id]) for task_id in ids if task_id in events]

    def task_rows(self, ids: Sequence[str]) -> list[TaskRow]:
        return [row for some in chunks(ids) for row in self._task_rows(f"id IN ({marks(len(some))})", some)]

    def earlier_turns(self, request: ev.Request, until: int) -> list[TaskState]:
        """A session belongs to one role and one principal, so another's use of its id reads nothing of it."""
        return self.tasks(self.session_ids(request, until, SESSION_TURNS), until)

    def session_ids(self, request: ev.Request, until: int = END, limit: int = END) -> list[str]:
        sql = "SELECT id FROM tasks WHERE session = ? AND seq <= ? AND role = ? AND principal = ? ORDER BY seq DESC"
        rows = self.db.query(f"{sql} LIMIT ?", [request.session, until, request.role, request.principal, limit])
        return [row[0] for row in reversed(rows)]

    def batch_ids(self, name: str) -> list[str]:
        return [row[0] for row in self.db.query("SELECT id FROM tasks WHERE batch = ?", [name])]

    def feedback_on(self, ids: Sequence[str]) -> dict[str | None, ev.FeedbackGiven]:
        where = "WHERE task IN ({}) AND kind = 'feedback.given' ORDER BY task, seq"
        records = (record for some in chunks(ids) for record in self._records(where.format(marks(len(some))), some))
        return {record.task_id: record.body for record in records if isinstance(record.body, ev.FeedbackGiven)}

    def forgotten(self, ids: Sequence[str]) -> list[str]:
        return [row.id for row in self.task_rows(ids) if row.reason == FORGOTTEN]

    def open_ids(self) -> list[str]:
        return [row[0] for row in self.db.query("SELECT id FROM tasks WHERE ended_at IS NULL")]

    def ended_before(self, role: str, time: float, limit: int) -> list[str]:
        """But for those that were ever blocked."""
        blocked = """SELECT 1 FROM events WHERE task = id AND kind = 'task.ended' AND CAST(body AS TEXT) LIKE ?"""
        sql = f"SELECT id FROM tasks WHERE role = ? AND ended_at < ? AND NOT EXISTS ({blocked}) LIMIT ?"
        return [row[0] for row in self.db.query(sql, [role, time, '{"kind":"task.ended","state":"blocked"%', limit])]

    def due(self, role: str, now: float, limit: int) -> list[TaskRow]:
        """Tasks that nobody owns and whose time has come, oldest first."""
        where = "role = ? AND ended_at IS NULL AND due <= ? AND owner IS NULL ORDER BY due, seq LIMIT ?"
        return self._task_rows(where, [role, now, limit])

    def in_hand(self, role: str, control: int) -> list[TaskRow]:
        """Tasks that have an owner, and held ones that a control event has since woken."""
        where = "role = ? AND ended_at IS NULL AND {} AND (owner IS NOT NULL OR held < ?)"
        halves = (self._task_rows(where.format(due), [role, control]) for due in ("due IS NULL", "due = 0"))
        return [row for half in halves for row in half]

    def cancelling(self, role: str, owner: str) -> list[str]:
        where = "role = ? AND ended_at IS NULL AND due = 0 AND owner = ? AND cancel = 1"
        return [row[0] for row in self.db.query(f"SELECT id FROM tasks WHERE {where}", [role, owner])]

    def open_counts(self) -> list[Row]:
        """Role, state, reason, owner and count of the tasks that have not ended."""
        columns = "role, state, reason, owner"
        return self.db.query(f"SELECT {columns}, count(*) FROM tasks WHERE ended_at IS NULL GROUP BY {columns}")

    def endings(self, after: int, until: int) -> list[Row]:
        """Role, time, duration and state of the tasks that ended between two cursors."""
        sql = "SELECT role, at, at - created_at, state FROM events JOIN tasks ON tasks.id = events.task"
        return self.db.query(
            f"{sql} WHERE events.seq > ? AND events.seq <= ? AND kind = 'task.ended' AND role != ''", [after, until]
        )

    def _task_rows(self, where: str, parameters: Sequence[object]) -> list[TaskRow]:
        return [TaskRow(*row) for row in self.db.query(f"SELECT * FROM tasks WHERE {where}", parameters)]

    # Checkpoints

    def checkpoints(self) -> list[ev.Record]:
        """Those that have not been pruned, oldest first."""
        kept: dict[int, ev.Record] = {}
        for record in self.records(kinds=("checkpoint.saved", "checkpoint.restored", "checkpoints.pruned")):
            if isinstance(record.body, ev.CheckpointsPruned):
                for seq in record.body.checkpoints:
                    kept.pop(seq, None)
            else:
                kept[record.seq] = record
        return [*kept.values()]

    # Decisions

    def decision(self, decision_id: str) -> DecisionRow:
        if not (rows := self.db.query("SELECT * FROM decisions WHERE id = ?", [decision_id])):
            raise NotFound(f"There is no decision {decision_id!r}. `acc oversight pending` lists the open ones.")
        return DecisionRow(*rows[0])

    def open_decisions(self) -> list[DecisionRow]:
        return [DecisionRow(*row) for row in self.db.query("SELECT * FROM decisions WHERE answer IS NULL ORDER BY seq")]


def _record(row: Row) -> ev.Record:
    seq, at, task_id, writer, digest, salt, body = row
    try:
        if chain.body_digest(salt, body) == digest:
            return ev.Record(seq, at, task_id, writer, ev.decode_event(body))
    except (TypeError, msgspec.MsgspecError):
        pass
    raise JournalDamaged(f"Event {seq} was altered or damaged. Run `acc verify`, and restore the home from a backup.")
