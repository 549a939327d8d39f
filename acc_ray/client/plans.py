"""Plans, as a person hands them in and watches them."""

import dataclasses
import os
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

from acc_ray.client.channel import Channel, PlanOptions, handling, new_id
from acc_ray.client.task import Task
from acc_ray.config.files import read_mapping
from acc_ray.core import events as ev
from acc_ray.core.display import Table
from acc_ray.core.drawing import Node, lines, svg
from acc_ray.core.errors import BadInput
from acc_ray.core.plans import INPUT, Plan, Step
from acc_ray.core.progress import Progress, Stage
from acc_ray.core.results import Result, result_of
from acc_ray.core.roles import ANY_ROLE
from acc_ray.core.values import Json, checked_input, checked_name, map_text
from acc_ray.runtime.intake import Submission
from acc_ray.telemetry.context import callers_traceparent

PlanSource = Plan | Mapping[str, Any] | str | os.PathLike[str]


def load_plan(given: PlanSource) -> Plan:
    if isinstance(given, Plan):
        return given
    if isinstance(given, Mapping):
        return Plan(**{str(key): value for key, value in given.items()})
    if not isinstance(given, str | os.PathLike):
        raise BadInput(f"A plan is an acc.Plan, a dict or the path of a file, not a {type(given).__name__}.")
    # JSON spells an emoji as two escapes, which YAML leaves apart.
    fields = map_text(
        lambda text: text.encode("utf-16", "surrogatepass").decode("utf-16", "replace"), read_mapping(Path(given))
    )
    try:
        return Plan(**fields)
    except BadInput as error:
        raise BadInput(f"{given}: {error}") from None


def plan_submission(
    channel: Channel, given: PlanSource, input: object, id: str | None, wait: bool, options: PlanOptions
) -> Submission:
    """Raises BadInput, before anything is stored, for all that can be known to go wrong."""
    plan, value = load_plan(given), None if input is None else checked_input(input)
    plan = plan.model_copy(update={"steps": [_cast(channel, step, value) for step in plan.steps]})
    check_inputs(plan, value)
    stored = checked_input(plan.model_dump(mode="json", exclude_defaults=True))
    request = ev.Request(_conductor(channel, plan), value, *handling(**options), plan=stored)
    return Submission(
        new_id() if id is None else checked_name("task's id", id),
        request,
        wait,
        channel.headless,
        trace=callers_traceparent(),
    )


def check_inputs(plan: Plan, value: Json) -> None:
    for step in plan.steps:
        if value is None and step.source == INPUT:
            raise BadInput(f"Step {step.step_id} fans out over the plan's input, and none was given.")
        if value is None and not (step.task_description.strip() or step.parents or step.for_each is not None):
            raise BadInput(f"Step {step.step_id} has nothing to do. Give it a task_description, or the plan an input.")
    if failures := Progress(plan, value).failures:
        raise BadInput(failures[0])


def _conductor(channel: Channel, plan: Plan) -> str:
    for name in chain((step.role for step in plan.steps), channel.journal.control().roles):
        if "/" not in name and channel.role(name).replicas:
            return name
    raise BadInput("A plan needs an agent of this collective to conduct it. Start a role.")


def _cast(channel: Channel, step: Step, value: Json) -> Step:
    try:
        if step.role == ANY_ROLE:
            step = step.but(
                role=channel.chosen_role(ANY_ROLE, step.task_description or value or step.step_id, step.task_type)
            )
        for name in filter(None, (step.role, step.reviewer)):
            if not channel.role(name).replicas:
                raise BadInput(f"role {name!r} has no agents. Raise its replicas.")
    except BadInput as error:
        raise type(error)(f"Step {step.step_id}: {error}") from None
    return step


@dataclass(frozen=True)
class StepStatus:
    role: str
    state: str  # pending, running, waiting, completed, failed or skipped
    done: int
    tasks: int | None  # None until that is known
    output: Json
    detail: str


class PlanRun(Task):
    """A plan's task. Those of its steps have the ids PLAN/STEP, or PLAN/STEP/0 and so on."""

    @property
    def steps(self) -> dict[str, StepStatus]:
        return self._look()[1]

    def picture(self) -> str:
        return "\n".join(lines(self.nodes()))

    def tables(self) -> list[Table]:
        rows = [(name, each.role, each.state, each.detail or each.output) for name, each in self.steps.items()]
        return [*self.peek().tables(), Table("Steps", ("step", "role", "state", "output"), rows[:100])]

    def _repr_html_(self) -> str:
        return svg(self.nodes()) + super()._repr_html_()

    def nodes(self) -> list[Node]:
        plan, found = self._look()
        counts = {name: f"{each.done}/{each.tasks}" for name, each in found.items() if each.tasks not in (None, 1)}
        return [
            dataclasses.replace(node, state=found[node.name].state, note=counts.get(node.name, ""))
            for node in plan.nodes()
        ]

    def _look(self) -> tuple[Plan, dict[str, StepStatus]]:
        journal = self._channel.journal
        task = journal.task(self.id)
        progress = Progress(plan := Plan(**task.request.plan or {}), task.request.input)
        ids = [row.id for row in journal.children(self.id)]
        results, open_ones = {child.id: result_of(child) for child in journal.tasks(ids)}, defaultdict(list)
        while progress.ready:
            work = progress.ready.popleft()
            if (result := results.get(f"{self.id}/{work.name}")) and result.state in ev.ENDED:
                progress.settle(work, result)
            elif result:
                open_ones[work.stage.step.step_id].append(result)
        doomed = progress.doomed()
        return plan, {
            name: _status(stage, open_ones[name], name in doomed or task.ended is not None)
            for name, stage in progress.stages.items()
        }


def _status(stage: Stage, open_ones: list[Result], is_over: bool) -> StepStatus:
    waiting = next((result for result in open_ones if result.state == "waiting"), None)
    if stage.failure or stage.is_complete:
        state = "failed" if stage.failure else "completed"
    elif open_ones:
        state = "waiting" if all(result.state == "waiting" for result in open_ones) else "running"
    else:
        state = ("failed" if stage.done else "skipped") if is_over else "running" if stage.done else "pending"
    count, output = (
        None if stage.waits_for else len(stage.outputs),
        stage.output if stage.done or stage.is_complete else None,
    )
    return StepStatus(
        stage.step.role, state, stage.done, count, output, stage.failure or (waiting.detail if waiting else "")
    )
