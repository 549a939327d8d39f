"""The step that runs tools: gate each call, commit the intents, run them side by side, commit each outcome."""

import asyncio
import logging
import math
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, nullcontext
from itertools import takewhile
from typing import Any

from acc_ray.core import events as ev
from acc_ray.core.budgets import left_of
from acc_ray.core.decisions import Action
from acc_ray.core.errors import OutcomeUnknown, ToolError
from acc_ray.core.roles import RUN_PLAN, ToolSpec
from acc_ray.core.steps import not_run
from acc_ray.core.task import CallState
from acc_ray.governance.gate import PLAN, reasons
from acc_ray.governance.secrets import mask
from acc_ray.journal.commit import Write
from acc_ray.runtime.after_restore import doubt_after_restore, idempotency_key
from acc_ray.runtime.clearance import ask, hold_if_stopped, rule_on
from acc_ray.runtime.desk import Kit
from acc_ray.runtime.ownership import Owned
from acc_ray.tools import checkpoints
from acc_ray.tools.builtin.catalog import is_command
from acc_ray.tools.oversized import finished
from acc_ray.tools.tool import Context

log = logging.getLogger(__name__)


async def run_calls(owned: Owned, kit: Kit, calls: Sequence[CallState]) -> None:
    """A command runs alone, in its place in the reply. It takes its slot before the gate, so a stop holds it."""
    before = [*takewhile(lambda state: not is_command(kit.role.tool_named.get(state.call.tool)), calls)]
    if before:
        return await _run_together(owned, kit, before)
    slots, has_slot = owned.desk.command_slots, False
    with owned.limited(math.inf):
        has_slot = await slots.acquire()
    if has_slot:
        try:
            await _run_together(owned, kit, calls[:1])
        finally:
            slots.release()
    return None


async def _run_together(owned: Owned, kit: Kit, calls: Sequence[CallState]) -> None:
    events: list[ev.TaskEvent] = []
    cleared = []
    for state in calls:
        call = state.call
        try:
            arguments = kit.toolbox.bind(call)
        except ValueError as error:
            events.append(not_run(state, "invalid", f"{error}."))
            continue
        spec = kit.role.tool_named.get(call.tool) or kit.toolbox.tools[call.tool].spec
        action = Action("tool", call.id, call.tool, call.args, spec.digest)
        ruling = await rule_on(kit, owned.task, action)
        if ruling.verdict == "allow" and (
            doubt := doubt_after_restore(owned.desk.journal, kit.control, owned.task, state, spec)
        ):
            events.append(doubt)
        elif ruling.verdict == "allow":
            taint = _source(spec, call) if spec.untrusted_output else None
            to = (kit.role.name if spec.name == RUN_PLAN else spec.to[0]) if spec.to else ""
            events.append(ev.ToolIntended(call.id, spec.effect == "read" or spec.idempotent, ruling, taint, to))
            cleared += [] if to else [(call, spec, arguments)]
        elif ruling.verdict == "ask":
            events += ask(kit, owned.task, action, ruling)
        elif hold := hold_if_stopped(kit, ruling):
            return await owned.commit(hold, ruling.control)
        else:
            events.append(_denied(state, ruling))
    await owned.commit(events, kit.control.version)
    if len(cleared) == 1:
        return await _run(owned, kit, *cleared[0])
    # Each call runs to its own end, even if a sibling's commit is refused.
    for outcome in await asyncio.gather(*(_run(owned, kit, *each) for each in cleared), return_exceptions=True):
        if outcome:
            raise outcome


def _source(spec: ToolSpec, call: ev.Call) -> str:
    """For the person who is later asked to approve what this text may have led to."""
    where = spec.place(call.args).host if spec.destination else spec.is_builtin and call.args.get("path")
    return f"tool:{spec.name} ({where:.100})" if where else f"tool:{spec.name}"


def _denied(state: CallState, ruling: ev.Ruling) -> ev.ToolFinished:
    if ruling.rule_ids == (PLAN,):
        return not_run(state, "planned", f"{reasons(ruling)}. Describe this call as a step of your plan.", ruling)
    return not_run(state, "denied", f"denied by {reasons(ruling)}.", ruling)


async def _run(owned: Owned, kit: Kit, call: ev.Call, spec: ToolSpec, arguments: dict[str, Any]) -> None:
    task, is_read, began = owned.task, spec.effect == "read", time.monotonic()

    def context() -> Context:
        key, workspace = idempotency_key(owned.desk.journal, kit.control, task.id, call.id), kit.toolbox.workspace
        request, root = task.request, workspace.root if workspace else None
        return Context(key, task.id, request.principal, root, kit.role.secrets or (), request.folder)

    # The budget cuts a read short, but not an effect: that would trade a known outcome for doubt.
    allowed = spec.timeout or kit.role.budget.seconds
    if is_read:
        allowed = min(allowed, max(left_of(task, kit.role).millis / 1000, 0) + 0.01)
    outcome: ev.Outcome = "error"
    text = None
    with owned.limited(allowed, effect=not is_read) as limit:
        try:
            async with _checkpointed(owned, kit, call, spec.edits) if spec.edits else nullcontext():
                outcome, text = "ok", await kit.toolbox.tools[call.tool].run(arguments, context, owned.desk.threads)
        except ToolError as error:
            text = f"Error: {error}"
        except OutcomeUnknown as error:
            if is_read:
                text = f"Error: {error}"
            else:
                owned.note(ev.ToolUnsettled(call.id, mask(str(error))[:1000].encode(errors="replace").decode()))
        except (Exception, SystemExit, KeyboardInterrupt, asyncio.CancelledError) as error:
            if limit.expired or owned.desk.halted:
                raise asyncio.CancelledError from None
            log.info("Tool %s raised in task %s", call.tool, task.id, exc_info=True)
            text = f"Error: {type(error).__name__}: {error}"
    if text is None:
        if owned.interrupted or not is_read:
            return  # the intent stays without an outcome, and the step logic takes it from there
        text = f"Error: {call.tool} gave no result within {allowed:.3g} s."
    seconds = round(time.monotonic() - began, 4)
    event, artifacts = finished(call, outcome, text, seconds, kit.role.setpoints.max_result_chars)
    if is_read and not artifacts:  # at worst it is read again, so the model need not wait for the disk
        owned.note(event)
    else:
        await owned.commit([event], artifacts=artifacts)


@asynccontextmanager
async def _checkpointed(owned: Owned, kit: Kit, call: ev.Call, parameter: str) -> AsyncIterator[None]:
    """The edit runs only once the file that it replaces is on disk in the journal."""
    desk, workspace = owned.desk, kit.toolbox.workspace
    assert workspace
    question = owned.task.questions.get(call.id)
    approval = (question.answered.id, question.answered.by) if question and question.answered else ()
    async with workspace.editing():
        file, artifacts = await asyncio.to_thread(checkpoints.save, desk.journal, workspace, str(call.args[parameter]))
        saved = ev.CheckpointSaved(call.id, call.tool, file, *approval)
        await desk.writer.write(Write(owned.task.id, [saved], desk.incarnation, artifacts=artifacts))
        yield
