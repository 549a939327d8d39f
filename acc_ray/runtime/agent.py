"""An agent: takes submissions, claims work from the journal and runs many tasks at once."""

import asyncio
import logging
import math
import time
from collections.abc import Callable, Coroutine, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from acc_ray.core import events as ev
from acc_ray.core.errors import AccError, JournalDamaged, JournalError, Refused
from acc_ray.core.keys import ARBITER
from acc_ray.core.results import Result, result_of
from acc_ray.core.roles import BENCHED
from acc_ray.core.steps import end, recoveries_before_isolation
from acc_ray.core.task import TaskState
from acc_ray.journal.cancelling import cancellations
from acc_ray.journal.commit import Write
from acc_ray.journal.leases import Leases
from acc_ray.journal.schema import TaskRow
from acc_ray.journal.writer import Writer
from acc_ray.runtime.desk import Desk, Outfit
from acc_ray.runtime.dispatch import PROBE_ONE_IN
from acc_ray.runtime.intake import Notice, Submission
from acc_ray.runtime.mailbox import Mailbox, Mailboxes
from acc_ray.runtime.ownership import EFFECT_GRACE, Owned
from acc_ray.runtime.presence import Presence, Site
from acc_ray.runtime.run import run
from acc_ray.runtime.shortcut import listen

POLL = 0.05
SWEEP = 0.5  # for timers and for the tasks of dead owners, neither of which moves the journal's head
LEFT_LYING = 0.4
log = logging.getLogger(__name__)


