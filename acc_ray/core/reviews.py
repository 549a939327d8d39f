"""The critic loop: what a reviewer is asked, how its verdict is read, and what follows from that."""

import re
from contextlib import suppress
from typing import get_args

from acc_ray.core import events as ev
from acc_ray.core.roles import PinnedRole
from acc_ray.core.task import TaskState
from acc_ray.core.values import Json, as_text, parse_json

REVIEW = "review"  # the reason for a revision, and for the ending of work that never passed
MAX_CRITIQUE_CHARS = 4000
_FENCE = re.compile(r"\A```(?:json)?|```\Z")
_GRADES = "GOOD|PARTIAL|NEEDS[_ ]REVISE|BAD"
_IN_WORDS = re.compile(
    rf"\W*(?:(?i:verdict)\W+)?((?:{_GRADES})\b(?!\?)|(?i:{_GRADES})(?=[*.:!\n]|$))\W*(.*)", re.DOTALL
)


def reviewer_of(task: TaskState, role: PinnedRole) -> str | None:
    return task.request.reviewer or role.reviewer


def iterations_of(task: TaskState, role: PinnedRole) -> int:
    return task.request.max_iterations or (role.max_iterations if reviewer_of(task, role) else 1)


def brief(task: TaskState, answer: Json, has_schema: bool) -> str:
    how = "" if has_schema else " Reply GOOD, NEEDS_REVISE or BAD, then your reasons."
    return f"Task:\n{as_text(task.request.said)}\n\nAnswer:\n{as_text(answer)}\n\nDoes the answer do the task?{how}"


def verdict_in(output: Json, in_words: bool = False) -> tuple[ev.Grade, str] | None:
    """And the critique."""
    if isinstance(output, str) and "verdict" in output:
        with suppress(ValueError):
            output = parse_json(_FENCE.sub("", output.strip()))
    if isinstance(output, str) and in_words and (found := _IN_WORDS.match(output)):
        output = {"verdict": found[1], "critique": found[2]}
    said = str(output.get("verdict")).strip().upper().replace(" ", "_") if isinstance(output, dict) else ""
    grade = next((grade for grade in get_args(ev.Grade) if grade == said), None)
    return grade and (grade, as_text(output.get("critique") or "")[:MAX_CRITIQUE_CHARS])
