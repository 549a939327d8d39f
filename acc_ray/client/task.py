"""A handle on one task. Its id is all that it holds, so any process can make one."""

import asyncio
from collections.abc import Generator, Iterator
from contextlib import suppress
from typing import Any

from acc_ray.client.channel import Channel, operator_name
from acc_ray.client.follow import Feed, Records, Transcript
from acc_ray.client.oversight import Decision, Decisions, pending
from acc_ray.core import events as ev
from acc_ray.core.display import Displayed, Table
from acc_ray.core.errors import AccError, BadInput, NotRunning
from acc_ray.core.results import Result, result_of
from acc_ray.journal.cancelling import cancellations
from acc_ray.journal.commit import Write
from acc_ray.journal.schema import TaskRow
from acc_ray.runtime.holder import holder_of
from acc_ray.runtime.intake import Submission
from acc_ray.runtime.watcher import Liveness, needs_a_person

CANCEL_WAIT = 10.0


class TaskError(AccError):
    """A task ended otherwise than completed."""

    def __init__(self, result: Result) -> None:
        super().__init__(result)
        self.result = result

    def __str__(self) -> str:
        return f"Task {self.result.task_id} ended as {self.result.state} ({self.result.reason}). {self.result.detail}"


class TaskWaiting(AccError):
    """A task needs a person. It stays in the journal, and goes on once it has its answer."""

    def __init__(self, message: str, task: "Task", decisions: list[Decision]) -> None:
        super().__init__(message)
        self.task, self.decisions = task, decisions

    def __reduce__(self) -> tuple[Any, ...]:
        return TaskWaiting, (str(self), None, self.decisions)  # a handle belongs to its process


