"""Healing: a task that is about to fail is tried again by children, each with one proven genome."""

import asyncio
import time
from collections.abc import Sequence
from itertools import islice

from msgspec.structs import replace

from acc_ray.core import events as ev
from acc_ray.core import steps
from acc_ray.core.budgets import SPENT, left_of
from acc_ray.core.decisions import plan_action
from acc_ray.core.results import Result, result_of
from acc_ray.core.roles import READ_RESULT, PinnedRole
from acc_ray.core.task import TaskState, cost, joined
from acc_ray.core.values import as_text
from acc_ray.drive.standing import HEALS_FROM, MENDABLE
from acc_ray.runtime import children
from acc_ray.runtime.advice import subject_of
from acc_ray.runtime.clearance import rule_on, withhold
from acc_ray.runtime.intake import Submission
from acc_ray.runtime.ownership import Owned

NEAREST, EARLIER_TURNS = 100, 10


def instead_of_failing(owned: Owned, events: steps.Write) -> steps.Write:
    task, role, ended = owned.task, owned.desk.kit.role, events[-1]
    if not (isinstance(ended, ev.TaskEnded) and ended.state == "failed" and (holdings := owned.desk.holdings())):
        return events
    left, had = left_of(task, role), task.advised.hashes if task.advised else ()
    if ended.reason not in MENDABLE or task.request.genomes is not None or left.is_spent or _had_effect(task, role):
        return events
    near = islice(holdings.search(subject_of(task.request), owned.desk.agent_id, task.request.principal), NEAREST)
    rated = [(holdings.stored[seq].hash, seq) for seq, _ in near]
    proven = [(hash, seq) for hash, seq in rated if holdings.standing[hash].stars >= HEALS_FROM and had != (hash,)]
    proven.sort(key=lambda each: (each[0] in had, -holdings.standing[each[0]].stars))
    chosen = tuple(seq for _, seq in proven[: min(role.setpoints.max_healers, left.steps)])
    return (*events[:-1], ev.HealingBegan(chosen, ended.reason, ended.detail)) if chosen else events


async def heal(owned: Owned, history: Sequence[TaskState]) -> None:
    task, role, healing = owned.task, owned.desk.kit.role, owned.task.healing
    assert healing
    repairs = [_repair(task, history, number, seq) for number, seq in enumerate(healing.entries, 1)]
    ids = [each.task_id for each in repairs]
    if task.cancelled_by:
        if not await children.cancel_children(owned, task.cancelled_by):
            owned.note(_gathered([*map(result_of, children.existing(owned, ids).values())]))
            await owned.commit(steps.cancelled(owned.task, role))
        return None
    if (results := await children.linger(owned, lambda: _attempts(owned, role, repairs))) is None:
        return None
    if waiting := [result for result in results if result.state not in ev.ENDED]:
        return await owned.commit([children.waiting_for(task, waiting)])
    kit, gathered = owned.desk.kit, _gathered(results)
    ended_at = {row.id: row.ended_at or 0 for row in owned.desk.journal.task_rows(ids)}
    usage, valid = task.usage + gathered.usage, [result for result in results if result.state == "completed"]
    if not valid:
        detail = f"{healing.detail} {len(results)} repairs with genomes failed too."
        return await owned.commit(
            [gathered, ev.TaskEnded("failed", healing.reason, detail, usage=usage)], kit.control.version
        )
    if held := steps.under_review(task, kit.role, time.time()):
        return await owned.commit(held)
    first = min(valid, key=lambda result: ended_at[result.task_id])
    ruling = await rule_on(kit, task, action := plan_action(kit.role, steps.output_subject(task), first.output))
    detail = f"Healed by {first.task_id}, after {healing.reason}."
    done = ev.TaskEnded("completed", "done", detail, first.output, ruling=ruling, usage=usage, source="delegated")
    return await owned.commit(
        [gathered, done] if ruling.verdict == "allow" else withhold(kit, task, action, ruling), ruling.control
    )


async def _attempts(owned: Owned, role: PinnedRole, repairs: Sequence[Submission]) -> list[Result]:
    """Side by side if the role can only read. Else in turn, until one succeeds or has had an effect."""
    begun, left = children.existing(owned, [each.task_id for each in repairs]), left_of(owned.task, role)

    async def attempt(repair: Submission, share: ev.Share) -> Result:
        if repair.task_id in begun:
            return await children.rejoin(owned.desk, begun[repair.task_id])
        assert repair.lineage
        return await children.see_through(owned.desk, replace(repair, lineage=replace(repair.lineage, share=share)))

    if not any(tool.effect != "read" or tool.to for tool in role.tools):
        return await asyncio.gather(*(attempt(each, left // len(repairs)) for each in repairs))
    results: list[Result] = []
    for number, repair in enumerate(repairs):
        results.append(result := await attempt(repair, left // (len(repairs) - number)))
        left -= cost(result.usage)
        tried = children.existing(owned, [repair.task_id]).values()
        if (result.state != "failed" and result.reason != SPENT) or any(_had_effect(each, role) for each in tried):
            break
    return results


def _had_effect(task: TaskState, role: PinnedRole) -> bool:
    """A child task may have had one too."""
    tools = (
        role.tool_named.get(state.call.tool)
        for state in task.calls()
        if state.attempts and state.call.tool != READ_RESULT
    )
    return any(tool is None or tool.effect != "read" or tool.to for tool in tools)


def _repair(task: TaskState, history: Sequence[TaskState], number: int, entry: int) -> Submission:
    """It is no turn of the session, and gets the last ones as a caller's history."""
    turns = [(as_text(t.request.input), as_text(t.ended.output)) for t in history if t.ended and t.state == "completed"]
    frame = task.request.frame or ev.Frame()
    frame = replace(frame, history=(*turns[-EARLIER_TURNS:], *frame.history))
    request = replace(
        task.request, session=None, batch=None, genomes=(entry,), frame=None if frame == ev.Frame() else frame
    )
    return children.child_of(task, f"repair-{task.retries}.{number}", request, None)


def _gathered(results: Sequence[Result]) -> ev.Gathered:
    return ev.Gathered(sum((result.usage for result in results), ev.Usage()), joined(*(each.taint for each in results)))
