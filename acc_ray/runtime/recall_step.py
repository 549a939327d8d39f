"""The step before a task's first model call: recall, or answer by reflex."""

import math
from collections.abc import Sequence

from msgspec.structs import replace

from acc_ray.core import events as ev
from acc_ray.core.history import WHOLE_TURNS
from acc_ray.core.memories import VIA_MEMORY, Findings, Memory, Query, about
from acc_ray.core.prompts import CHARS_PER_TOKEN
from acc_ray.core.roles import PinnedRole
from acc_ray.core.task import TaskState
from acc_ray.runtime.desk import Kit
from acc_ray.runtime.ownership import Owned

MAX_ORIGINS = 8  # of one memory, or the labels would pile up from task to task


async def recall(owned: Owned, kit: Kit, history: Sequence[TaskState], ruling: ev.Ruling) -> None:
    task, role, found = owned.task, kit.role, None
    query = _query(role, task, len(history))
    with owned.limited(math.inf):
        found = await owned.desk.recaller.consult(query)
    if found is None:  # the task was interrupted
        return
    behaviour = role.behaviour if role.reflexes and not task.request.is_trial else ""
    if isinstance(found, str):
        return owned.note(ev.Recalled(unavailable=found, behaviour=behaviour))
    guess = found.reflex if found.reflex and _is_authorised(owned.desk.kit, found) else ""
    if guess and not found.audit_rate:
        owned.note(ev.Recalled(behaviour=behaviour, guess=guess))
        return owned.note(ev.ReflexAnswered(guess, round(found.margin, 3), ruling))
    in_sight = {earlier.id for earlier in history[-WHOLE_TURNS:]}
    memories = [memory for memory in owned.desk.recaller.load(query, found.hits) if memory.source not in in_sight]
    owned.memories = memories = _within_budget(memories[: role.setpoints.memory_top_k], role)
    hits = tuple(ev.Hit(memory.id, memory.kind, memory.score) for memory in memories)
    origins = (label.removeprefix(VIA_MEMORY) for memory in memories for label in memory.taint[:MAX_ORIGINS])
    taint = (VIA_MEMORY + origin for origin in origins)
    return owned.note(
        ev.Recalled(hits, (*dict.fromkeys(taint),), "", behaviour, guess, found.audit_rate if guess else 0)
    )


def recalled_by(owned: Owned, kit: Kit) -> list[Memory]:
    """The journal holds only their ids, so what has been forgotten since is gone from here too."""
    if owned.memories is None:
        hits = [(hit.id, hit.score) for hit in owned.task.recalled.hits] if owned.task.recalled else []
        query = Query(kit.role.name, owned.task.request.principal, "", 0)
        owned.memories = _within_budget(owned.desk.recaller.load(query, hits), kit.role) if hits else []
    return owned.memories


def _query(role: PinnedRole, task: TaskState, earlier_turns: int) -> Query:
    text, k = about(task.request.input), role.setpoints.memory_top_k
    can_act = (
        (task.request.mode or role.mode) != "PLAN"
        and role.mode != "PLAN"
        and any(t.effect != "read" for t in role.tools)
    )
    can_send = role.delegates_here or any(tool.destination for tool in role.tools)
    return Query(
        role.name,
        task.id if task.request.check else task.request.principal,  # so an evaluation recalls no earlier one
        text,
        k and k + min(earlier_turns, k),
        clean_only=not task.taint and (can_act or can_send),  # or taint would creep over all of the role's tasks
        relevant_only=True,
        try_reflex=bool(role.reflexes) and task.may_use_reflex,
    )


def _is_authorised(kit: Kit, found: Findings) -> bool:
    signed = kit.control.reflex_of(kit.role)
    return bool(kit.role.reflexes and signed and signed.threshold is not None and found.margin >= signed.threshold)


def _within_budget(memories: Sequence[Memory], role: PinnedRole) -> list[Memory]:
    room, kept = role.setpoints.recall_tokens * CHARS_PER_TOKEN, list[Memory]()
    for memory in memories:
        if len(memory.text) <= room or not kept:
            kept.append(replace(memory, text=memory.text[:room]))
            room -= len(kept[-1].text)
    return kept
