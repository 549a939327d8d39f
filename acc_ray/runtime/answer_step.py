"""The step that delivers an answer: past the schema, the gate and the reviewer."""

from acc_ray.core import events as ev
from acc_ray.core import reviews, steps
from acc_ray.core.budgets import left_of
from acc_ray.core.decisions import text_action
from acc_ray.core.errors import NotFound
from acc_ray.core.pii import redact_answer
from acc_ray.core.results import Result
from acc_ray.core.task import apply
from acc_ray.core.values import Json
from acc_ray.runtime import children
from acc_ray.runtime.clearance import rule_on, withhold
from acc_ray.runtime.desk import Kit
from acc_ray.runtime.ownership import Owned


async def deliver(owned: Owned, kit: Kit, text: str, warning: str) -> None:
    task, turn, pii = owned.task, owned.task.turns[-1], kit.role.pii
    try:
        value = kit.toolbox.parse_output(
            redact_answer(text, pii.kinds) if turn.calls and pii.output == "redact" else text, task.request.output
        )
    except ValueError as error:
        feedback = f"That answer does not fit the schema: {error}. Reply with the corrected JSON only."
        return await owned.commit([ev.OutputRejected("invalid_output", feedback)])
    action = text_action(kit.role, "output", steps.output_subject(task), value)
    ruling = await rule_on(kit, task, action)
    if ruling.verdict != "allow":
        return await owned.commit(withhold(kit, task, action, ruling), ruling.control)
    if turn.review is None:
        if reviewer := reviews.reviewer_of(task, kit.role):
            return await _review(owned, kit, reviewer, value)
        if task.request.step and (own := reviews.verdict_in(value)):
            return owned.note(ev.Reviewed("", *own))
    if task.recalled and task.recalled.unavailable:
        warning = f"{warning} Done without recall: {task.recalled.unavailable}".strip()
    for missed in [state for state in task.calls() if "/" in state.to and state.status != "ok"][-1:]:
        warning = f"{warning} Done without {missed.to}. {missed.text}".strip()
    source = "reflex" if turn.by_reflex else "delegated" if turn.calls else "model"
    done = ev.TaskEnded("completed", "done", warning, value, ruling=ruling, usage=task.usage, source=source)
    return await owned.commit([done], ruling.control)


async def _review(owned: Owned, kit: Kit, reviewer: str, answer: Json) -> None:
    task, name = owned.task, f"review-{len(owned.task.reviews) + 1}"
    await owned.commit([], kit.control.version)  # the answer first, or a crash could pair the verdict with another
    result: Result | None
    if reviewer in (*task.path, kit.role.name):
        result = children.never_began(name, "A-cycle", "It has already worked on this task.")
    else:
        request = ev.Request(reviewer, reviews.brief(task, answer, _has_schema(owned, reviewer)))
        child = children.handed_on(task, kit.role, name, request, left_of(task, kit.role))
        if (result := await children.outcome_of(owned, child)) is None:
            return
    verdict = reviews.verdict_in(result.output, in_words=True) if result.state == "completed" else None
    events: list[ev.TaskEvent] = [ev.Gathered(result.usage, result.taint), ev.Reviewed(reviewer, *verdict or (None,))]
    if verdict is None:
        why = "Its answer has no verdict." if result.state == "completed" else f"{result.reason}: {result.detail}"
        gathered = apply(task, events[0])
        events += steps.end(gathered, kit.role, "failed", "unreviewed", f"{reviewer} did not review it. {why}")
    await owned.commit(events, owned.desk.kit.control.version)  # a cancel that felled the review wins


def _has_schema(owned: Owned, reviewer: str) -> bool:
    try:
        return owned.desk.role(reviewer).gives_verdicts
    except NotFound:  # its task will say so
        return False
