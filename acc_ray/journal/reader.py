"""Every question that is asked of the journal."""

from collections.abc import Iterator, Sequence
from typing import get_args

import msgspec
from msgspec.structs import replace

from acc_ray.core import events as ev
from acc_ray.core.control import Control
from acc_ray.core.errors import JournalDamaged, NotFound
from acc_ray.core.peers import BRIDGE
from acc_ray.core.standing import SCHEDULED, is_standing
from acc_ray.core.task import TaskState, replay
from acc_ray.journal import chain
from acc_ray.journal.engine import Engine, Row
from acc_ray.journal.schema import DecisionRow, Head, TaskRow, chunks, marks
from acc_ray.journal.tables import FORGOTTEN
from acc_ray.journal.turns import Turns

END = 2**62
PAGE = 2000
SESSION_TURNS = 1000  # how far back a session's prompt looks
_OF_TASKS = {ev.KINDS[each] for each in get_args(ev.TaskEvent)}
_RECORDS = "SELECT seq, at, task, writer, digest, salt, body FROM (SELECT * FROM events WHERE body IS NOT NULL) AS kept"


class Reader:
    def __init__(self, db: Engine) -> None:
        self.db, self._turns = db, Turns()

    # Events

    def head(self) -> Head:
        return Head(*self.db.query("SELECT * FROM head")[0])

    def control(self) -> Control:
        return Control.of(self._records("WHERE seq IN (SELECT seq FROM control) ORDER BY seq"))

    def records(self, after: int = 0, task_id: str | None = None, kinds: Sequence[str] = ()) -> Iterator[ev.Record]:
        """In order, read a page at a time."""
        if kinds and not task_id and _OF_TASKS.isdisjoint(kinds):
            yield from self.reports(after, kinds)
            return
        where = "WHERE seq > ?" + (" AND task = ?" if task_id else "")
        where += f" AND kind IN ({marks(len(kinds))})" if kinds else ""
        filters = [task_id, *kinds] if task_id else kinds
        while True:
            page = self._records(f"{where} ORDER BY seq LIMIT {PAGE}", [after, *filters])
            yield from page
            if len(page) < PAGE:
                return
            after = page[-1].seq

    def reports(self, after: int = 0, kinds: Sequence[str] = ("outside.reported",)) -> Iterator[ev.Record]:
        """As `records`, for kinds that belong to no task, which an index finds."""
        where = f"WHERE task IS NULL AND kind IN ({marks(len(kinds))}) AND seq > ? ORDER BY seq LIMIT {PAGE}"
        while page := self._records(where, [*kinds, after]):
            yield from page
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
        found = self.histories(ids, until)
        return [replay(id, [record.body for record in found[id]]) for id in ids if found.get(id)]

    def histories(self, ids: Sequence[str], until: int) -> dict[str | None, list[ev.Record]]:
        found: dict[str | None, list[ev.Record]] = {
            id: self._since_last_run(id, until) for id in filter(is_standing, ids)
        }
        for some in chunks([task_id for task_id in dict.fromkeys(ids) if task_id not in found]):
            where = f"WHERE task IN ({marks(len(some))}) AND seq <= ? ORDER BY task, seq"
            for record in self._records(where, [*some, until]):
                found.setdefault(record.task_id, []).append(record)
        return found

    def task_rows(self, ids: Sequence[str]) -> list[TaskRow]:
        return [row for some in chunks(ids) for row in self._task_rows(f"id IN ({marks(len(some))})", some)]

    def asked_by(self, principal: str | None, session: str | None = None, limit: int = END) -> list[TaskRow]:
        """The tasks that have no parent, the newest first. None stands for any."""
        given = {column: value for column, value in {"principal": principal, "session": session}.items() if value}
        where = "".join(f"{column} = ? AND " for column in given) + "role != ''"
        where += " AND parent IS NULL" * (self.head().format > 1)
        return self._task_rows(f"{where} ORDER BY seq DESC LIMIT ?", [*given.values(), limit])

    def below(self, task_id: str, only_open: bool = False) -> list[TaskRow]:
        """Its descendants, each after its parent."""
        where = f"id > ? AND id < ? {'AND ended_at IS NULL' * only_open} ORDER BY seq"
        inside, found = {task_id}, []
        for row in self._task_rows(where, [f"{task_id}/", f"{task_id}0"]):  # a caller's ids may begin so too
            if row.parent and (row.parent in inside or any(above.id == task_id for above in self.above(row))):
                inside.add(row.id)
                found.append(row)
        return found

    def children(self, task_id: str, only_open: bool = False) -> list[TaskRow]:
        return [row for row in self.below(task_id, only_open) if row.parent == task_id]

    def last_retry(self, task_id: str) -> float:
        """Its time, or 0."""
        return max((record.at for record in self.records(0, task_id, ["task.retried"])), default=0)

    def parents(self) -> dict[str, str]:
        """Of every task that has one."""
        has_column = self.head().format > 1
        return dict(self.db.query("SELECT id, parent FROM tasks WHERE parent IS NOT NULL")) if has_column else {}

    def above(self, row: TaskRow) -> list[TaskRow]:
        """Its ancestors, from the first."""
        return [*self.above(parent := self.task_rows([row.parent])[0]), parent] if row.parent else []

    def in_place_of(self, task: TaskState) -> TaskState:
        """The task that a repair stands for, and for any other that itself."""
        return self.task(task.parent) if task.request.genomes and task.parent else task

    def earlier_turns(self, accepted: ev.TaskAccepted, limit: int = SESSION_TURNS) -> list[TaskState]:
        """The session as it stood when the task's taint was taken from it."""
        request, until = accepted.request, accepted.sees_until
        if not until:
            return []
        ended = self._session(request, until, limit)
        if accepted.continues and not ended:
            ended = self._session(replace(request, session=accepted.continues), until, limit)
        found = {id: self._turns.get(id, ended_at, until) for id, ended_at in ended.items()}
        for id, records in self.histories([id for id, task in found.items() if task is None], until).items():
            found[id or ""] = task = replay(id or "", [record.body for record in records])
            self._turns.keep(task, records)
        return [*filter(None, found.values())]

    def _session(self, request: ev.Request, until: int, limit: int) -> dict[str, float | None]:
        """When each turn ended, with those of the sessions that it resumes.

        A session belongs to one role and one principal, so another's use of its id reads nothing of it.
        """
        sql = "SELECT id, ended_at, seq FROM tasks WHERE session = ? AND seq <= ? AND role = ? AND principal = ?"
        found, session = list[Row](), request.session
        while session and len(found) < limit:
            scope = [session, until, request.role, request.principal, limit - len(found)]
            found += (rows := self.db.query(f"{sql} ORDER BY seq DESC LIMIT ?", scope))
            first = self.record(rows[-1][2]).body if rows else None
            session, until = (first.continues, first.sees_until) if isinstance(first, ev.TaskAccepted) else (None, 0)
        return {id: ended_at for id, ended_at, _ in reversed(found)}

    def first_turn(self, request: ev.Request) -> ev.TaskAccepted | None:
        first = "SELECT min(seq) FROM tasks WHERE session = ? AND role = ? AND principal = ?"
        records = self._records(f"WHERE seq = ({first})", [request.session, request.role, request.principal])
        return next((record.body for record in records if isinstance(record.body, ev.TaskAccepted)), None)

    def sessions(self) -> list[Row]:
        """Id, role, principal, number of turns, first event and last time of each, the newest first."""
        sql = "SELECT session, role, principal, count(*), min(seq), max(created_at) FROM tasks"
        return self.db.query(f"{sql} WHERE session IS NOT NULL GROUP BY 1, 2, 3 ORDER BY max(seq) DESC")

    def batch_ids(self, name: str) -> list[str]:
        return [row[0] for row in self.db.query("SELECT id FROM tasks WHERE batch = ?", [name])]

    def batch_began(self, name: str) -> int:
        return int(self.db.query("SELECT min(seq) FROM tasks WHERE batch = ?", [name])[0][0] or END)

    def newest_of_batch(self, name: str, limit: int) -> list[TaskRow]:
        return self._task_rows("batch = ? ORDER BY seq DESC LIMIT ?", [name, limit])

    def feedback_on(self, ids: Sequence[str]) -> dict[str | None, ev.FeedbackGiven]:
        where = "WHERE task IN ({}) AND kind = 'feedback.given' ORDER BY task, seq"
        records = (record for some in chunks(ids) for record in self._records(where.format(marks(len(some))), some))
        return {record.task_id: record.body for record in records if isinstance(record.body, ev.FeedbackGiven)}

    def forgotten(self, ids: Sequence[str]) -> list[str]:
        return [row.id for row in self.task_rows(ids) if row.reason == FORGOTTEN]

    def open_ids(self) -> list[str]:
        return [row[0] for row in self.db.query("SELECT id FROM tasks WHERE ended_at IS NULL")]

    def ended_before(self, role: str, time: float, limit: int) -> list[str]:
        """But for those that were ever blocked, or that an open parent has yet to use."""
        start = b'{"kind":"task.ended","state":"blocked"'
        blocked = f"SELECT 1 FROM events WHERE task = id AND substr(body, 1, {len(start)}) = ?"
        busy = "SELECT id FROM tasks WHERE ended_at IS NULL AND NOT (reason = ? AND due > 0)"
        where = f"role = ? AND ended_at < ? AND NOT EXISTS ({blocked}) AND coalesce(parent, '') NOT IN ({busy})"
        values = [role, time, start, SCHEDULED, limit]
        return [row[0] for row in self.db.query(f"SELECT id FROM tasks WHERE {where} LIMIT ?", values)]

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

    def open_turns(self) -> int:
        """Of sessions, but for those that wait."""
        sql = "SELECT count(*) FROM tasks WHERE ended_at IS NULL AND session IS NOT NULL AND state != 'waiting'"
        return int(self.db.query(sql)[0][0])

    def queued(self, role: str) -> int:
        """For a peer's role, all of its outbox."""
        sql = "SELECT count(*) FROM tasks WHERE role = ? AND ended_at IS NULL"
        sql += "" if "/" in role else " AND due = 0 AND owner IS NULL"
        return int(self.db.query(sql, [role])[0][0])

    def owned_counts(self, role: str) -> dict[str, int]:
        sql = "SELECT owner, count(*) FROM tasks WHERE role = ? AND ended_at IS NULL AND due IS NULL GROUP BY owner"
        return dict(self.db.query(sql, [role]))

    def load(self, now: float, control: int) -> dict[str, int]:
        """For each role, the tasks that run or are ready to."""
        where = "ended_at IS NULL AND (owner IS NOT NULL OR due <= ? OR held < ?)"
        return dict(self.db.query(f"SELECT role, count(*) FROM tasks WHERE {where} GROUP BY role", [now, control]))

    def outbox(self) -> list[TaskRow]:
        return sorted(self._task_rows("ended_at IS NULL AND role LIKE '%/%'", []), key=lambda row: row.seq)

    def outbox_news(self, after: int, until: int) -> list[str]:
        """Its tasks to which another than the bridge has written."""
        sql = "SELECT task FROM events JOIN tasks ON tasks.id = events.task WHERE events.seq > ? AND events.seq <= ?"
        rows = self.db.query(f"{sql} AND writer != ? AND role LIKE '%/%' ORDER BY events.seq", [after, until, BRIDGE])
        return [*dict.fromkeys(row[0] for row in rows)]

    def halted_between(self, after: int, until: int) -> list[str]:
        """The tasks that ended or began to wait."""
        sql = "SELECT task FROM events WHERE seq > ? AND seq <= ? AND kind IN (?, ?, ?)"
        return [row[0] for row in self.db.query(sql, [after, until, "task.ended", "task.parked", "task.forwarded"])]

    def _since_last_run(self, task_id: str, until: int) -> list[ev.Record]:
        """So that a schedule loads as quickly after years."""
        sql, since = "SELECT seq FROM events WHERE task = ? AND kind = ? AND seq <= ? ORDER BY seq DESC LIMIT 1", until
        for kind in ("run.due", "task.claimed"):
            since = next((row[0] for row in self.db.query(sql, [task_id, kind, since])), 0)
        first = self._records("WHERE task = ? ORDER BY seq LIMIT 1", [task_id]) if since else []
        return first + self._records("WHERE task = ? AND seq >= ? AND seq <= ? ORDER BY seq", [task_id, since, until])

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

    def has_decision(self, decision_id: str) -> bool:
        return bool(self.db.query("SELECT 1 FROM decisions WHERE id = ?", [decision_id]))

    def proposals(self) -> list[DecisionRow]:
        return [DecisionRow(*row) for row in self.db.query("SELECT * FROM decisions WHERE type = 'proposal'")]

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
