"""The tools that reach the rest of the collective: handing work on, and proposing changes."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, Literal

from acc_ray.core.errors import suggest
from acc_ray.core.plans import Plan
from acc_ray.core.roles import INFUSE, RUN_PLAN, SPAWN, UPDATE, Code, ToolSpec, ask_tool
from acc_ray.core.values import JsonObject, checked_input, digest_of
from acc_ray.tools.tool import AnyTool, Context, Tool

Amend = Callable[[str, str, JsonObject], Awaitable[str]]  # a task's id, the tool and its arguments
MAX_PLANNED_STEPS = 100
PURPOSE_CHARS = 300


def ask_spec(role: str, purpose: str) -> ToolSpec:
    return ToolSpec(
        ask_tool(role),
        effect="read",  # whatever the child does passes the gate there
        description=f"Give a task to {role}, who sees nothing else of yours. Its job: {purpose[:PURPOSE_CHARS]}",
        parameters=_object({"task": {"type": "string"}}, "task"),
        code=Code(digest_of(role)),
        to=(role,),
    )


def plan_spec(roles: Sequence[str]) -> ToolSpec:
    names = {"type": "array", "items": {"type": "string"}}
    fields = {"step_id": {"type": "string"}, "role": {"enum": [*roles]}, "task_description": {"type": "string"}}
    step = _object(fields | {"depends_on": names, "for_each": names}, *fields)
    return ToolSpec(
        RUN_PLAN,
        effect="read",
        description="Run several steps, each by one role. A step gets the results of those in its depends_on, and "
        "with for_each runs once for each item. Steps run side by side where they can.",
        parameters=_object({"steps": {"type": "array", "items": step, "minItems": 1}}, "steps"),
        code=Code(digest_of(roles)),
        to=(*roles,),
    )


def _object(properties: Mapping[str, object], *required: str) -> JsonObject:
    return {"type": "object", "properties": {**properties}, "required": [*required], "additionalProperties": False}


def handover_args(spec: ToolSpec, args: JsonObject) -> JsonObject:
    """As they are recorded. Raises ValueError."""
    if spec.name != RUN_PLAN:
        if args.keys() != {"task"}:
            raise ValueError("it takes one argument, `task`")
        return {"task": checked_input(args["task"])}
    plan = Plan(**args)
    if len(plan.steps) > MAX_PLANNED_STEPS:
        raise ValueError(f"a plan may have {MAX_PLANNED_STEPS} steps")
    for role in (role for step in plan.steps for role in (step.role, step.reviewer or step.role)):
        if role not in (spec.to or ()):
            raise ValueError(f"a step cannot use the role {role!r:.70}. {suggest(role[:64], spec.to or ())}")
    return plan.model_dump(mode="json", exclude_defaults=True)


def proposal_tools(roles: Sequence[str], amend: Amend | None, has_catalogs: bool) -> dict[str, AnyTool]:
    Known: Any = Literal[(*roles,)]

    async def spawn(ctx: Context, role: Known, reason: str = "") -> str:
        """Propose one more agent for a role."""
        assert amend
        return await amend(ctx.task_id, SPAWN, {"role": role, "reason": reason})

    async def update(
        ctx: Context, role: Known, purpose: str | None = None, instructions: str | None = None, reason: str = ""
    ) -> str:
        """Propose a new purpose or new instructions for a role."""
        assert amend
        args = {"role": role, "purpose": purpose, "instructions": instructions, "reason": reason}
        return await amend(ctx.task_id, UPDATE, args)

    async def infuse(ctx: Context, pack: str, reason: str = "") -> str:
        """Propose that a pack of roles be installed. Name it as @scope/name."""
        assert amend
        return await amend(ctx.task_id, INFUSE, {"pack": pack, "reason": reason})

    declared = {"effect": "write", "risk": "high", "idempotent": True}
    tools: dict[str, Any] = {SPAWN: spawn, UPDATE: update} | ({INFUSE: infuse} if has_catalogs else {})
    return {name: Tool(function, name=name, **declared) for name, function in tools.items()}
