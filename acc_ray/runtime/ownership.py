"""A task in an agent's hands: its state, its writes to the journal and its interruption."""

import asyncio
import logging
import time
from collections.abc import Sequence
from contextlib import suppress
from types import TracebackType

from acc_ray.core import events as ev
from acc_ray.core.errors import Fenced, JournalError
from acc_ray.core.memories import Memory
from acc_ray.core.task import TaskState, apply
from acc_ray.journal.commit import Write
from acc_ray.runtime.desk import Desk

EFFECT_GRACE = 5.0  # an effect in flight gets this long to finish, so that an interruption seldom leaves doubt
log = logging.getLogger(__name__)


class Limit:
    """Leaves its block early, with `expired` set, once `enforce` finds its time up. Cheaper than a timer each."""

    __slots__ = ("_all", "_desk", "_job", "deadline", "expired", "grace")

    def __init__(self, desk: Desk, limits: list["Limit"], seconds: float, grace: float) -> None:
        self._desk, self._all, self._job = desk, limits, asyncio.current_task()
        self.deadline, self.grace, self.expired = time.monotonic() + seconds, grace, False

    def __enter__(self) -> "Limit":
        self._all.append(self)
        return self

    def __exit__(self, kind: type[BaseException] | None, error: object, trace: TracebackType | None) -> bool | None:
        self._all.remove(self)
        if self.expired and self._job:
            self._job.uncancel()  # its count is no guide: a tool's failed TaskGroup leaves it raised
            return kind is asyncio.CancelledError and not self._desk.halted
        return None

    def enforce(self, now: float) -> None:
        if now >= self.deadline and not self.expired and self._job:
            self.expired = True
            self._job.cancel()


class Owned:
    def __init__(self, desk: Desk, task: TaskState) -> None:
        self.desk, self.task = desk, task
        self.interrupted = False
        self.memories: list[Memory] | None = None  # what it recalled, once read
        self._unsaved: list[ev.TaskEvent] = []
        self._saving: asyncio.Task[None] | None = None
        self._limits: list[Limit] = []

    def note(self, event: ev.TaskEvent) -> None:
        """A fact that is safe to lose. The next commit takes it along, or else the next `tick`."""
        self._unsaved.append(event)
        self.task = apply(self.task, event)

    async def commit(
        self, events: Sequence[ev.TaskEvent], control: int | None = None, artifacts: Sequence[bytes] = ()
    ) -> None:
        """Given a control version, the events count only if it still holds."""
        if self._saving:
            await self._saved()
        noted, self._unsaved = self._unsaved, []
        try:
            await self._write(Write(self.task.id, [*noted, *events], self.desk.incarnation, control, artifacts))
        except BaseException:
            self._unsaved[:0] = noted
            raise
        for event in events:
            self.task = apply(self.task, event)

    async def reload(self) -> None:
        """Learn what others wrote: an answer, a cancel, a control event."""
        await self._saved()
        self.desk.refresh(self.desk.journal.head().control)
        task = self.desk.journal.task(self.task.id)
        if task.owner != self.desk.incarnation:
            raise Fenced(f"Task {task.id!r} now belongs to another agent.")
        for event in self._unsaved:
            task = apply(task, event)
        self.task, self.interrupted, self.memories = task, False, None

    def limited(self, seconds: float, effect: bool = False) -> Limit:
        grace = EFFECT_GRACE if effect else 0
        return Limit(self.desk, self._limits, min(seconds, grace) if self.interrupted else seconds, grace)

    def interrupt(self) -> None:
        self.interrupted, now = True, time.monotonic()
        for limit in self._limits:
            limit.deadline = min(limit.deadline, now + limit.grace)
            limit.enforce(now)

    def tick(self, now: float, stalled: float) -> None:
        """Called by the agent many times a second. Time for which the database held the loop up is not the task's."""
        for limit in self._limits:
            limit.deadline += stalled
            limit.enforce(now)
        if self._unsaved and self._limits and not self._saving:
            noted, self._unsaved = self._unsaved, []
            self._saving = asyncio.create_task(self._write(Write(self.task.id, noted, self.desk.incarnation)))

    async def _saved(self) -> None:
        if saving := self._saving:
            await saving
            self._saving = None

    async def _write(self, write: Write) -> None:
        """Outlasts an outage of the journal."""
        pause = 0.05
        while True:
            try:
                version = await self.desk.writer.write(write)
                break
            except JournalError as error:
                log.warning("Task %s waits for the journal: %s", self.task.id, error)
                await asyncio.sleep(pause := min(pause * 2, 2))
        if version > self.desk.kit.control.version:
            with suppress(JournalError):  # the write stands, and the next gated one checks the version again
                self.desk.refresh(version)
