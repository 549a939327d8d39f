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
from acc_ray.drive.standing import HEALS_FROM, MENDABLE
from acc_ray.runtime import children
from acc_ray.runtime.advice import subject_of
from acc_ray.runtime.clearance import rule_on, withhold
from acc_ray.runtime.intake import Submission
from acc_ray.runtime.ownership import Owned

NEAREST = 100


def instead_of_failing(owned: Owned, events: steps.Write) -> steps.Write:
    task, role, ended = owned.task, owned.desk.kit.role, events[-1]
    if not (isinstance(ended, ev.TaskEnded) and ended.state == "failed" and (holdings := owned.desk.holdings())):
        return events
    left, had = left_of(task, role), task.advised.hashes if task.advised else ()
    if ended.reason not in MENDABLE or task.request.is_trial or left.is_spent or _had_effect(task, role):
        return events
    near = islice(holdings.search(subject_of(task.request), owned.desk.agent_id, task.request.principal), NEAREST)
    rated = [(holdings.stored[seq].hash, seq) for seq, _ in near]
    proven = [(hash, seq) for hash, seq in rated if holdings.standing[hash].stars >= HEALS_FROM and had != (hash,)]
    proven.sort(key=lambda each: (each[0] in had, -holdings.standing[each[0]].stars))
    chosen = tuple(seq for _, seq in proven[: min(role.setpoints.max_healers, left.steps)])
    return (
        (*events[:-1], ev.HealingBegan(chosen, ended.reason, ended.detail, task.usage, task.retries))
        if chosen
        else events
    )


async def heal(owned: Owned) -> None:
    task, role, healing = owned.task, owned.desk.kit.role, owned.task.healing
    assert healing
    repairs = [_repair(task, number, seq) for number, seq in enumerate(healing.entries, 1)]
    ids = [each.task_id for each in repairs]
    if task.cancelled_by:
        if not await children.cancel_children(owned, task.cancelled_by):
            owned.note(_gathered(task, [*map(result_of, children.existing(owned, ids).values())]))
            await owned.commit(steps.cancelled(owned.task, role))
        return None
    if (results := await children.linger(owned, lambda: _attempts(owned, role, repairs))) is None:
        return None
    if waiting := [result for result in results if result.state not in ev.ENDED]:
        return await owned.commit([children.waiting_for(task, waiting)])
    kit, gathered = owned.desk.kit, _gathered(task, [*map(result_of, children.existing(owned, ids).values())])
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
    detail += f" It called {', '.join(call.tool for call in first.tool_calls)}." * bool(first.tool_calls)
    done = ev.TaskEnded("completed", "done", detail, first.output, ruling=ruling, usage=usage, source="delegated")
    return await owned.commit(
        [gathered, done] if ruling.verdict == "allow" else withhold(kit, task, action, ruling), ruling.control
    )


async def _attempts(owned: Owned, role: PinnedRole, repairs: Sequence[Submission]) -> list[Result]:
    """Side by side if the role can only read. Else in turn, until one succeeds or has had an effect."""
    begun, left = children.existing(owned, [each.task_id for each in repairs]), left_of(owned.task, role)
    assert owned.task.healing
    retries = owned.task.retries - owned.task.healing.retries  # of the task, which its repairs follow
    repairs = [each for each in repairs if each.task_id in begun and _had_effect(begun[each.task_id], role)] or repairs

    async def attempt(repair: Submission, share: ev.Share) -> Result:
        if (child := begun.get(repair.task_id)) and child.state in ("failed", "blocked") and child.retries < retries:
            return await children.reopen(owned.desk, child.id, ev.TaskRetried(owned.task.id, share))
        if child:
            return await children.rejoin(owned.desk, child)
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
    """A child task may have had one too. And what a person has turned down is not put to them again."""
    tools = (role.tool_named.get(s.call.tool) for s in task.calls() if s.attempts and s.call.tool != READ_RESULT)
    was_refused = any(state.status in ("rejected", "expired") for state in task.calls())
    return was_refused or any(tool is None or tool.effect != "read" or tool.to for tool in tools)


def _repair(task: TaskState, number: int, entry: int) -> Submission:
    """It is no turn of its parent's session, though it reads that."""
    request = replace(task.request, session=None, batch=None, genomes=(entry,))
    return children.child_of(task, f"repair-{number}", request, None)


def _gathered(task: TaskState, results: Sequence[Result]) -> ev.Gathered:
    """Less what was gathered before a retry."""
    assert task.healing
    usage = sum((result.usage for result in results), task.healing.usage) - task.usage
    return ev.Gathered(usage, joined(*(each.taint for each in results)))
