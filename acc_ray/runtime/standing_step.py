"""The step of a schedule or an objective: wait for the time, see one run through, and set the next."""

import time

from msgspec.structs import replace

from acc_ray.core import events as ev
from acc_ray.core import steps
from acc_ray.core.budgets import SPENT, pool_of
from acc_ray.core.standing import SCHEDULED, next_time, run_request, says_done
from acc_ray.core.task import cost
from acc_ray.runtime import children
from acc_ray.runtime.ownership import Owned


async def stand(owned: Owned) -> None:
    task, control, standing = owned.task, owned.desk.kit.control, owned.task.request.standing
    assert standing
    if task.cancelled_by:
        if not await children.cancel_children(owned, task.cancelled_by):
            await owned.commit(steps.cancelled(task, owned.desk.kit.role))
        return None
    if (run := task.run) is None:
        created = owned.desk.journal.task_rows([task.id])[0].created_at
        first = next_time(standing, created) if standing.cron else created
        return await owned.commit([ev.RunDue(1, first)], control.version)
    pool = pool_of(task, standing.budget)
    if not children.existing(owned, [f"{task.id}/{run.number}"]):
        if control.paused.get(task.id):
            return await owned.commit([ev.TaskParked("paused", held=True)], control.version)
        if run.at > time.time():
            return await owned.commit([ev.TaskParked(SCHEDULED, until=run.at)], control.version)
    child = children.child_of(task, str(run.number), run_request(task.id, task.request), pool)
    if (result := await children.outcome_of(owned, child)) is None:
        return None
    usage = task.usage + result.usage
    charged = replace(result.usage, steps=max(result.usage.steps, 1))  # or runs that fail at once would never end it
    events: list[ev.TaskEvent] = [
        ev.RunDue(run.number + 1, next_time(standing, time.time()), usage, task.spent + charged)
    ]
    if standing.kind == "objective" and result.state == "completed" and says_done(result.output):
        events += [ev.Gathered(ev.Usage(), result.taint)]
        events += [ev.TaskEnded("completed", "done", "", result.output, usage=usage, source="delegated")]
    elif standing.kind == "objective" and (result.reason == SPENT or (pool and (pool - cost(charged)).is_spent)):
        events += [ev.TaskEnded("blocked", SPENT, "Its budget is spent, and it is not met.", usage=usage)]
    return await owned.commit(events, owned.desk.kit.control.version)
