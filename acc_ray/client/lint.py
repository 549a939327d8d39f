"""`acc role lint`: what would keep a role from being signed, and what is likely a mistake."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

from acc_ray.client.setup import default_roles, pin_all, signed_roles, with_packs
from acc_ray.config.project import Project
from acc_ray.core.errors import AccError
from acc_ray.core.roles import PinnedRole, Role
from acc_ray.governance.gate import check_patterns
from acc_ray.governance.measures import unwatched_tools
from acc_ray.governance.wasm import Policy
from acc_ray.journal.home import Home
from acc_ray.tools.code import PortableCode


@dataclass(frozen=True)
class Remark:
    role: str
    level: Literal["error", "warning"]
    text: str


def pin_each(project: Project, home: Home, names: Sequence[str], policy: Policy) -> dict[str, PinnedRole | AccError]:
    """With the roles that they name. One role's fault hides no other's."""
    found: dict[str, PinnedRole | AccError] = {}
    declared: list[Role] = []
    for name in names:
        try:
            declared.append(project.role(name))
        except AccError as error:
            found[name] = error
    with suppress(AccError):  # the role that names it is then found broken
        declared += project.named_by(declared, signed_roles(home))
    for role in declared:
        try:
            supply = project.supply()
            whole = with_packs(
                home, [project.completed(role)], supply, project.settings.required_packages * bool(role.pack)
            )[0]
            pinned = pin_all(home, whole, project.model(), PortableCode(), project, declared, bool(supply.catalogs))[0]
            check_patterns(policy, pinned)
            found[role.name] = pinned
        except AccError as error:
            found[role.name] = error
    return found


def lint_roles(names: Sequence[str]) -> list[Remark]:
    project = Project.load()
    home, remarks = project.home(None, None), []
    for name, role in pin_each(project, home, names or default_roles(project, home), Policy.load()).items():
        if isinstance(role, AccError):
            remarks.append(Remark(name, "error", str(role)))
        else:
            remarks += [Remark(name, "warning", text) for text in _doubts(role)]
    return remarks + [Remark("", "warning", idle) for idle in [project.without_effect(project.role_names())] if idle]


def _doubts(role: PinnedRole) -> Iterator[str]:
    if not role.purpose:
        yield "It has no purpose, by which work is routed to it."
    if tools := unwatched_tools(role):
        yield f"No rule, risk or mode ever asks a person before: {', '.join(tools)}."
    if bare := [tool.name for tool in role.tools if not tool.description]:
        yield f"The model is given no description of: {', '.join(bare)}."
    if role.tuned and role.mode == "AUTO":
        yield "It is tuned only by tasks that narrow its mode, since the tuner is frozen in AUTO."
