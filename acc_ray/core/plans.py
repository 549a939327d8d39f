"""Plans, in ACC's format: steps, each for a role, that receive the outputs of those they depend on."""

import re
from collections.abc import Sequence
from datetime import date
from graphlib import CycleError, TopologicalSorter
from typing import Annotated, Any, ClassVar, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from acc_ray.core.display import Displayed, Table
from acc_ray.core.drawing import Node, svg
from acc_ray.core.errors import suggest
from acc_ray.core.roles import ANY_ROLE
from acc_ray.core.spec import NAMES, Spec

MAX_TASKS = 100_000
INPUT = "input"  # as the source of a fan-out


def _checked_id(given: str) -> str:
    if given == INPUT:
        raise ValueError(f"{INPUT!r} stands for the plan's input, and is no step.")
    if not re.fullmatch(r"[\w-]{1,64}", given):
        raise ValueError(f"it takes up to 64 letters, digits, - and _, not {given!r:.70}.")
    return given


_AS_TEXT = BeforeValidator(lambda given: str(given) if type(given) in (int, date) else given)
StepId = Annotated[str, _AS_TEXT, AfterValidator(_checked_id)]


class Step(Spec):
    """`Step("sum-up", role="synthesizer", task_description="...", depends_on=["analyse"])`."""

    unused_keys: ClassVar = frozenset(["enable_prompt_patches", "prompt_patches_writable_to"])

    step_id: StepId
    role: str = ANY_ROLE
    task_description: str = ""
    task_type: str | None = None
    depends_on: Annotated[Sequence[StepId], NAMES] = ()
    for_each: str | Sequence[Any] | None = None  # a list, or where to find one: "input", a step, or "step.field"
    reviewer: str | None = None
    max_iterations: Annotated[int | None, Field(ge=1, le=20)] = None
    timeout_s: Annotated[float | None, Field(gt=0, le=10**7)] = None

    @model_validator(mode="before")
    @classmethod
    def _without_blanks(cls, fields: Any) -> Any:
        return (
            {key: value for key, value in fields.items() if value is not None} if isinstance(fields, dict) else fields
        )

    @model_validator(mode="after")
    def _check_reviewer(self) -> Self:
        if self.reviewer == self.role:
            raise ValueError("a role cannot review its own work. Name another.")
        if "/" in self.role and (self.reviewer or self.timeout_s or self.max_iterations):
            raise ValueError("a peer's role keeps its own reviewer and limits. Leave them out of its step.")
        return self

    @property
    def source(self) -> str | None:
        return self.for_each.partition(".")[0] if isinstance(self.for_each, str) else None

    @property
    def parents(self) -> list[str]:
        return [name for name in dict.fromkeys([*self.depends_on, self.source or INPUT]) if name != INPUT]


class Plan(Spec, Displayed):
    """`Plan([Step(...), ...])`. It is checked as it is made."""

    unused_keys: ClassVar = frozenset(["collective_id"])

    steps: Annotated[Sequence[Step], Field(min_length=1, max_length=MAX_TASKS)]
    plan_id: Annotated[str, _AS_TEXT] = ""
    max_run_tokens: Annotated[int, Field(ge=0, le=10**12)] = 0  # 0: no limit but each role's own

    @model_validator(mode="after")
    def _check_graph(self) -> Self:
        graph: dict[str, list[str]] = {}
        for step in self.steps:
            if step.step_id in graph:
                raise ValueError(f"two steps are called {step.step_id!r}. Rename one.")
            graph[step.step_id] = step.parents
        for name, parents in graph.items():
            if unknown := [parent for parent in parents if parent not in graph]:
                known = [*graph][:50]
                raise ValueError(
                    f"step {name!r} needs {unknown[0]!r:.70}, which is no step. {suggest(unknown[0], known)}"
                )
        try:
            TopologicalSorter(graph).prepare()
        except CycleError as error:
            raise ValueError(f"these steps wait for each other: {' -> '.join(error.args[1][:20])}.") from None
        return self

    @property
    def roles(self) -> set[str]:
        return {name for step in self.steps for name in (step.role, step.reviewer) if name and name != ANY_ROLE}

    def nodes(self) -> list[Node]:
        return [Node(step.step_id, step.role, step.parents, step.for_each is not None) for step in self.steps]

    def tables(self) -> list[Table]:
        rows = [(step.step_id, step.role, ", ".join(step.parents), step.task_description) for step in self.steps]
        return [Table(f"Plan {self.plan_id}".strip(), ("step", "role", "after", "task"), rows[:100])]

    def _repr_html_(self) -> str:
        return svg(self.nodes()) + super()._repr_html_()
