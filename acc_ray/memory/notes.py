"""Notes: what several reviewed episodes have in common. They quote people and inputs, so nothing in one is made up."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from acc_ray.core import events as ev
from acc_ray.core.memories import about
from acc_ray.core.task import TaskState
from acc_ray.core.values import as_text
from acc_ray.memory.embedders import Vectors
from acc_ray.memory.entries import clipped, right_answer

ALIKE = 0.6
MAX_CITES, QUOTED = 20, 3
Reviewed = tuple[TaskState, Vectors]


def notes_from(episodes: Sequence[Reviewed]) -> Iterator[ev.NoteSigned]:
    """Of one role and principal, oldest first. Clean and tainted episodes never share a note."""
    by_answer: dict[tuple[bool, str], list[Reviewed]] = defaultdict(list)
    for task, vector in {about(task.request.input): (task, vector) for task, vector in episodes}.values():
        by_answer[bool(task.taint), "".join(map(as_text, right_answer(task)))].append((task, vector))
    commented: dict[bool, list[Reviewed]] = defaultdict(list)
    for (is_tainted, answer), same in by_answer.items():
        for group in _groups(same):
            if answer and len(group) > 1:
                yield _note([task for task, _ in group], answer)
            else:
                commented[is_tainted] += [each for each in group if each[0].outcome and each[0].outcome.comment]
    for rest in commented.values():
        yield from (_note([task for task, _ in group], "") for group in _groups(rest) if len(group) > 1)


def _groups(episodes: list[Reviewed]) -> Iterator[list[Reviewed]]:
    """Each is the oldest that is left, with those that are like it."""
    while episodes:
        is_alike = np.stack([vector for _, vector in episodes]) @ episodes[0][1] >= ALIKE
        is_alike[0] = True
        yield [each for each, alike in zip(episodes, is_alike, strict=True) if alike][:MAX_CITES]
        episodes = [each for each, alike in zip(episodes, is_alike, strict=True) if not alike]


def _note(tasks: list[TaskState], answer: str) -> ev.NoteSigned:
    inputs = [clipped(task.request.input, 160) for task in tasks[:QUOTED]]
    comments = [*dict.fromkeys(clipped(t.outcome.comment, 200) for t in tasks if t.outcome and t.outcome.comment)]
    judges = (
        "People"
        if all(task.feedback for task in tasks)
        else "Reviewers"
        if any(task.reviews for task in tasks)
        else "Peers"
    )
    lines = [f"For inputs like: {' | '.join(inputs)}"]
    lines += [f"{judges} gave or confirmed the answer: {clipped(answer)}"] if answer else []
    lines += [f"{judges} said: {' | '.join(comments[-QUOTED:])}"] if comments else []
    taint = tuple(dict.fromkeys(source for task in tasks for source in task.taint))
    request = tasks[0].request
    cites = tuple(task.id for task in tasks)
    return ev.NoteSigned(request.role, request.principal, "\n".join(lines), " ".join(inputs), cites, taint)
