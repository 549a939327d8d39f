"""One budget for a tree of tasks: a parent sets a share aside for each child, and gets back what is left of it."""

from acc_ray.core.events import Share
from acc_ray.core.roles import PinnedRole
from acc_ray.core.task import TaskState, cost

SPENT = "B-tree"
NO_LIMIT = 10**15


def left_of(task: TaskState, role: PinnedRole) -> Share:
    """What a task that calls a model may still spend, itself or through its children."""
    budget, timeout = role.budget, task.request.timeout
    own = Share(budget.steps, budget.tokens, round(min(budget.seconds, timeout or budget.seconds) * 1000))
    return (own.at_most(task.share) if task.share else own) - cost(task.spent)


def share_of(task: TaskState, role: PinnedRole) -> Share | None:
    """In a tree, a call is paid for before it is made, at the root too."""
    return task.share or (left_of(task, role) + cost(task.spent) if role.handed_to or role.reviewer else None)


def pool_of(task: TaskState, limit: Share | None) -> Share | None:
    """The same for a task that only has children. None: they are bound by their roles alone."""
    whole = limit.at_most(task.share) if limit and task.share else limit or task.share
    return whole and whole - cost(task.spent)


def held_by(child: TaskState) -> Share:
    """What a child has spent, and may still spend."""
    return cost(child.usage) + (child.share - cost(child.spent) if child.share and not child.ended else Share())
