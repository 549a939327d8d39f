"""The one way through the gate, for model calls, tool calls and answers alike."""

import secrets
import time
from collections.abc import Awaitable
from typing import Protocol

from acc_ray.core import events as ev
from acc_ray.core.control import Control
from acc_ray.core.decisions import Action, is_approved
from acc_ray.core.roles import PinnedRole
from acc_ray.core.steps import Write, doubt_subject, end
from acc_ray.core.task import CallState, TaskState
from acc_ray.governance.gate import STOP, Gate, gate_input, reasons
from acc_ray.runtime.presence import is_dead

SOURCES_SHOWN = 20


class Warrant(Protocol):
    """A role and its gate, at one control version."""

    @property
    def control(self) -> Control: ...

    @property
    def role(self) -> PinnedRole: ...

    @property
    def gate(self) -> Gate: ...


def rule_on(kit: Warrant, task: TaskState, action: Action, upfront: int = 0) -> Awaitable[ev.Ruling]:
    """An approval counts only if the operator signed it for exactly this action."""
    question = task.questions.get(action.subject)
    approved = question is not None and is_approved(kit.control, action.digest(task.id), question.answered)
    return kit.gate.decide(gate_input(kit.role, action, task, approved, time.time(), upfront))


def ask(kit: Warrant, task: TaskState, action: Action, ruling: ev.Ruling) -> Write:
    what = f"Calling {action.tool}" if action.kind == "tool" else f"The {action.kind}"
    more = f" and {extra} more" if (extra := len(task.taint) - SOURCES_SHOWN) > 0 else ""
    sources = f" Untrusted text came from: {', '.join(task.taint[:SOURCES_SHOWN])}{more}." if task.taint else ""
    asked = ev.DecisionRequested(
        _new_id(),
        "approval",
        action.subject,
        action.tool,
        action.args,
        action.pin,
        f"{what} needs approval under {reasons(ruling)}.{sources}",
        ruling,
        ruling.at + kit.role.setpoints.oversight_timeout_s,
    )
    if task.accepted.headless or (kit.control.settings and kit.control.settings.headless):
        return asked, ev.DecisionAnswered(asked.id, "rejected", "headless-auto", "Nobody is there to approve it.")
    return (asked,)


def hold_if_stopped(kit: Warrant, ruling: ev.Ruling) -> Write:
    if not (kit.control.stop and STOP in ruling.rule_ids):
        return ()
    detail = f"Held by {reasons(ruling)}. {kit.control.stop.by} set it; `acc resume` lifts it."
    return (ev.TaskParked("stopped", detail, held=True),)


def withhold(kit: Warrant, task: TaskState, action: Action, ruling: ev.Ruling) -> Write:
    """What follows when a model call or an answer is not allowed."""
    if ruling.verdict == "ask":
        return ask(kit, task, action, ruling)
    detail = f"The {'answer' if action.kind == 'output' else 'model call'} was denied by {reasons(ruling)}."
    return hold_if_stopped(kit, ruling) or end(task, kit.role, "blocked", ruling.rule_ids[0], detail, ruling)


def doubt(kit: Warrant, state: CallState) -> Write:
    call, dead = state.call, is_dead(state.runner or "")
    whether = "The process that ran it is dead." if dead else "The process that ran it lives, so it may still finish."
    whether = state.text or whether
    summary = f"A call of {call.tool} began and has no recorded outcome: it may have taken effect. {whether}"
    pin = tool.digest if (tool := kit.role.tool_named.get(call.tool)) else ""
    subject = doubt_subject(state)
    return (ev.DecisionRequested(_new_id(), "in_doubt", subject, call.tool, call.args, pin, summary, owner_dead=dead),)


def _new_id() -> str:
    return f"d-{secrets.token_hex(6)}"
