"""Waiting for tasks by reading the journal, which works whatever becomes of the actors."""

import asyncio
import time
from collections import defaultdict

from acc_ray.core.errors import AccError, NotFound, NotRunning
from acc_ray.core.peers import OVERDUE
from acc_ray.core.results import Result, result_of
from acc_ray.journal.journal import Journal
from acc_ray.journal.schema import TaskRow
from acc_ray.runtime.holder import holder_of

POLL = 0.02
CHILD = "child"  # why a parent waits
GRACE = 4.0  # a machine that wakes from sleep renews its leases within this time


def needs_a_person(journal: Journal, row: TaskRow, control: int) -> bool:
    if row.state == "waiting" and row.reason == CHILD and row.due != 0:
        return any(
            each.reason != OVERDUE and _is_stuck(each, control) for each in journal.below(row.id, only_open=True)
        )
    return _is_stuck(row, control)


def _is_stuck(row: TaskRow, control: int) -> bool:
    if row.state != "waiting" or (row.due is not None and row.due <= time.time()):
        return False
    return row.reason in ("approval", "in_doubt", "offline", "held", "peer_waiting", OVERDUE) or row.held == control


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
    def __init__(self, journal: Journal, in_actor: bool) -> None:
        """An actor is itself proof that the collective runs, even if an outage of the journal lets its lease lapse."""
        self._journal, self._in_actor = journal, in_actor
        self._waiting: dict[str, dict[asyncio.Future[Result], bool]] = defaultdict(dict)
        self._polling: asyncio.Task[None] | None = None
        self._seen = 0
        self._unsure: set[str] = set()  # new ones, and those that can settle with no event of their own

    async def settled(self, task_id: str, patient: bool) -> Result:
        """The task once it has ended or, unless patient, once it needs a person."""
        done: asyncio.Future[Result] = asyncio.get_running_loop().create_future()
        self._waiting[task_id][done] = patient
        self._unsure.add(task_id)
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
        liveness, self._seen = Liveness(self._journal), 0
        while self._waiting:
            try:
                self._look()
                if not self._in_actor:
                    liveness.check()
            except AccError as error:
                self.fail(error)
            await asyncio.sleep(POLL)

    def _look(self) -> None:
        head = self._journal.head()
        moved = self._journal.halted_between(self._seen, head.seq) if 0 < self._seen < head.seq else []
        ids, self._seen, self._unsure = self._waiting.keys() & {*moved, *self._unsure}, head.seq, set()
        ready: dict[str, list[asyncio.Future[Result]]] = defaultdict(list)
        for row in self._journal.task_rows([*ids]):
            for done, patient in self._waiting[row.id].items():
                if row.ended_at or (not patient and needs_a_person(self._journal, row, head.control)):
                    ready[row.id].append(done)
                elif row.reason == CHILD and not patient:
                    self._unsure.add(row.id)
        found = {task.id: task for task in self._journal.tasks([*ready])}
        for task_id, waiters in ready.items():
            for done in (done for done in waiters if not done.done()):
                if (task := found.get(task_id)) is None:
                    done.set_exception(NotFound(f"Task {task_id!r} was forgotten."))
                elif task.ended or task.parked:  # else it has moved on since its row was read
                    done.set_result(result_of(task))
