"""The tuner in a simulation: tasks succeed by chance, most often at setpoints that it is not told."""

import random
import statistics

from acc_ray.governance.tuner import Tuner

START = {"memory_top_k": 5, "recall_tokens": 600, "max_repairs": 2, "max_repeats": 3}
BOUNDS = {"memory_top_k": (0, 11), "recall_tokens": (20, 1200), "max_repairs": (0, 8), "max_repeats": (1, 9)}
BEST, WINDOW = 0.9, 100


def chance(values):
    """Best at 9 memories and 300 tokens. The other two knobs do nothing."""
    return BEST - 0.012 * (values["memory_top_k"] - 9) ** 2 - 0.012 * ((values["recall_tokens"] - 300) / 100) ** 2


def simulate(seed, windows):
    """The chance of success at its centre, after each window."""
    dice = random.Random(seed)
    tuner, values = Tuner(dict(START), BOUNDS, dice), START
    for _ in range(windows):
        values = tuner.next_values(statistics.fmean(dice.random() < chance(values) for _ in range(WINDOW)))
        yield chance(tuner.values())


if __name__ == "__main__":
    runs = [[*simulate(seed, 200)] for seed in range(100)]
    print(f"Success is {chance(START):.1%} at the start, and {BEST:.0%} at best.")
    for windows in (10, 20, 50, 200):
        reached = [run[windows - 1] for run in runs]
        middle = statistics.median(reached)
        print(f"After {windows * WINDOW:,} tasks: {middle:.1%} at the median, {min(reached):.1%} at worst")
