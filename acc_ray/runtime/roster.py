"""The actors that a collective should have, as its roles imply."""

from dataclasses import dataclass
from typing import Literal

from acc_ray.core.control import Control
from acc_ray.core.memories import MEMORY
from acc_ray.core.models import EMBEDDED_MODEL, Model
from acc_ray.core.peers import BRIDGE
from acc_ray.core.values import digest_of

OBSERVER = "observer"


@dataclass(frozen=True)
class Member:
    name: str
    kind: Literal["arbiter", "observer", "agent", "model", "memory", "bridge"]
    model: Model | None = None
    has_files: bool = False  # which only the node of its start is known to have
    resources: tuple[tuple[str, float], ...] = ()


def model_member(model: Model) -> Member:
    """Roles share one copy of the weights, whatever else they set."""
    name = model.model or EMBEDDED_MODEL
    return Member(f"model.{digest_of(name)[:8]}", "model", Model(model=name))


def members_of(control: Control) -> dict[str, Member]:
    members = [Member(OBSERVER, "observer"), *[Member(BRIDGE, "bridge")] * control.needs_bridge]
    for role in map(control.role, control.roles):
        members += [
            Member(id, "agent", None, bool(role.workspace), (*role.resources.items(),)) for id in role.agent_ids
        ]
        members += [Member(MEMORY, "memory")] if role.needs_memory else []
        members += [model_member(model) for model in role.models if model.backend == "embedded"]
    return {member.name: member for member in members}
