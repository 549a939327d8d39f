"""Checkpoints, as a person lists, restores and prunes them. The journal is all that this needs."""

import asyncio
import difflib
import time
from dataclasses import dataclass

from acc_ray.client.channel import Channel, operator_name
from acc_ray.core import events as ev
from acc_ray.core.display import Displayed, Table, clock
from acc_ray.core.errors import BadInput, NotFound
from acc_ray.governance.secrets import learn, mask
from acc_ray.journal.commit import Write
from acc_ray.tools import checkpoints as stored
from acc_ray.tools.builtin.catalog import EDITORS
from acc_ray.tools.workspace import Workspace

MAX_DIFF_LINES = 20_000  # past this, comparing takes minutes


@dataclass(frozen=True)
class Checkpoint(Displayed):
    """A file as it was just before one edit, or before one restore."""

    id: int
    at: float
    task_id: str | None
    tool: str  # or "restore"
    workspace: str
    path: str
    size: int | None  # None: the file did not exist
    decision: str | None
    approved_by: str | None

    def facts(self) -> dict[str, object]:
        return {
            "time": clock(self.at),
            "task": self.task_id,
            "tool": self.tool,
            "path": self.path,
            "bytes": "no file" if self.size is None else self.size,
            "approval": " by ".join(filter(None, [self.decision, self.approved_by])) or "none needed",
        }

    def tables(self) -> list[Table]:
        return [Table.of(f"Checkpoint {self.id}", self.facts() | {"workspace": self.workspace})]


class CheckpointList(list[Checkpoint], Displayed):
    def tables(self) -> list[Table]:
        rows = [(each.id, *each.facts().values()) for each in self]
        return [Table("Checkpoints", ("id", *(self[0].facts() if self else ())), rows)]


class Checkpoints:
    """`team.checkpoints`."""

    def __init__(self, channel: Channel) -> None:
        self._channel, self._journal = channel, channel.journal

    def list(self, task: str | None = None) -> CheckpointList:
        """Oldest first."""
        task = None if task is None else self._journal.task(task).id
        return CheckpointList(_view(record) for record in self._journal.checkpoints() if task in (None, record.task_id))

    def get(self, id: int) -> Checkpoint:
        return _view(self._record(id))

    def content(self, id: int) -> bytes | None:
        return stored.content_of(self._journal, _file(self._record(id)))

    def diff(self, id: int) -> str:
        """From the checkpoint to the file as it is now, with secrets masked."""
        file = _file(self._record(id))
        contents = (stored.content_of(self._journal, file), Workspace(file.workspace).load(file.path)[0])
        learn(self._journal.control().secret_names())
        then, now = (mask((content or b"").decode(errors="backslashreplace")).splitlines() for content in contents)
        if contents[0] == contents[1]:
            return "The file is as it was."
        if then == now or max(len(then), len(now)) > MAX_DIFF_LINES:
            return "The file has changed."
        return "\n".join(difflib.unified_diff(then, now, f"{file.path} then", f"{file.path} now", lineterm=""))

    def restore(self, id: int, *, by: str | None = None) -> Checkpoint:
        """Put the file back. Returns a checkpoint of what that replaced, so a restore can be undone too."""
        record = self._record(id)
        file, who = _file(record), operator_name(by)
        content, workspace = stored.content_of(self._journal, file), Workspace(file.workspace)

        def replace() -> Checkpoint:
            replaced, artifacts = stored.save(self._journal, workspace, file.path)
            event, before = ev.CheckpointRestored(record.seq, replaced, who), self._journal.head().seq
            self._journal.write(self._channel.key, Write(None, [event], artifacts=artifacts))
            workspace.store(file.path, content, file.mode)
            return next(_view(new) for new in self._journal.records(before) if new.body == event)

        async def in_turn() -> Checkpoint:
            async with workspace.editing():
                return await asyncio.to_thread(replace)

        return self._channel.loop.block(in_turn())

    def undo(self, task: str, *, by: str | None = None) -> CheckpointList:
        """Restore each file that a task edited to how the task found it."""
        calls = self._journal.task(task).calls()
        failed = {state.call.id for state in calls if state.status == "error" and state.call.tool in EDITORS}
        records = self._journal.records(task_id=task)
        saved = [r for r in records if isinstance(r.body, ev.CheckpointSaved) and r.body.call not in failed]
        first = {(_file(record).workspace, _file(record).path): record.seq for record in reversed(saved)}
        if not first or not {*first.values()} <= {each.id for each in self.list(task)}:
            raise NotFound(f"Task {task!r} edited no file, or its checkpoints were pruned. Nothing was restored.")
        return CheckpointList(self.restore(id, by=by) for id in sorted(first.values()))

    def prune(self, older_than_days: float = 30, *, by: str | None = None) -> CheckpointList:
        """Erase the saved files, and return their checkpoints. Those of open tasks are kept."""
        if not older_than_days >= 0:
            raise BadInput(f"older_than_days takes 0 or more, not {older_than_days!r}.")
        old = [r for r in self._journal.checkpoints() if r.at <= time.time() - older_than_days * 86_400]
        tasks = self._journal.task_rows([*{record.task_id for record in old if record.task_id}])
        still_open = {task.id for task in tasks if task.ended_at is None}
        if old := [record for record in old if record.task_id not in still_open]:
            event = ev.CheckpointsPruned(tuple(record.seq for record in old), operator_name(by))
            artifacts = [artifact for record in old if (artifact := _file(record).artifact)]
            self._journal.write(self._channel.key, Write(None, [event], erased=artifacts))
        return CheckpointList(map(_view, old))

    def _record(self, id: int) -> ev.Record:
        for record in self._journal.checkpoints():
            if record.seq == id:
                return record
        raise NotFound(f"There is no checkpoint {id!r}, or it was pruned. `acc checkpoints list` shows them.")


def _file(record: ev.Record) -> ev.SavedFile:
    assert isinstance(record.body, ev.CheckpointSaved | ev.CheckpointRestored)
    return record.body.file


def _view(record: ev.Record) -> Checkpoint:
    event, file = record.body, _file(record)
    saved = (file.workspace, file.path, file.size if file.artifact else None)
    if isinstance(event, ev.CheckpointRestored):
        return Checkpoint(record.seq, record.at, None, "restore", *saved, None, event.by)
    assert isinstance(event, ev.CheckpointSaved)
    return Checkpoint(record.seq, record.at, record.task_id, event.tool, *saved, event.decision, event.approved_by)
