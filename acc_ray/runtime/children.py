"""What all parents have in common. A parent waits in its agent while its children work, since that is quicker, and in
the journal while they need a person. A child's ending wakes it there."""

import asyncio
import math
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import TypeVar

from msgspec.structs import replace

from acc_ray.core import events as ev
from acc_ray.core.errors import BadInput, Refused
from acc_ray.core.pii import redact
from acc_ray.core.results import Result, result_of
from acc_ray.core.roles import PinnedRole, narrower
from acc_ray.core.task import TaskState, joined
from acc_ray.core.values import map_text
from acc_ray.journal.cancelling import cancellations
from acc_ray.journal.commit import Write
from acc_ray.runtime.desk import Desk
from acc_ray.runtime.intake import Submission
from acc_ray.runtime.ownership import Owned
from acc_ray.runtime.watcher import CHILD

RELEASED = ev.TaskParked("released", "Its agent stopped. The next one carries on.", until=0)
_T = TypeVar("_T")


def child_of(
    task: TaskState, name: str, request: ev.Request, share: ev.Share | None, taint: Sequence[str] = ()
) -> Submission:
    """Of a task that only passes work through, such as a plan. It inherits principal, mode and taint."""
    own, hops = task.request, task.accepted.lineage.hops if task.accepted.lineage else None
    lineage = ev.Lineage(task.id, task.path, hops, share, joined(task.taint, taint))
    request = replace(request, principal=own.principal, mode=own.mode)
    if own.check and not request.check and "/" not in request.role:  # it is no more real work than its parent
        request = replace(request, check=ev.Check(own.check.name, own.check.run, {}))
    return Submission(f"{task.id}/{name}", request, True, task.accepted.headless, lineage=lineage)


def handed_on(task: TaskState, role: PinnedRole, name: str, request: ev.Request, share: ev.Share) -> Submission:
    """Of a task that its role works on, which is one hop."""
    if role.pii.input == "redact":  # another model reads no more than the role's own
        request = replace(request, input=map_text(lambda text: redact(text, role.pii.kinds), request.input))
    child = child_of(task, name, request, share)
    assert child.lineage
    lineage = replace(child.lineage, path=(*task.path, role.name), hops=task.hops(role.setpoints.max_hops) - 1)
    return replace(child, request=replace(child.request, mode=narrower(role.mode, task.request.mode)), lineage=lineage)


async def see_through(desk: Desk, child: Submission) -> Result:
    """Until it has ended or needs a person, or unless it is waited for, has begun. One that cannot has failed."""
    try:
        if not (role := desk.role(child.request.role)).replicas:
            raise BadInput(role.why_idle)
        if child.request.images and "/" in role.name:
            raise BadInput("Images are not sent to a peer.")
        if child.wait:
            return await desk.dispatcher.run(child, role)
        await desk.dispatcher.submit(child, role)
        return result_of(desk.journal.task(child.task_id))
    except BadInput as error:
        return never_began(child.task_id, "not_started", str(error))


async def rejoin(desk: Desk, child: TaskState) -> Result:
    return result_of(child) if child.ended else await desk.dispatcher.watcher.settled(child.id, patient=False)


async def reopen(desk: Desk, child_id: str, retried: ev.TaskRetried) -> Result:
    with suppress(Refused):  # a person was quicker
        await desk.writer.write(Write(child_id, [retried]))
    return await desk.dispatcher.watcher.settled(child_id, patient=False)


def existing(owned: Owned, ids: Sequence[str]) -> dict[str, TaskState]:
    """A caller may have given an id like a child's to a task of its own."""
    return {child.id: child for child in owned.desk.journal.tasks(ids) if child.parent == owned.task.id}


def never_began(task_id: str, reason: str, detail: str) -> Result:
    return Result(task_id, "failed", reason, detail, None, False, "model", [], [], ev.Usage())


async def linger(owned: Owned, wait: Callable[[], Awaitable[_T]]) -> _T | None:
    """Holds no slot. None if the task was interrupted or released."""
    if not owned.desk.may_linger():
        await owned.commit([RELEASED])
        return None
    found = None
    with owned.desk.lingering(owned.task.id), owned.limited(math.inf):
        found = await wait()
    return found


async def outcome_of(owned: Owned, child: Submission) -> Result | None:
    """Of an only child. None if the parent waits in the journal meanwhile, or was interrupted."""
    begun = existing(owned, [child.task_id]).get(child.task_id)
    result = await linger(owned, lambda: rejoin(owned.desk, begun) if begun else see_through(owned.desk, child))
    if result and result.state not in ev.ENDED:
        await owned.commit([waiting_for(owned.task, [result])])
        return None
    return result


def waiting_for(task: TaskState, children: Sequence[Result]) -> ev.TaskParked:
    named = ", ".join(f"{child.task_id} ({child.role or 'a plan'})" for child in children[:5])
    detail = f"It waits for {named}{f' and {len(children) - 5} more' * (len(children) > 5)}. {children[0].detail}"
    until = min((asked.expires_at for asked in task.pending if asked.expires_at is not None), default=None)
    return ev.TaskParked(task.pending[0].type if task.pending else CHILD, detail.strip(), until)


async def cancel_children(owned: Owned, by: str) -> bool:
    """Whether the parent now waits for some of them to end."""
    journal = owned.desk.journal
    writes = cancellations(journal, journal.below(owned.task.id, only_open=True), by)
    await asyncio.gather(*map(owned.desk.writer.write, writes), return_exceptions=True)  # some may have ended since
    children = [row.id for row in journal.children(owned.task.id, only_open=True)]
    if waited_for := [*map(result_of, journal.tasks(children))] if owned.task.owner else []:
        await owned.commit([waiting_for(owned.task, waited_for)])
    return bool(waited_for)
