"""Drift: a CUSUM on how far answers lie from a frozen baseline, in the ranks of the baseline's own distances."""

from collections import defaultdict, deque
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from acc_ray.memory.embedders import Vectors

BASELINE, NEIGHBOURS = 200, 3
SLACK, ALARM = 0.8, 7.0  # in standard deviations. No single answer counts for more than 2 of the 7.
TRIFLE = 0.25  # of cosine distance
ASKED_ANEW = ALARM / 4
_normal = NormalDist().inv_cdf


class Baseline:
    def __init__(self, vectors: Vectors) -> None:
        self._vectors, alike = vectors, vectors @ vectors.T
        np.fill_diagonal(alike, -1)
        self._distances = np.sort(_distance(alike))

    def novelty(self, vector: Vectors) -> tuple[float, float]:
        """A figure that is standard normal for text like the baseline's, and its distance."""
        distance, known = _distance(self._vectors @ vector), self._distances
        rank = (np.searchsorted(known, distance, "left") + np.searchsorted(known, distance, "right")) / 2
        return _normal((float(rank) + 0.5) / (len(known) + 1)), float(distance)


def _distance(alike: Vectors) -> Vectors:
    return np.round(1 - np.sort(alike)[..., -NEIGHBOURS:].mean(axis=-1), 4)  # type: ignore[no-any-return]


@dataclass
class _Sum:
    value: float = 0

    def add(self, novelty: float) -> None:
        self.value = min(max(self.value + novelty - SLACK, 0), 1.5 * ALARM)


class Drift:
    """Of one role. While its inputs are new too, users have changed the subject, and no agent is blamed."""

    def __init__(self) -> None:
        self._baselines: tuple[Baseline, Baseline] | None = None
        self._next: deque[tuple[Vectors, Vectors]] = deque()  # for the baseline to come
        self._inputs = _Sum()
        self._outputs: dict[str, _Sum] = defaultdict(_Sum)

    @property
    def has_baseline(self) -> bool:
        return self._baselines is not None

    def see(self, agent: str, input: Vectors, output: Vectors) -> None:
        if self._baselines:
            (asked, by_input), (answered, by_output) = map(Baseline.novelty, self._baselines, (input, output))
            # Where texts follow a template, a new date or id outranks all of the baseline, and means nothing.
            answered = answered if by_output > TRIFLE else min(answered, 0)
            asked = asked if by_input > min(by_output / 2, TRIFLE) else min(asked, 0)
            self._inputs.add(asked)
            if self._inputs.value < ASKED_ANEW and asked < 2 * SLACK:
                self._outputs[agent].add(answered)
            elif self._inputs.value >= ALARM:
                self._outputs[agent].add(0)
            if self._inputs.value == 0:
                self._next.clear()
        self._next.append((input, output))
        if len(self._next) == BASELINE:  # the first, or one for a subject that has come to stay
            inputs, outputs = map(np.array, zip(*self._next, strict=True))
            self._baselines, self._inputs = (Baseline(inputs), Baseline(outputs)), _Sum()
            self._next.clear()

    def score(self, agent: str) -> float:
        """1 at the alarm."""
        return self._outputs[agent].value / ALARM

    def forgive(self, agent: str) -> None:
        self._outputs.pop(agent, None)
