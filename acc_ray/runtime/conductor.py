"""Conducting a plan: start each step once it is ready and there is room and budget for it."""

import asyncio
import time
from collections import Counter, defaultdict, deque
from collections.abc import Awaitable
from contextlib import suppress

from msgspec.structs import replace

from acc_ray.core import events as ev
from acc_ray.core import steps
from acc_ray.core.budgets import NO_LIMIT, SPENT, held_by, pool_of
from acc_ray.core.decisions import plan_action
from acc_ray.core.errors import BadInput, NotFound
from acc_ray.core.plans import Plan
from acc_ray.core.progress import Progress, Work
from acc_ray.core.results import Result, result_of
from acc_ray.core.steps import output_subject, under_review
from acc_ray.core.task import TaskState, cost, joined
from acc_ray.core.values import checked_input
from acc_ray.runtime import children
from acc_ray.runtime.clearance import rule_on, withhold
from acc_ray.runtime.ownership import Owned

LEAST_SHARE = ev.Share(3, 4000, 60_000)  # rather than give a step less, fewer run at once
FAILURES_SHOWN = 5


async def conduct(owned: Owned) -> None:
    if by := owned.task.cancelled_by:
        if not await children.cancel_children(owned, by):
            owned.note(_gathered(owned))
            await owned.commit(steps.cancelled(owned.task, owned.desk.kit.role))
        return
    conductor = Conductor(owned)
    if (waiting := await children.linger(owned, conductor.run)) is None:
        return
    if waiting:
        return await owned.commit([children.waiting_for(owned.task, waiting)])
    kit, task, gathered = owned.desk.kit, owned.task, conductor.gathered()
    usage = task.usage + gathered.usage
    if failures := conductor.progress.failures:
        more = f" {len(failures) - FAILURES_SHOWN} more steps failed." * (len(failures) > FAILURES_SHOWN)
        detail = " ".join(failures[:FAILURES_SHOWN]) + more
        failed = ev.TaskEnded("failed", "step_failed", detail, usage=usage, source="delegated")
        ending = replace(failed, state="blocked", reason=SPENT) if conductor.ran_out else failed
        return await owned.commit([gathered, ending], kit.control.version)  # a cancel that felled the steps wins
    if held := under_review(task, kit.role, time.time()):
        return await owned.commit(held)
    output = conductor.progress.output
    ruling = await rule_on(kit, task, action := plan_action(kit.role, output_subject(task), output))
    done: list[ev.TaskEvent] = [
        gathered,
        ev.TaskEnded("completed", "done", "", output, ruling=ruling, usage=usage, source="delegated"),
    ]
    return await owned.commit(
        done if ruling.verdict == "allow" else withhold(kit, task, action, ruling), ruling.control
    )


