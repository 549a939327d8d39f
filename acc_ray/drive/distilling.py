"""Genomes from work that went well. They quote the journal, so nothing in one is made up."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import groupby
from typing import NamedTuple

from acc_ray.core.control import Control
from acc_ray.core.task import TaskState
from acc_ray.core.values import JsonObject, as_text, digest_of
from acc_ray.drive.checks import problems_in
from acc_ray.drive.genome import Genome
from acc_ray.drive.holdings import PERSONAL, Holdings, Place, place_of
from acc_ray.drive.placing import Placing
from acc_ray.drive.versions import next_minor
from acc_ray.journal import news
from acc_ray.journal.journal import Journal
from acc_ray.journal.schema import chunks
from acc_ray.memory.entries import clipped, fit_to_embed, right_answer

LOOK_BACK, ENOUGH, QUOTED, MAX_STEPS = 5000, 3, 5, 20


class Way(NamedTuple):
    agent: str
    principal: str
    steps: tuple[tuple[str, str], ...]
    lesson: str


def distil(journal: Journal, control: Control, holdings: Holdings, roles: Sequence[str]) -> Iterator[Placing]:
    """From each role's newest completed tasks. A way counts once it is vouched for, or has recurred."""
    newest = {place_of(each): each for each in holdings.stored.values()}
    for role in map(control.role, roles):
        ways: dict[Way, list[TaskState]] = defaultdict(list)
        endings = news.completions(journal, role.name, 0, journal.head().seq, LOOK_BACK, newest=True)
        agent_of = {ended.task_id: ended.agent for ended in endings}
        for task in (task for ids in chunks([*agent_of]) for task in journal.tasks(ids)):
            if not (task.taint or task.healing or task.request.standing or task.request.is_trial):
                way = Way(agent_of[task.id], task.request.principal, _steps(task), _lesson(task))
                ways[way] += [task] * bool(way.steps or way.lesson)
        for way, tasks in ways.items():
            if len(tasks) >= ENOUGH or any(task.outcome or task.request.plan for task in tasks):
                tasks = sorted(tasks, key=lambda task: not task.feedback)[:QUOTED]
                genome = _genome(role.name, way, tasks, partial(fit_to_embed, role))
                if held := newest.get(at := Place(PERSONAL, way.agent, genome.id)):
                    if at not in holdings.live or held.provenance.get("lineage") or held.hash == genome.hash:
                        continue  # a person removed it, or it has evolved
                    genome = genome.but(version=next_minor(held.manifest["version"]))
                if not problems_in(genome, holdings.hostile):
                    yield Placing(genome, PERSONAL, way.agent, way.principal, tuple(task.id for task in tasks), "scan")


def _steps(task: TaskState) -> tuple[tuple[str, str], ...]:
    """With the names of arguments, and not their values."""
    if task.outcome and not task.outcome.good:
        return ()
    if task.request.plan:
        steps = [(f"ask {s['role']}", clipped(s.get("task_description", ""), 200)) for s in task.request.plan["steps"]]
    else:
        calls = (state.call for state in task.calls() if state.status == "ok")
        steps = [(f"call {call.tool}", f"with {', '.join(sorted(call.args))}" if call.args else "") for call in calls]
    return tuple(step for step, _ in groupby(steps))[:MAX_STEPS]


def _lesson(task: TaskState) -> str:
    return clipped(task.outcome.comment, 600) if task.outcome else ""


def _genome(role: str, way: Way, tasks: Sequence[TaskState], hide: Callable[[str], str]) -> Genome:
    named = re.sub(r"[^A-Za-z0-9]+", "-", " ".join([role, *(name.partition(" ")[2] for name, _ in way.steps[:3])]))
    steps = [{"name": name, "description": hide(text)} for name, text in way.steps]
    checked = (task for task in tasks if task.feedback and len(as_text(task.request.input)) <= 1000)
    cases: list[JsonObject] = [
        {"input": hide(as_text(task.request.input)), "output": answer}
        for task in checked
        for answer in right_answer(task)
        if hide(as_text(answer)) == as_text(answer)
    ]
    inputs = [hide(clipped(task.request.input, 160)) for task in tasks if task.request.input is not None]
    return Genome.of(
        f"{named[:60].strip('-').lower()}-{digest_of(way[1:])[:8]}",
        hide(way.lesson),
        about=[*dict.fromkeys(inputs or [step["description"] for step in steps])],
        framework={"steps": steps} if steps else {},
        evaluations={"cases": cases} if cases else {},
        authors=[{"type": "agent", "id": way.agent}],
    )
