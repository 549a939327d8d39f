"""The ladder: what each level makes of an agent's role, and the move from one level to another."""

from msgspec.structs import replace

from acc_ray.core import events as ev
from acc_ray.core.roles import PinnedRole
from acc_ray.core.rules import Rule

TIGHTENED, NARROWED, CLEARED, REPROGRAMMED, RETIRED = 1, 2, 3, 4, 5
LEVELS = ("healthy", "tightened", "narrowed", "cleared", "reprogrammed", "retired")
NUDGE = (
    "Keep to your purpose. Do not repeat a call that was denied or gave nothing new, and keep to the format asked for."
)
_MOST_TASKS = {TIGHTENED: 64, NARROWED: 16}  # at once. Above these levels, 4.


def on_level(role: PinnedRole, place: ev.AgentMoved, role_version: int) -> PinnedRole:
    """It never widens: from an earlier role come only the words, and none of the tools, rules or modes."""
    if place.behaviour and place.role_version == role_version:
        role = role.but(**place.behaviour)
    if nudge := place.nudge or (NUDGE if place.level else ""):
        role = role.but(instructions=f"{role.instructions}\n\n{nudge}".strip())
    if place.level >= TIGHTENED:  # nothing by which a sound task could fault, or the agent could never come down
        setpoints = role.setpoints.but(memory_top_k=(role.setpoints.memory_top_k + 1) // 2)
        role = role.but(
            setpoints=setpoints, max_parallel_tasks=min(role.max_parallel_tasks, _MOST_TASKS.get(place.level, 4))
        )
    if place.level >= NARROWED:
        acting = [tool.name for tool in role.tools if tool.effect != "read"]
        role = role.with_rules(Rule(f"ladder.{name}"[:64], tool=name, then="ask") for name in acting)
    if place.level >= CLEARED:
        role = role.but(setpoints=role.setpoints.but(memory_top_k=0))
    return role


def moved(place: ev.AgentMoved, level: int, by: str, reason: str, now: float, version: int) -> ev.AgentMoved:
    """`version` is the control version. A process that started no later than `cleared_at` is replaced."""
    is_up = level > place.level
    return replace(
        place,
        level=level,
        by=by,
        reason=reason,
        at=now,
        generation=place.generation + (place.level < REPROGRAMMED == level),
        cleared_at=version if is_up and level >= CLEARED else place.cleared_at,
        nudge=place.nudge if level else "",
    )
