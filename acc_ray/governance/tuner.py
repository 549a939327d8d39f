"""The tuner: simultaneous perturbation. It tries all knobs a step one way, then the other, and leans to the better."""

import random
from collections.abc import Mapping
from dataclasses import dataclass, field

from acc_ray.core.task import TaskState

STEPS = {"memory_top_k": 1, "recall_tokens": 100, "max_repairs": 1, "max_repeats": 1}
REACH = 6  # steps from the role's own value
GAIN, SETTLES_OVER = 8.0, 25  # steps for a unit of reward, halved after so many pairs of windows
DRIFT_LIMIT = 0.8


def reward(task: TaskState, budget_tokens: int) -> float:
    """A person's or a reviewer's verdict outranks how the task ended. Tokens break ties."""
    is_good = task.outcome.good if task.outcome else task.state == "completed"
    was_refused = any(state.status in ("denied", "rejected") for state in task.calls())
    return is_good - 0.5 * was_refused - 0.1 * min(task.usage.total_tokens / budget_tokens, 1)


@dataclass
class Tuner:
    centre: dict[str, float]
    bounds: Mapping[str, tuple[float, float]]
    dice: random.Random = field(default_factory=random.Random)
    pairs: int = 0
    signs: dict[str, int] = field(default_factory=dict)
    first: float | None = None  # the reward of this pair's first window

    def next_values(self, mean_reward: float) -> dict[str, int]:
        """Given the reward under the values that it gave last. The very first window only begins the search."""
        if self.signs and self.first is None:
            self.first = mean_reward
            return self.values(-1)
        if self.first is not None:
            lean = GAIN / (1 + self.pairs / SETTLES_OVER) * (self.first - mean_reward) / 2
            for name, sign in self.signs.items():
                self.centre[name] = self._within(name, self.centre[name] + STEPS[name] * sign * min(max(lean, -1), 1))
            self.pairs += 1
        self.signs, self.first = {name: self.dice.choice((-1, 1)) for name in self.centre}, None
        return self.values(+1)

    def values(self, side: int = 0) -> dict[str, int]:
        near = {
            name: round(value / STEPS[name]) + side * self.signs.get(name, 0) for name, value in self.centre.items()
        }
        return {name: int(self._within(name, steps * STEPS[name])) for name, steps in near.items()}

    def _within(self, name: str, value: float) -> float:
        least, most = self.bounds[name]
        return min(max(value, least), most)
