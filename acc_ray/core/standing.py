"""Schedules and objectives: tasks that wait on a timer, and have one child for each run."""

import re
from datetime import datetime
from zoneinfo import ZoneInfo

from cronsim import CronSim
from msgspec.structs import replace

from acc_ray.core import events as ev
from acc_ray.core.values import Json, as_text

SCHEDULED = "scheduled"  # why such a task waits
EVALUATED = "\nevaluated"  # the batch by which evaluations are listed. None of a user's can have this name.
TRIED = "\ntried"  # and that of the trials of genomes
_SAYS_DONE = re.compile(r"(?:^|[\n.!:])[ *`]*\[DONE\][\s.*`]*\Z")  # as a sentence of its own
_PURSUE = "You have a standing objective:\n{}\n\nTake the next step and report it. End with [DONE] only if it is met."


def is_standing(task_id: str) -> bool:
    return task_id.startswith(("schedule:", "objective:")) and "/" not in task_id


def next_time(standing: ev.Standing, after: float) -> float:
    """Counted from the end of the last run, so however many were missed, one makes up for them."""
    if not standing.cron:
        return after + standing.every
    return next(CronSim(standing.cron, datetime.fromtimestamp(after, ZoneInfo(standing.timezone)))).timestamp()


def run_request(task_id: str, request: ev.Request) -> ev.Request:
    """The runs of an objective are the turns of one session, so each knows what the others did."""
    assert request.standing
    if request.standing.kind == "objective":
        request = replace(request, input=_PURSUE.format(as_text(request.input)), session=task_id)
    return replace(request, standing=None, batch=EVALUATED if request.check else None)


def says_done(output: Json) -> bool:
    return isinstance(output, str) and _SAYS_DONE.search(output[-200:]) is not None
