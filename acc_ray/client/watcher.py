"""Waiting for tasks by reading the journal, which works whatever becomes of the actors."""

import asyncio
import time
from collections import defaultdict

from acc_ray.core.errors import AccError, NotRunning
from acc_ray.core.results import Result, result_of
from acc_ray.journal.journal import Journal
from acc_ray.journal.schema import TaskRow
from acc_ray.runtime.holder import holder_of

POLL = 0.02
GRACE = 4.0  # a machine that wakes from sleep renews its leases within this time


def needs_a_person(row: TaskRow, control: int) -> bool:
    if row.state != "waiting" or (row.due is not None and row.due <= time.time()):
        return False
    return row.reason in ("approval", "in_doubt") or row.held == control


class Liveness:
    """Tells a wait that nothing is left to end it."""

    def __init__(self, journal: Journal) -> None:
        self._journal, self._checked, self._seen = journal, 0.0, time.monotonic()

    def check(self) -> None:
        now = time.monotonic()
        if now - self._checked > 1:
            self._checked = now
            if holder_of(self._journal):
                self._seen = now
            elif now - self._seen > GRACE:
                raise NotRunning("The collective is not running. Its open tasks are safe, and go on at its next start.")


class Watcher:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._waiting: dict[str, dict[asyncio.Future[Result], bool]] = defaultdict(dict)
        self._polling: asyncio.Task[None] | None = None
        self._seen = 0

    async def settled(self, task_id: str, patient: bool) -> Result:
        """The task once it has ended or, unless patient, once it needs a person."""
        done: asyncio.Future[Result] = asyncio.get_running_loop().create_future()
        self._waiting[task_id][done], self._seen = patient, 0
        if self._polling is None or self._polling.done():
            self._polling = asyncio.create_task(self._poll())
        try:
            return await done
        finally:
            del self._waiting[task_id][done]
            if not self._waiting[task_id]:
                del self._waiting[task_id]

    def fail(self, error: AccError) -> None:
        for done in (done for waiters in self._waiting.values() for done in waiters if not done.done()):
            done.set_exception(error)

    async def _poll(self) -> None:
        liveness = Liveness(self._journal)
        while self._waiting:
            try:
                self._look()
                liveness.check()
            except AccError as error:
                self.fail(error)
            await asyncio.sleep(POLL)

    def _look(self) -> None:
        head = self._journal.head()
        if head.seq == self._seen:
            return
        self._seen = head.seq
        ready: dict[str, list[asyncio.Future[Result]]] = defaultdict(list)
        for row in self._journal.task_rows([*self._waiting]):
            for done, patient in self._waiting[row.id].items():
                if not done.done() and (row.ended_at or (not patient and needs_a_person(row, head.control))):
                    ready[row.id].append(done)
        for task in self._journal.tasks([*ready]):
            if task.ended or task.parked:  # else it has moved on since its row was read
                for done in ready[task.id]:
                    done.set_result(result_of(task))