class Task(Displayed):
    def __init__(self, channel: Channel, task_id: str) -> None:
        self._channel, self.id = channel, task_id

    def __repr__(self) -> str:
        return f"<Task {self.id}>"

    def __await__(self) -> Generator[Any, None, Result]:
        return self._aresult().__await__()

    @property
    def state(self) -> ev.State:
        return self._row().state

    @property
    def request(self) -> ev.Request:
        return self._channel.journal.task(self.id).request

    def peek(self) -> Result:
        """The task as it stands, without waiting."""
        return self._channel.typed(result_of(self._channel.journal.task(self.id)))

    def children(self) -> list["Task"]:
        return [Task(self._channel, row.id) for row in self._channel.journal.children(self.id)]

    def decisions(self) -> Decisions:
        """The open ones of this task and of those below it."""
        return pending(self._channel.journal, self.id)

    def wait(self, timeout: float | None = None, through_approvals: bool = False) -> bool:
        """Whether it ended, or came to need a person, in that time."""
        try:
            self._channel.loop.block(self._channel.watcher.settled(self.id, through_approvals), timeout)
        except TimeoutError:
            return False
        return True

    def result(self, timeout: float | None = None) -> Result:
        """Wait for the ending, through approvals too. Raises TaskError, or TimeoutError while the task goes on."""
        if self._row().ended_at is None and not self.wait(timeout, through_approvals=True):
            raise self.overdue(timeout)
        return self.checked(self.peek())

    def events(self, after: int = 0) -> Records:
        """What has happened so far, past a cursor."""
        return Records(self._channel.journal.records(after, self.id))

    def follow(self, after: int = 0, wait: bool = True) -> Feed[ev.Record]:
        """Events as they come, past a cursor, until the task ends or, without `wait`, needs a person."""
        return Feed(lambda: self._follow(after, wait), lambda: self._channel.bell().listening(self.id))

    def stream(self, wait: bool = False) -> Feed[str]:
        """The answer's text as it comes, from its start. A cancel just ends it; else it raises as `run` does.

        With `wait`, it waits through approvals.
        """
        return Feed(lambda: self._texts(wait), lambda: self._channel.bell().listening(self.id))

    def cancel(self, by: str | None = None) -> None:
        """Ends it and all below it, and closes their approvals. An ended task is left as it is."""
        if self._ask_to_cancel(operator_name(by)):
            with suppress(NotRunning):
                self.wait(CANCEL_WAIT)

    async def acancel(self, by: str | None = None) -> None:
        if await asyncio.to_thread(self._ask_to_cancel, operator_name(by)):
            with suppress(NotRunning, TimeoutError):
                async with asyncio.timeout(CANCEL_WAIT):
                    await self._channel.loop.wait(self._channel.watcher.settled(self.id, False))

    def _ask_to_cancel(self, by: str) -> bool:
        """Whether any agent runs to hear it."""
        journal = self._channel.journal
        # Again, until none is left: a decision may have been answered, or a child begun, in between.
        while writes := cancellations(journal, [self._row(), *journal.below(self.id, only_open=True)], by):
            journal.commit(self._channel.key, writes, patient=False)
        return holder_of(journal) is not None

    def retry(self, by: str | None = None) -> "Task":
        """Reopen a failed or blocked task with a fresh budget. It goes on from its last step."""
        self._channel.journal.write(self._channel.key, Write(self.id, [ev.TaskRetried(operator_name(by))]))
        return self

    def checked(self, result: Result) -> Result:
        """The result if the task completed, else the error that stands for it."""
        if result.state == "completed":
            return result
        if result.state != "waiting":
            raise TaskError(result)
        decisions = self.decisions()
        ids = f" Open decisions: {', '.join(decision.id for decision in decisions[:20])}." if decisions else ""
        raise TaskWaiting(f"Task {self.id} waits. {result.detail}{ids}", self, decisions)

    def overdue(self, timeout: float | None) -> Exception:
        if holder_of(self._channel.journal):
            return TimeoutError(f"Task {self.id} has not ended after {timeout} s, and goes on.")
        return NotRunning(f"The collective is not running. Task {self.id} goes on at its next start.")

    def tables(self) -> list[Table]:
        return [*self.peek().tables(), *self.events().tables()]

    async def _aresult(self) -> Result:
        await self._channel.loop.wait(self._channel.watcher.settled(self.id, patient=True))
        return self.checked(self.peek())

    def _row(self) -> TaskRow:
        return self._channel.journal.task_rows([self.id])[0]

    def _follow(self, after: int, patient: bool) -> Iterator[ev.Record | None]:
        journal = self._channel.journal
        liveness = Liveness(journal)
        while True:
            row = self._row()  # before the events, so that none is missed at the end
            for record in journal.records(after, self.id):
                after = record.seq
                yield record
            if row.ended_at or (not patient and needs_a_person(journal, row, journal.head().control)):
                return
            liveness.check()
            yield None

    def _texts(self, patient: bool) -> Iterator[str | None]:
        transcript, cursor = Transcript(), 0
        while True:
            for record in self._follow(cursor, patient):
                if record is None:
                    yield None
                    continue
                cursor = record.seq
                if text := transcript.add(record.body):
                    yield text
            if not self.events(cursor):  # else an answer came just as it began to wait
                break
        if (result := self.peek()).state != "cancelled":
            self.checked(result)


def submit(channel: Channel, submission: Submission) -> str:
    channel.loop.block(channel.submit(submission))
    return submission.task_id


def perform(channel: Channel, submission: Submission, timeout: float | None) -> Result:
    task = Task(channel, submission.task_id)
    if not isinstance(timeout, int | float | None):
        raise BadInput(f"timeout takes a number of seconds, not {timeout!r:.40}.")
    try:
        return task.checked(channel.loop.block(channel.run(submission), timeout))
    except TimeoutError:
        channel.loop.block(channel.store(submission))  # a frozen agent may never have taken it
    if task.state not in ev.ENDED:
        raise task.overdue(timeout)
    return task.checked(task.peek())


async def aperform(channel: Channel, submission: Submission) -> Result:
    return Task(channel, submission.task_id).checked(await channel.loop.wait(channel.run(submission)))
