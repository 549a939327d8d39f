"""How events change the state tables, and which events they refuse. Commits and `verify` run this same code."""

from dataclasses import dataclass, field

from msgspec.structs import replace

from acc_ray.core import events as ev
from acc_ray.core.control import subject_of
from acc_ray.core.errors import Duplicate, Fenced, Refused
from acc_ray.core.peers import OVERDUE
from acc_ray.journal.schema import NEVER, ControlRow, DecisionRow, Head, TaskRow

FORGOTTEN = "[forgotten]"  # no rule can have this id


@dataclass
class Tables:
    """The rows in play. A changed row is replaced, never altered, so a shallow copy is a savepoint."""

    head: Head
    tasks: dict[str, TaskRow] = field(default_factory=dict)
    decisions: dict[str, DecisionRow] = field(default_factory=dict)
    control: dict[str, ControlRow] = field(default_factory=dict)

    def apply(self, seq: int, at: float, task_id: str | None, event: ev.Event) -> None:
        if task_id is None:
            if isinstance(event, ev.Forgotten):
                self._forget(seq, at, event)
            if isinstance(event, ev.ControlEvent):
                self.control[subject_of(event)] = ControlRow(subject_of(event), seq)
                self.head = replace(self.head, control=seq)
        elif isinstance(event, ev.TaskAccepted):
            self._accept(seq, at, task_id, event)
        elif (row := self.tasks.get(task_id)) is None:
            raise Refused(f"There is no task {task_id!r}.")
        elif row.reason == FORGOTTEN:
            raise Refused(f"Task {task_id!r} was forgotten.")
        elif row.ended_at is not None and not isinstance(event, ev.TaskRetried | ev.FeedbackGiven):
            raise Refused(f"Task {task_id!r} has already ended as {row.state}.")
        else:
            self.tasks[task_id] = self._advance(seq, at, row, event)

    def _accept(self, seq: int, at: float, task_id: str, event: ev.TaskAccepted) -> None:
        if task_id in self.tasks:
            raise Duplicate(f"Task {task_id!r} exists.")
        request = event.request
        row = TaskRow(task_id, seq, request.role, request.principal, request.session, request.batch, at)
        row.parent = (event.lineage.parent or None) if event.lineage else None
        # Ready work is due at time zero, so that no change of the clock can hide it.
        self.tasks[task_id] = replace(row, state="running", owner=event.owner) if event.owner else replace(row, due=0)

    def _forget(self, seq: int, at: float, event: ev.Forgotten) -> None:
        """A tombstone keeps the id taken, or a caller who retries would have the task's effects happen again."""
        for task_id, state in event.tasks.items():
            if (row := self.tasks.get(task_id)) is None:  # as `verify` finds it, which cannot read its events
                self._count(state, +1)
            elif row.ended_at is None or row.state != state or row.reason == FORGOTTEN:
                raise Refused(f"Task {task_id!r} has changed meanwhile, and nothing was erased. Try again.")
            self.tasks[task_id] = TaskRow(task_id, seq, "", "", None, None, at, state, FORGOTTEN, ended_at=at)

    def _advance(self, seq: int, at: float, row: TaskRow, event: ev.Event) -> TaskRow:
        match event:
            case ev.ModelReplied() | ev.ToolFinished() | ev.RunDue():
                return replace(row, recoveries=0) if row.recoveries else row
            case ev.ToolIntended():
                return row
            case ev.TaskEnded():
                self._count(event.state, +1)
                self._wake(row.parent)
                return replace(row, state=event.state, reason=event.reason, owner=None, due=None, ended_at=at)
            case ev.TaskClaimed():
                if row.owner != event.previous:
                    raise Fenced(f"Task {row.id!r} was claimed by another agent.")
                lost = row.recoveries + (event.previous is not None)
                return replace(row, state="running", reason="", owner=event.owner, due=None, held=None, recoveries=lost)
            case ev.TaskParked():
                row = replace(row, state="waiting", reason=event.reason, owner=None, recoveries=0)
                if row.due is not None:  # an answer or a cancel came while it ran
                    return row
                if event.held:
                    return replace(row, held=self.head.control)
                return replace(row, due=NEVER if event.until is None else event.until)
            case ev.Forwarded():
                self._wake(row.parent if event.stage == OVERDUE else None)
                return replace(row, state="waiting", reason=event.stage, due=NEVER)
            case ev.DecisionRequested():
                self.decisions[event.id] = DecisionRow(event.id, seq, row.id, event.type, event.expires_at)
                return row
            case ev.DecisionAnswered():
                self._answer(at, event)
                return replace(row, due=0)
            case ev.CancelRequested():
                return replace(row, cancel=1, due=0)
            case ev.TaskRetried():
                if row.state not in ("failed", "blocked") and (row.state, row.parent) != ("cancelled", event.by):
                    raise Refused(f"Task {row.id!r} is {row.state}. Only a failed or blocked task can be retried.")
                self._count(row.state, -1)
                return replace(row, state="accepted", reason="", due=0, recoveries=0, cancel=0, ended_at=None)
            case _:
                return row

    def _wake(self, task_id: str | None) -> None:
        if task_id and (row := self.tasks.get(task_id)) and row.ended_at is None and row.due != 0:
            self.tasks[task_id] = replace(row, due=0)

    def _answer(self, at: float, event: ev.DecisionAnswered) -> None:
        decision = self.decisions.get(event.id)
        if decision is None or decision.answer is not None:
            raise Refused(f"Decision {event.id} is closed: {decision.answer if decision else 'unknown'}.")
        if event.signature and decision.expires_at is not None and decision.expires_at <= at:
            raise Refused(f"Decision {event.id} is closed: expired.")
        self.decisions[event.id] = replace(decision, answer=event.answer)

    def _count(self, state: str, change: int) -> None:
        self.head = replace(self.head, **{state: getattr(self.head, state) + change})