class Conductor:
    def __init__(self, owned: Owned) -> None:
        self._task, self._desk, journal = owned.task, owned.desk, owned.desk.journal
        self._began, plan = time.monotonic(), Plan(**self._task.request.plan or {})
        self.progress = Progress(plan, self._task.request.input)
        self.ran_out = False
        rows = journal.children(self._task.id)
        self._begun = children.existing(owned, [row.id for row in rows])
        retried = journal.last_retry(self._task.id)
        self._stale = {row.id for row in rows if row.state != "completed" and (row.ended_at or retried) < retried}
        self._results = {child.id: result_of(child) for child in self._begun.values()}
        self._held = {child.id: held_by(child) for child in self._begun.values()}
        limit = ev.Share(NO_LIMIT, plan.max_run_tokens, NO_LIMIT) if plan.max_run_tokens else None
        # The children's costs count in full here, so what the plan gathered of them before is put back.
        pool = pool_of(self._task, limit)
        self._free = pool and pool + cost(self._task.usage) - sum(self._held.values(), ev.Share())
        self._queues: dict[str, deque[Work]] = defaultdict(deque)  # by role
        self._starved: deque[Work] = deque()  # their shares were too small. Each runs once more, alone.
        self._fed: set[str] = set()
        self._running, self._waiting = Counter[str](), dict[str, Result]()
        self._jobs: set[asyncio.Future[Result]] = set()
        self._finished: asyncio.Queue[tuple[Work, asyncio.Future[Result]]] = asyncio.Queue()

    async def run(self) -> list[Result]:
        """Returns the children that need a person, once nothing else can be done."""
        try:
            self._start_what_can()
            # A large plan is slow to load, so it stays a while for the next approval before it leaves.
            patience = 10 * (time.monotonic() - self._began) if self._begun else 0
            while self._running.total() or self._waiting:
                try:
                    async with asyncio.timeout(None if self._running.total() else patience):
                        finished = await self._finished.get()
                except TimeoutError:
                    break
                self._take(*finished)
                while not self._finished.empty():
                    self._take(*self._finished.get_nowait())
                self._start_what_can()
            return [*self._waiting.values()]
        finally:
            for job in self._jobs:
                job.cancel()

    def gathered(self) -> ev.Gathered:
        return _sum(self._task, [*self._results.values()])

    def _start_what_can(self) -> None:
        while True:
            while self.progress.ready:
                self._place(self.progress.ready.popleft())
            for role, queue in self._queues.items():
                while queue and self._running[role] < self._capacity(role) and self._can_afford():
                    self._start(queue.popleft(), self._share())
            if self._starved and not (self._running.total() or self._waiting):
                self._start(self._starved.popleft(), self._free)
            elif not self.progress.ready:
                return

    def _place(self, work: Work) -> None:
        child = self._begun.get(child_id := self._id(work))
        if child is None or child_id in self._stale:
            self._queues[work.stage.step.role].append(work)
        elif child.ended:
            self._settle(work, self._results[child_id])
        else:
            self._follow(work, children.rejoin(self._desk, child))

    def _capacity(self, name: str) -> int:
        with suppress(NotFound):
            return max((role := self._desk.role(name)).max_parallel_tasks * role.replicas, 1)
        return 1

    def _can_afford(self) -> bool:
        """With less than that, it waits for what the others will give back."""
        free = self._free
        if not free or free.at_least(LEAST_SHARE) == free:
            return True
        return not self._running.total() and not (self._waiting and free.is_spent)

    def _share(self) -> ev.Share | None:
        sharers = 1 + sum(map(len, self._queues.values()))
        return self._free and (self._free // sharers).at_least(LEAST_SHARE).at_most(self._free)

    def _start(self, work: Work, share: ev.Share | None) -> None:
        step, child_id = work.stage.step, self._id(work)
        if share and share.is_spent:
            self.ran_out = True
            return self.progress.fail(work, "cannot run, since the plan's budget is spent.")
        if child_id in self._results:
            outcome = children.reopen(self._desk, child_id, ev.TaskRetried(self._task.id, share, child_id in self._fed))
        else:
            try:
                given = checked_input(self.progress.input_of(work))
            except BadInput as error:
                return self.progress.fail(work, f"cannot run. {error}")
            request = ev.Request(step.role, given, step=step.step_id, reviewer=step.reviewer)
            request = replace(request, max_iterations=step.max_iterations, timeout=step.timeout_s)
            child = children.child_of(self._task, work.name, request, share, [*work.stage.taint])
            outcome = children.see_through(self._desk, child)
        if share:
            self._hold(child_id, self._held.get(child_id, ev.Share()) + share)
        return self._follow(work, outcome)

    def _follow(self, work: Work, outcome: Awaitable[Result], counts: bool = True) -> None:
        self._running[work.stage.step.role] += counts
        self._jobs.add(job := asyncio.ensure_future(outcome))
        job.add_done_callback(lambda _: self._finished.put_nowait((work, job)))

    def _take(self, work: Work, job: asyncio.Future[Result]) -> None:
        self._jobs.discard(job)
        result = job.result()
        if self._waiting.pop(result.task_id, None) is None:
            self._running[work.stage.step.role] -= 1
        if result.state not in ev.ENDED:
            self._waiting[result.task_id] = result
            return self._follow(work, self._desk.dispatcher.watcher.settled(result.task_id, patient=True), counts=False)
        self._results[result.task_id] = result
        self._hold(result.task_id, cost(result.usage))
        return self._settle(work, result)

    def _settle(self, work: Work, result: Result) -> None:
        if result.reason == SPENT and self._free and result.task_id not in self._fed:
            self._fed.add(result.task_id)
            return self._starved.append(work)
        self.ran_out |= result.reason == SPENT and self._free is not None
        return self.progress.settle(work, result)

    def _hold(self, child_id: str, amount: ev.Share) -> None:
        if self._free:
            self._free += self._held.get(child_id, ev.Share()) - amount
            self._held[child_id] = amount

    def _id(self, work: Work) -> str:
        return f"{self._task.id}/{work.name}"


def _gathered(owned: Owned) -> ev.Gathered:
    ids = [row.id for row in owned.desk.journal.children(owned.task.id)]
    return _sum(owned.task, [*map(result_of, children.existing(owned, ids).values())])


def _sum(plan: TaskState, results: list[Result]) -> ev.Gathered:
    """Less what the plan gathered before it was retried."""
    usage = sum((result.usage for result in results), ev.Usage()) - plan.usage
    return ev.Gathered(usage, joined(*(result.taint for result in results)))
