"""A reflex: a classifier over a role's past inputs, which knows from its own history when it is right."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from acc_ray.memory.embedders import Vectors

LEAST_EXAMPLES = 50
SHARPNESS = 2.0  # of the kernel
RIDGE, RIDGE_FOR_PEOPLE = 0.1, 0.02  # how much of an example's answer may be taken for noise
LEAST_MARGIN = 0.1


class Example(NamedTuple):
    id: int
    key: int  # of its vector
    said: int  # of its input, whoever sent it
    answer: str  # JSON
    weight: float  # how many tasks it stands for: an audit is a sample
    by_person: bool


@dataclass(frozen=True)
class Reflex:
    answers: list[str]
    points: Vectors
    coefficients: Vectors
    threshold: float  # of the margin between the two best answers
    familiar: float  # an input must be this near to some example
    agreement: float  # these two are estimates, each example being held out in turn
    coverage: float

    def guess(self, vector: Vectors) -> tuple[str, float] | None:
        """The answer and its margin, if it is sure enough."""
        cosines = self.points @ vector
        scores = np.exp(SHARPNESS * (cosines - 1)) @ self.coefficients
        second, best = np.argsort(scores)[-2:]
        margin = float(scores[best] - scores[second])
        return (self.answers[best], margin) if margin >= self.threshold and cosines.max() >= self.familiar else None


def fit(examples: Sequence[Example], points: Vectors, target: float) -> Reflex | None:
    """Kernel ridge regression, whose error on each held-out example has a closed form. None if it is too weak."""
    answers = sorted({example.answer for example in examples})
    if len(examples) < LEAST_EXAMPLES or not 2 <= len(answers) <= len(examples) // 2:
        return None
    number_of = {answer: number for number, answer in enumerate(answers)}
    labels = np.array([number_of[example.answer] for example in examples])
    wanted, cosines = np.eye(len(answers), dtype=np.float32)[labels], points @ points.T
    kernel = np.exp(SHARPNESS * (cosines - 1))
    kernel[np.diag_indices_from(kernel)] += [RIDGE_FOR_PEOPLE if example.by_person else RIDGE for example in examples]
    inverse = np.linalg.inv(kernel)
    coefficients = inverse @ wanted
    held_out = wanted - coefficients / inverse.diagonal()[:, None]
    top = np.partition(held_out, -2, axis=1)
    np.fill_diagonal(cosines, -1)
    nearest = cosines.max(axis=1)
    familiar = float(np.quantile(nearest, 0.005)) - 0.02
    weights = np.array([example.weight for example in examples])
    if calibrated := _calibrate(top[:, -1] - top[:, -2], held_out.argmax(axis=1) == labels, weights, target):
        threshold, agreement, coverage = calibrated
        return Reflex(answers, points, coefficients, threshold, familiar, agreement, coverage)
    return None


def _calibrate(margins: Vectors, right: Vectors, weights: Vectors, target: float) -> tuple[float, float, float] | None:
    """The lowest margin above which agreement is half a standard error over the target; that agreement; its coverage.

    Within a band of margins an audit counts by the root of its weight. In full, one miss would sway the band; as one
    example, it would be drowned by hard cases, which is what the model is mostly asked.
    """
    order = np.argsort(-margins)
    found, count, mass, agreeing = None, 0, 0.0, 0.0
    for band in np.array_split(order, min(len(order) // 20, 60)):
        count, mass = count + len(band), mass + weights[band].sum()
        agreeing += np.average(right[band], weights=np.sqrt(weights[band])) * weights[band].sum()
        agreement, lowest = agreeing / mass, float(margins[band].min())
        doubt = max((agreement * (1 - agreement) / count) ** 0.5 / 2, 1 / count)
        if count >= LEAST_EXAMPLES and agreement - doubt >= target:
            found = max(lowest, LEAST_MARGIN), float(agreement), float(mass / weights.sum())
        if lowest < LEAST_MARGIN:
            break
    return found
