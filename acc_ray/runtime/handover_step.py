"""The step that sees through the child tasks for which tool calls stand."""

import asyncio
from collections.abc import Sequence

from msgspec.structs import replace

from acc_ray.core import events as ev
from acc_ray.core.budgets import SPENT, held_by, left_of
from acc_ray.core.peers import OVERDUE
from acc_ray.core.results import Result, result_of
from acc_ray.core.roles import RUN_PLAN, PinnedRole
from acc_ray.core.task import CallState, TaskState
from acc_ray.core.values import as_text
from acc_ray.runtime import children
from acc_ray.runtime.desk import Kit
from acc_ray.runtime.ownership import Owned
from acc_ray.tools.oversized import MAX_RESULT_BYTES, finished

OWN_ANSWER = ev.Share(steps=1)  # that the parent keeps back


async def await_children(owned: Owned, kit: Kit, calls: Sequence[CallState]) -> None:
    task, ids = owned.task, [f"{owned.task.id}/{state.call.id}" for state in calls]
    if task.cancelled_by and await children.cancel_children(owned, task.cancelled_by):
        return

    def unclaimed(others: dict[str, TaskState]) -> ev.Share:
        return left_of(task, kit.role) - OWN_ANSWER - sum(map(held_by, others.values()), ev.Share())

    begun = children.existing(owned, ids)
    share = unclaimed(begun) // max(len(calls) - len(begun), 1)
    waits_here = not task.pending  # the answer to a question of its own would not reach it here

    async def outcome(state: CallState, child_id: str) -> Result:
        if child_id in begun:
            return await children.rejoin(owned.desk, begun[child_id]) if waits_here else result_of(begun[child_id])
        if task.cancelled_by:
            return children.never_began(child_id, "cancelled", "")
        child = children.handed_on(task, kit.role, state.call.id, _request(task, kit.role, state), share)
        return await children.see_through(owned.desk, replace(child, wait=waits_here))

    async def outcomes() -> list[Result]:
        """Those whose shares were too small go on in turn, with what the others left."""
        results = await asyncio.gather(*map(outcome, calls, ids))
        for number, result in enumerate(results if len(calls) > 1 and not task.cancelled_by else ()):
            if result.reason == SPENT and not (more := unclaimed(children.existing(owned, ids))).is_spent:
                results[number] = await children.reopen(owned.desk, result.task_id, ev.TaskRetried(task.id, more, True))
        return results

    results = await children.linger(owned, outcomes)
    if results is None:
        return
    events: list[ev.TaskEvent] = []
    artifacts: list[bytes] = []
    for state, result in zip(calls, results, strict=True):
        if result.state in ev.ENDED or result.reason == OVERDUE:
            most = MAX_RESULT_BYTES if state.call.routes else kit.role.setpoints.max_result_chars
            event, more = finished(state.call, *_report(state, result), 0, most)
            events += [ev.Gathered(result.usage, result.taint), event]
            artifacts += more
    control = None if task.cancelled_by else owned.desk.kit.control.version  # a cancel that felled a child wins
    await owned.commit(events or [children.waiting_for(task, results)], control, artifacts)


def _request(task: TaskState, role: PinnedRole, state: CallState) -> ev.Request:
    call, own = state.call, task.request
    if call.tool == RUN_PLAN:
        return ev.Request(own.role, None, plan=call.args)
    request = (
        ev.Request(state.to, own.input, images=own.images) if call.routes else ev.Request(state.to, call.args["task"])
    )
    if "/" not in state.to:
        return replace(request, wait_for_peer=own.wait_for_peer, expires_in=own.expires_in)
    patience = None if role.wait_for_peer or own.wait_for_peer else role.setpoints.peer_timeout_s
    return replace(request, patience=patience, expires_in=own.expires_in or role.setpoints.peer_expiry_s)


def _report(state: CallState, result: Result) -> tuple[ev.Outcome, str]:
    if result.state == "completed":
        return "ok", as_text(result.output)
    if result.reason == OVERDUE:
        return "error", f"Error: {state.to} gave no result in time, and may have done part of it. Do the work yourself."
    who = "the plan" if state.call.tool == RUN_PLAN else state.to
    return "error", f"Error: {who} ended as {result.state} ({result.reason}). {result.detail}".strip()
