"""A genome's stars, which only outcomes earn."""

from dataclasses import dataclass

from acc_ray.core import events as ev
from acc_ray.core.task import TaskState

SUCCESS = 0.6
HEALS_FROM = 3  # stars
MENDABLE = frozenset(
    ["loop", "invalid_output", "invalid_tool_call", "invented_call", "truncated", "review", "required_tool"]
)
_STARS = ((3, 0.60), (10, 0.70), (25, 0.75), (50, 0.80), (100, 0.85))  # the least encounters and success rate of each


@dataclass
class Standing:
    encounters: int = 0
    successes: int = 0

    def count(self, score: float, weight: int) -> None:
        self.encounters += weight
        self.successes += weight * (score >= SUCCESS)

    @property
    def rate(self) -> float:
        return self.successes / self.encounters if self.encounters > 0 else 0.0

    @property
    def stars(self) -> int:
        return sum(self.encounters >= least and self.rate >= rate for least, rate in _STARS)


def score_of(task: TaskState) -> float | None:
    """What an ended task says of the advice that it had. None: nothing, as when its model was down."""
    if (
        task.ended is None or task.request.check or (task.request.is_trial and not task.parent)
    ):  # a trial is scored by its case
        return None
    if task.healing:
        return 0
    if task.feedback:
        return float(task.feedback.good)
    return 1 if task.state == "completed" else 0 if task.ended.reason in MENDABLE else None


def outcomes_of(task: TaskState, before: float | None = None) -> list[ev.Event]:
    """In place of the score from `before`, if there was one."""
    if not (task.advised and task.advised.hashes) or (score := score_of(task)) is None or score == before:
        return []
    return [ev.GenomesUsed(task.advised.hashes, score, task.id, before)]
