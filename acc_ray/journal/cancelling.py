"""The writes that cancel tasks."""

from collections.abc import Sequence

from acc_ray.core import events as ev
from acc_ray.journal.commit import Write
from acc_ray.journal.journal import Journal
from acc_ray.journal.schema import TaskRow


def cancellations(journal: Journal, rows: Sequence[TaskRow], by: str) -> list[Write]:
    """For those that need one. Each closes its task's approvals, and is refused if one was answered meanwhile."""
    closed: dict[str, list[ev.Event]] = {row.id: [] for row in rows if row.ended_at is None and not row.cancel}
    for decision in journal.open_decisions() if closed else ():
        if decision.task in closed and decision.type != "in_doubt":
            closed[decision.task].append(ev.DecisionAnswered(decision.id, "cancelled", by))
    return [Write(task_id, [ev.CancelRequested(by), *answers]) for task_id, answers in closed.items()]
