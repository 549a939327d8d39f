"""One task's turn on an agent: do what the step logic says, until the task ends or waits."""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence

from acc_ray.core import events as ev
from acc_ray.core import steps
from acc_ray.core.errors import Fenced, JournalError, Refused
from acc_ray.core.task import TaskState
from acc_ray.governance.secrets import mask
from acc_ray.runtime.clearance import doubt, rule_on, text_action, withhold
from acc_ray.runtime.desk import Kit
from acc_ray.runtime.model_step import call_model
from acc_ray.runtime.ownership import Owned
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
                history = _history(owned)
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


async def _step(owned: Owned, history: Sequence[TaskState], leaving: bool) -> None:
    kit = owned.desk.kit
    match steps.next_step(owned.task, kit.role, time.time()):
        case tuple(events):
            await owned.commit(events)
        case steps.RaiseDoubt(call=call):
            await owned.commit(doubt(kit, call))
        case _ if leaving:
            await owned.commit([ev.TaskParked("released", "Its agent stopped. The next one carries on.", until=0)])
        case _ if isinstance(kit.loaded, str):
            await owned.commit([ev.TaskParked("code_unavailable", kit.loaded, held=True)], kit.control.version)
        case steps.CallModel():
            await call_model(owned, history)
        case steps.RunCalls(calls=calls):
            await run_calls(owned, kit, calls)
        case steps.Deliver(text=text, warning=warning):
            await _deliver(owned, kit, text, warning)


async def _deliver(owned: Owned, kit: Kit, text: str, warning: str) -> None:
    task = owned.task
    try:
        value = kit.toolbox.parse_output(text)
    except ValueError as error:
        feedback = f"That answer does not fit the schema: {error}. Reply with the corrected JSON only."
        return await owned.commit([ev.OutputRejected("invalid_output", feedback)])
    action = text_action(kit, "output", steps.output_subject(task), value)
    ruling = await rule_on(kit, task, action)
    if task.recalled and task.recalled.unavailable:
        warning = f"{warning} Done without recall: {task.recalled.unavailable}".strip()
    source = "reflex" if task.turns[-1].by_reflex else "model"
    done = [ev.TaskEnded("completed", "done", warning, value, ruling=ruling, usage=task.usage, source=source)]
    return await owned.commit(
        done if ruling.verdict == "allow" else withhold(kit, task, action, ruling), ruling.control
    )


def _history(owned: Owned) -> Sequence[TaskState]:
    """The session as it stood when this task's taint was taken from it."""
    accepted = owned.task.accepted
    return owned.desk.journal.earlier_turns(accepted.request, accepted.sees_until) if accepted.sees_until else ()
