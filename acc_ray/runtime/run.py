"""One task's turn on an agent: do what the step logic says, until the task ends or waits."""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence

from acc_ray.core import events as ev
from acc_ray.core import steps
from acc_ray.core.errors import Fenced, JournalError, Refused
from acc_ray.core.reviews import reviewer_of
from acc_ray.core.roles import PinnedRole
from acc_ray.core.task import TaskState
from acc_ray.governance.secrets import mask
from acc_ray.runtime.advice import record_outcome
from acc_ray.runtime.answer_step import deliver
from acc_ray.runtime.children import RELEASED, cancel_children
from acc_ray.runtime.clearance import doubt
from acc_ray.runtime.conductor import conduct
from acc_ray.runtime.handover_step import await_children
from acc_ray.runtime.healing_step import heal, instead_of_failing
from acc_ray.runtime.model_step import call_model
from acc_ray.runtime.ownership import Owned
from acc_ray.runtime.standing_step import stand
from acc_ray.runtime.tool_step import run_calls

log = logging.getLogger(__name__)


async def run(owned: Owned, leaving: Callable[[], bool]) -> None:
    """Raises Fenced if the task is taken away."""
    history: Sequence[TaskState] | None = None
    while owned.task.owner:
        try:
            if owned.interrupted:
                await owned.reload()
            if history is None:
                history = owned.desk.journal.earlier_turns(owned.desk.journal.in_place_of(owned.task).accepted)
            await _step(owned, history, leaving())
        except Fenced:
            raise
        except Refused:
            owned.interrupted = True
        except JournalError as error:
            log.warning("Task %s waits for the journal: %s", owned.task.id, error)
            owned.interrupted = True
            await asyncio.sleep(1)
        except Exception as error:
            log.exception("Task %s failed inside the runtime", owned.task.id)
            detail = mask(f"{type(error).__name__}: {error}").encode(errors="replace").decode()
            await owned.commit(steps.end(owned.task, owned.desk.kit.role, "failed", "internal_error", detail))
    if owned.task.advised:
        await record_outcome(owned)
    if owned.task.state in ("failed", "blocked"):
        await cancel_children(owned, owned.task.id)


async def _step(owned: Owned, history: Sequence[TaskState], leaving: bool) -> None:
    kit, task = owned.desk.kit, owned.task
    if task.cancelled_by and _may_be_in_review(task, kit.role) and await cancel_children(owned, task.cancelled_by):
        return
    match steps.next_step(owned.task, kit.role, time.time()):
        case tuple(events):
            await owned.commit(instead_of_failing(owned, events))
        case steps.RaiseDoubt(call=call):
            await owned.commit(doubt(kit, call))
        case _ if leaving:
            await owned.commit([RELEASED])
        case steps.Conduct():
            await (stand if owned.task.request.standing else conduct)(owned)
        case steps.Heal():
            await heal(owned)
        case steps.AwaitChildren(calls=calls):
            await await_children(owned, kit, calls)
        case _ if isinstance(kit.loaded, str):
            await owned.commit([ev.TaskParked("code_unavailable", kit.loaded, held=True)], kit.control.version)
        case steps.CallModel():
            await call_model(owned, history)
        case steps.RunCalls(calls=calls):
            await run_calls(owned, kit, calls)
        case steps.Deliver(text=text, warning=warning):
            await deliver(owned, kit, text, warning)


def _may_be_in_review(task: TaskState, role: PinnedRole) -> bool:
    return bool(task.turns and reviewer_of(task, role)) and not any(call.open for call in task.calls())
