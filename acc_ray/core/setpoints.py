"""Category B by name: a role's setpoints, and its budget as `budget.steps` and so on."""

from collections.abc import Mapping

from acc_ray.core.errors import BadInput, NotFound, suggest
from acc_ray.core.roles import PinnedRole
from acc_ray.core.values import JsonObject

BUDGET = "budget."


def values_of(role: PinnedRole) -> dict[str, float]:
    return {**dict(role.setpoints), **{BUDGET + name: value for name, value in role.budget}}


def with_values(role: PinnedRole, values: Mapping[str, object]) -> PinnedRole:
    """Raises BadInput for a value of the wrong type, or out of its bounds."""
    for name, value in values.items():
        checked_setpoint(role, name)
        if isinstance(value, bool):
            raise BadInput(f"{name} takes a number, not {value}.")
    budget = {name.removeprefix(BUDGET): value for name, value in values.items() if name.startswith(BUDGET)}
    others = {name: value for name, value in values.items() if not name.startswith(BUDGET)}
    return role.but(setpoints=role.setpoints.but(**others), budget=role.budget.but(**budget))


def checked_setpoint(role: PinnedRole, name: str) -> str:
    if name not in (known := values_of(role)):
        raise NotFound(f"There is no setpoint {name!r}. {suggest(str(name), known)}")
    return name


def bounds_of(role: PinnedRole, name: str) -> JsonObject:
    """As a JSON Schema."""
    owner = role.budget if name.startswith(BUDGET) else role.setpoints
    return dict(owner.model_json_schema()["properties"][name.removeprefix(BUDGET)])
