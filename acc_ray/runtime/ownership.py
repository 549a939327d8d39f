"""A task in an agent's hands: its state, its writes to the journal and its interruption."""

import asyncio
import logging
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

from acc_ray.core import events as ev
from acc_ray.core.errors import Fenced, JournalError
from acc_ray.core.task import TaskState, apply
from acc_ray.journal.commit import Write
from acc_ray.runtime.desk import Desk

EFFECT_GRACE = 5.0  # an effect in flight gets this long to finish, so that an interruption seldom leaves doubt
log = logging.getLogger(__name__)


class Owned:
    def __init__(self, desk: Desk, task: TaskState) -> None:
        self.desk, self.task = desk, task
        self.interrupted = False
        self._unsaved: list[ev.TaskEvent] = []
        self._timers: dict[asyncio.Timeout, float] = {}

    def note(self, event: ev.TaskEvent) -> None:
        """A fact that the next commit takes along, which saves it a commit of its own."""
        self._unsaved.append(event)
        self.task = apply(self.task, event)

    async def commit(
        self, events: Sequence[ev.TaskEvent], control: int | None = None, artifacts: Sequence[bytes] = ()
    ) -> None:
        """Given a control version, the events count only if it still holds. Outlasts an outage of the journal."""
        write = Write(self.task.id, [*self._unsaved, *events], self.desk.incarnation, control, artifacts)
        pause = 0.05
        while True:
            try:
                version = await self.desk.writer.write(write)
                break
            except JournalError as error:
                log.warning("Task %s waits for the journal: %s", self.task.id, error)
                await asyncio.sleep(pause := min(pause * 2, 2))
        self._unsaved = []
        for event in events:
            self.task = apply(self.task, event)
        self.desk.refresh(version)

    def reload(self) -> None:
        """Learn what others wrote: an answer, a cancel, a control event."""
        self.interrupted = False
        self.desk.refresh(self.desk.journal.head().control)
        task = self.desk.journal.task(self.task.id)
        if task.owner != self.desk.incarnation:
            raise Fenced(f"Task {task.id!r} now belongs to another agent.")
        for event in self._unsaved:
            task = apply(task, event)
        self.task = task

    @asynccontextmanager
    async def limited(self, seconds: float | None, effect: bool = False) -> AsyncIterator[asyncio.Timeout]:
        """Leave the block early, with `expired()` true, when time is up or the task is interrupted."""
        timer = asyncio.timeout(seconds)
        try:
            async with timer:
                self._timers[timer] = EFFECT_GRACE if effect else 0
                if self.interrupted:
                    self.interrupt()
                yield timer
        except TimeoutError:
            if not timer.expired():
                raise
        finally:
            del self._timers[timer]

    def interrupt(self) -> None:
        self.interrupted = True
        now = asyncio.get_running_loop().time()
        for timer, grace in self._timers.items():
            if not timer.expired() and ((when := timer.when()) is None or now + grace < when):
                timer.reschedule(now + grace)