class Agent:
    def __init__(self, site: Site, agent_id: str, outfit: Outfit, on_fenced: Callable[[], None]) -> None:
        self._presence = Presence(site, agent_id, on_fenced)
        journal = self._journal = self._presence.journal
        self._role, key = agent_id.rpartition("-")[0], journal.key(agent_id)
        if journal.control().keys.get(agent_id) != key.public:
            raise AccError(f"The key of {agent_id} is not the one that the arbiter registered.")
        self._me = self._presence.incarnation
        journal.write(key, Write(None, [ev.AgentStarted(agent_id, self._me)]))
        writer = Writer(journal, key, alone=lambda: len(self._jobs) == 1)
        self._desk = Desk(journal, writer, agent_id, self._me, outfit, self)
        self._id, self._call, self._busy_at = agent_id, outfit.call, time.monotonic()
        self._lingering: set[str] = set()  # parents, which hold no slot
        self._mailboxes = Mailboxes()
        self._jobs: set[asyncio.Task[None]] = set()
        self._held: dict[str, Owned | None] = {}  # None while the claim commits
        self._suspect: str | None = None  # runs alone, or waits until it can
        self._backlog = self._draining = self._leaving = False
        self._wake = asyncio.Event()
        self._listener = asyncio.create_task(listen(self._me, self.exchange))
        self._scheduler = asyncio.create_task(self._schedule())

    async def exchange(self, client: str, submissions: bytes) -> bytes:
        return await self._mailboxes.exchange(
            client, submissions, self._me, lambda *given: self._spawn(self._serve(*given)), self._taken
        )

    def may_linger(self) -> bool:
        """Not while it starts no more work, for which a parent might wait."""
        return not (self._draining or self._suspect)

    @contextmanager
    def lingering(self, task_id: str) -> Iterator[None]:
        self._lingering.add(task_id)
        if self._backlog:
            self._wake.set()
        try:
            yield
        finally:
            self._lingering.discard(task_id)

    async def stop(self, drain: float) -> None:
        """Let running tasks go on for `drain` seconds, then hand the rest back to the journal."""
        self._draining = True
        self._interrupt(self._lingering)
        if self._jobs:
            await asyncio.wait(self._jobs, timeout=drain)
        self._leaving = True
        self._interrupt(self._held)
        if self._jobs:
            await asyncio.wait(self._jobs, timeout=EFFECT_GRACE + 2)
        await self.halt()

    async def halt(self) -> None:
        """Stop at once and write nothing more, as a crash would."""
        self._desk.halted = True
        for job in (jobs := [self._listener, self._scheduler, *self._jobs]):
            job.cancel()
        await asyncio.wait(jobs, timeout=1)
        await self._desk.close()
        await self._presence.stop()

    async def _serve(self, mailbox: Mailbox, ticket: int, submission: Submission) -> None:
        task_id = submission.task_id
        mine = not self._backlog and self._room() > 0 and task_id not in self._held
        if mine:
            self._held[task_id] = None
        else:
            self._backlog = True
        notice: Notice | None = Notice(ticket, refused=True)  # the client then tries by itself, and meets the cause
        try:
            task, control = await self._desk.intake.accept(submission, self._desk.kit.role, self._me if mine else None)
            notice = Notice(ticket)
            if not submission.wait:
                mailbox.post(notice)
                notice = None
            if task and mine:
                result = await self._run(task, control)
                notice = notice and Notice(ticket, result)
        except AccError as error:
            log.info("Task %s left the fast path: %s", task_id, error)
        finally:
            if mine:
                self._release(task_id)
            if notice:
                mailbox.post(notice)

    async def _resume(self, row: TaskRow) -> None:
        writer = self._desk.writer
        try:
            control = await writer.write(Write(row.id, [ev.TaskClaimed(self._me, row.owner)]))
            task = self._journal.task(row.id)
            if row.owner and row.recoveries >= recoveries_before_isolation(task):
                detail = "Its agent kept dying on it, the last time with no other task running."
                ending = end(task, self._desk.kit.role, "failed", "crash_loop", detail)
                orphans = cancellations(self._journal, self._journal.below(row.id, only_open=True), row.id)
                await asyncio.gather(*map(writer.write, [*orphans, Write(row.id, ending, self._me)]))
            else:
                await self._run(task, control)
        except JournalDamaged as error:
            await writer.write(Write(row.id, [ev.TaskEnded("failed", "journal_damaged", str(error))], self._me))
        except Refused:
            pass  # another agent was quicker
        except JournalError as error:
            log.warning("Task %s is left for the next sweep: %s", row.id, error)
        finally:
            self._release(row.id)

    async def _run(self, task: TaskState, control: int) -> Result | None:
        self._held[task.id] = owned = Owned(self._desk, task)
        self._desk.refresh(control)
        await run(owned, lambda: self._leaving or not self._desk.kit.takes_work or self._suspect not in (None, task.id))
        return result_of(owned.task) if owned.task.ended else None

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        self._jobs.add(job := asyncio.create_task(work))
        job.add_done_callback(self._jobs.discard)

    def _release(self, task_id: str) -> None:
        del self._held[task_id]
        self._busy_at = time.monotonic()
        if self._backlog or self._suspect:
            self._wake.set()

    def _room(self) -> int:
        kit = self._desk.kit
        return (
            0 if self._draining or self._suspect or not kit.takes_work else kit.role.max_parallel_tasks - self._taken()
        )

    def _taken(self) -> int:
        return len(self._held) - len(self._lingering)

    def _interrupt(self, task_ids: Iterable[str]) -> None:
        for owned in filter(None, [*map(self._held.get, task_ids)]):
            owned.interrupt()

    async def _schedule(self) -> None:
        seen, swept, swept_control, now = 0, 0.0, 0, time.monotonic()
        while True:
            try:
                before, now = now, time.monotonic()
                stalled = max(now - before - 1, 0) if self._journal.db.lost_at > before else 0
                for owned in filter(None, self._held.values()):
                    owned.tick(now, stalled)
                head = self._journal.head()
                self._desk.refresh(head.control)
                if self._desk.kit.role.levels.get(self._id) == BENCHED:
                    self._interrupt(self._held)
                if self._suspect or head.control != swept_control or now - swept > SWEEP:
                    swept, swept_control, seen = now, head.control, 0
                    self._sweep(head.control)
                if head.seq != seen or self._wake.is_set():
                    seen = head.seq
                    self._look()
                if not self._held and now - self._busy_at > self._desk.kit.role.idle_timeout_s:
                    self._busy_at = now
                    self._spawn(self._offer_to_sleep())
            except JournalError as error:
                log.warning("The agent waits for the journal: %s", error)
                await asyncio.sleep(0.5)
            except Exception:
                log.exception("The agent could not look for work")
                await asyncio.sleep(1)
            self._wake.clear()
            with suppress(TimeoutError):
                async with asyncio.timeout(POLL):
                    await self._wake.wait()

    async def _offer_to_sleep(self) -> None:
        with suppress(ConnectionError):
            await self._call(ARBITER, "rest", self._id)

    def _look(self) -> None:
        self._interrupt(self._journal.cancelling(self._role, self._me))
        room = max(self._room(), 0)
        claiming = sum(owned is None for owned in self._held.values())
        due = [
            row for row in self._journal.due(self._role, time.time(), room + claiming + 1) if row.id not in self._held
        ]
        self._backlog = len(due) > room
        self._claim(self._fair_part(due) if due and self._desk.kit.role.replicas > 1 else due)

    def _fair_part(self, due: list[TaskRow]) -> list[TaskRow]:
        """Enough to be as busy as its siblings, and whatever they have left lying."""
        live, counts = Leases(self._journal).live(), self._journal.owned_counts(self._role)
        role = self._desk.kit.role
        siblings = [live[id].holder for id in role.working_ids if id in live and id != self._id]
        everything = len(due) + len(self._held) + sum(counts.get(sibling, 0) for sibling in siblings)
        fair, patience = math.ceil(everything / (len(siblings) + 1)) - len(self._held), time.time() - LEFT_LYING
        if siblings and role.levels.get(self._id, 0) > min(role.levels.get(id, 0) for id in role.working_ids):
            fair //= PROBE_ONE_IN // 2
        return [row for number, row in enumerate(due) if number < fair or row.created_at < patience]

    def _sweep(self, control: int) -> None:
        """Take over from dead owners, and wake what a control event has freed."""
        if self._suspect in self._held:
            assert self._suspect
            if self._held[self._suspect] is None or self._journal.task_rows([self._suspect])[0].recoveries:
                return
        self._suspect = None
        self._mailboxes.sweep()
        rows = [row for row in self._journal.in_hand(self._role, control) if row.id not in self._held]
        # A task of our own that no job holds lost its job to an error, and is as much an orphan.
        alive = {lease.holder for lease in Leases(self._journal).live().values()} - {self._me} if rows else set()
        rows = [row for row in rows if row.owner not in alive]
        suspects = [row for row in rows if row.owner and row.recoveries and self._must_run_alone(row)]
        if not suspects:
            self._claim(rows)
            return
        if not self._held:
            self._claim(suspects[:1])
        self._suspect = suspects[0].id
        self._interrupt(self._lingering)

    def _must_run_alone(self, row: TaskRow) -> bool:
        try:
            return row.recoveries + 1 >= recoveries_before_isolation(self._journal.task(row.id))
        except JournalDamaged:  # its claim will end it
            return False

    def _claim(self, rows: list[TaskRow]) -> None:
        for row in rows[: max(self._room(), 0)]:
            self._held[row.id] = None
            self._spawn(self._resume(row))
