"""Choosing a role for an input: by task type, then by meaning."""

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING

from acc_ray.core.control import Control
from acc_ray.core.errors import BadInput, ModelError, NoRoleFits, suggest
from acc_ray.core.memories import about
from acc_ray.core.values import Json, checked_name, words_of

if TYPE_CHECKING:
    from acc_ray.memory.embedders import Vectors

LEAST_COSINE = 0.15


class Router:
    """For one control version. The input stays on this machine, since no gate has seen it yet."""

    def __init__(self, control: Control) -> None:
        self.version, self.names = control.version, {*control.roles}
        self._roles = [role for role in map(control.role, control.roles) if role.replicas]
        embedder = control.index.embedder
        self._folder = embedder.model if embedder.backend == "embedded" else None

    def choose(self, input: Json, task_type: str | None) -> str:
        """Raises NoRoleFits."""
        wanted = task_type and checked_name("task type", task_type).casefold()
        typed = [role for role in self._roles if any(name.casefold() == wanted for name in role.task_types)]
        if len(typed) == 1:
            return typed[0].name
        candidates = typed or [role for role in self._roles if not role.gives_verdicts]
        if not candidates:
            raise NoRoleFits("No role has agents that could take this. Start one.")
        closeness = self._closeness(about(words_of(input)))
        best = max(candidates, key=lambda role: closeness[role.name])
        if typed or closeness[best.name] >= LEAST_COSINE:
            return best.name
        known = {name for role in self._roles for name in role.task_types}
        by_type = f" No role has the task type {task_type!r}. {suggest(task_type, known)}" if task_type else ""
        raise NoRoleFits(
            f"No role fits this input. The nearest is {best.name!r}, at {closeness[best.name]:.2f} of the "
            f"{LEAST_COSINE} needed. Name a role, or say more in the roles' purposes.{by_type}"
        )

    def _closeness(self, text: str) -> dict[str, float]:
        cosines = self._descriptions @ self._embed([text])[0]
        return {role.name: float(cosine) for role, cosine in zip(self._roles, cosines, strict=True)}

    @cached_property
    def _descriptions(self) -> "Vectors":
        return self._embed([f"{role.name.replace('_', ' ')}: {role.purpose}" for role in self._roles])

    def _embed(self, texts: Sequence[str]) -> "Vectors":
        from acc_ray.memory.embedders import MiniLm
        from acc_ray.models.embedded.files import embedder_files

        try:
            return MiniLm(str(embedder_files(self._folder, download=True))).embed(texts)
        except ModelError as error:
            raise BadInput(f"Routing by meaning needs the embedder. {error} Or name a role or a task type.") from None
