"""How far a plan has come. It follows from its children's results alone, so a plan stores no state of its own."""

from collections import defaultdict, deque
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from acc_ray.core.plans import INPUT, MAX_TASKS, Plan, Step
from acc_ray.core.results import Result
from acc_ray.core.values import Json, as_text, parse_json


@dataclass
class Stage:
    """A step, as it runs."""

    step: Step
    waits_for: int
    dependants: list["Stage"] = field(default_factory=list)
    items: list[Json] | None = None  # of a fan-out
    outputs: list[Json] = field(default_factory=list)
    done: int = 0
    failure: str = ""
    taint: dict[str, None] = field(default_factory=dict)

    @property
    def is_complete(self) -> bool:
        return not (self.waits_for or self.failure) and self.done == len(self.outputs)

    @property
    def output(self) -> Json:
        return self.outputs[0] if self.items is None else self.outputs


class Work(NamedTuple):
    """One task of a plan."""

    stage: Stage
    position: int

    @property
    def name(self) -> str:
        return self.stage.step.step_id + ("" if self.stage.items is None else f"/{self.position}")


class Progress:
    def __init__(self, plan: Plan, given: Json) -> None:
        self._given, self._count = given, len(plan.steps)
        self.stages = {step.step_id: Stage(step, len(step.parents)) for step in plan.steps}
        self.ready: deque[Work] = deque()
        dependants = defaultdict(list)
        for stage in self.stages.values():
            for parent in stage.step.parents:
                dependants[parent].append(stage)
        for name, stages in dependants.items():
            self.stages[name].dependants = stages
        self._open([stage for stage in self.stages.values() if not stage.waits_for])

    def settle(self, work: Work, result: Result) -> None:
        """With a child that has ended."""
        stage = work.stage
        if result.state != "completed":
            return self.fail(work, f"ended as {result.state} ({result.reason}). {result.detail}")
        stage.outputs[work.position], stage.done = result.output, stage.done + 1
        stage.taint |= dict.fromkeys(result.taint)
        return self._open(self._freed_by(stage) if stage.is_complete else [])

    def fail(self, work: Work, why: str) -> None:
        work.stage.failure = work.stage.failure or f"Step {work.name} {why}".strip()

    def input_of(self, work: Work) -> Json:
        """A value that comes with no words around it is passed on as it is."""
        step, items = work.stage.step, work.stage.items
        parts = {f"Result of {name}": self.stages[name].output for name in step.parents if name != step.source}
        if not step.parents and self._given is not None and step.source != INPUT:
            parts["Input"] = self._given
        if items is not None:
            parts["Item"] = items[work.position]
        if len(parts) == 1 and not step.task_description:
            return parts.popitem()[1]
        is_plain = [*parts] in (["Input"], ["Item"])  # a small model repeats a label that tells it nothing
        sections = (f"{label}:\n" * (not is_plain) + _readable(value) for label, value in parts.items())
        return "\n\n".join(filter(None, [step.task_description, *sections]))

    @property
    def failures(self) -> list[str]:
        return [stage.failure for stage in self.stages.values() if stage.failure]

    @property
    def output(self) -> Json:
        """That of the last step, or of each by its id if there are several that no other depends on."""
        last = {name: stage.output for name, stage in self.stages.items() if not stage.dependants}
        return last if len(last) > 1 else last.popitem()[1]

    def doomed(self) -> set[str]:
        """The steps that will never run, since one that they need has failed."""
        found, stages = set[str](), [stage for stage in self.stages.values() if stage.failure]
        for stage in stages:
            stages += [dependant for dependant in stage.dependants if dependant.step.step_id not in found]
            found.update(dependant.step.step_id for dependant in stage.dependants)
        return found

    def _open(self, stages: list[Stage]) -> None:
        for stage in stages:
            try:
                stage.items = self._items(stage.step)
            except ValueError as error:
                stage.failure = f"Step {stage.step.step_id} cannot fan out: {error}"
                continue
            stage.outputs = [None] * (1 if stage.items is None else len(stage.items))
            self.ready.extend(Work(stage, position) for position in range(len(stage.outputs)))
            if not stage.outputs:
                stages += self._freed_by(stage)

    def _freed_by(self, stage: Stage) -> list[Stage]:
        for dependant in stage.dependants:
            dependant.waits_for -= 1
            dependant.taint |= stage.taint
        return [dependant for dependant in stage.dependants if not dependant.waits_for]

    def _items(self, step: Step) -> list[Json] | None:
        found: Json = step.for_each
        if found is None:
            return None
        if isinstance(found, str):
            source, *fields = found.split(".")
            found = self._given if source == INPUT else self.stages[source].output
            with suppress(ValueError):
                found = parse_json(found) if isinstance(found, str) else found
            for name in fields:
                found = found.get(name) if isinstance(found, dict) else None
            if not isinstance(found, list):
                fix = "Pass one as the plan's input" if source == INPUT else "Give that step's role an output schema"
                raise ValueError(f"{step.for_each} is not a list. {fix}.")
        if self._count + len(found) - 1 > MAX_TASKS:
            raise ValueError(f"a plan may have {MAX_TASKS:,} tasks. Split the work.")
        self._count += len(found) - 1
        return [*found]


def _readable(value: Json) -> str:
    if isinstance(value, list) and value:
        return "\n".join(f"{number}. {as_text(item)}" for number, item in enumerate(value, 1))
    return as_text(value)
