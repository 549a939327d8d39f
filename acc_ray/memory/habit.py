"""One role's reflex over time: its examples, its audits, and what is withdrawn when they disagree."""

import random
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from acc_ray.core import events as ev
from acc_ray.core.memories import Findings
from acc_ray.memory.embedders import Vectors
from acc_ray.memory.reflex import LEAST_EXAMPLES, Example, Reflex

MAX_EXAMPLES = 4000  # a fit's time grows with their cube
AUDIT_RATE, ALERT_RATE, ALERT_TASKS = 0.03, 0.5, 200
# An answer is audited every time from its first miss, and withdrawn at about the third in a row.
MISS, HIT, WITHDRAW_AT = 3, -2, 8
AUDIT_WINDOW = 200
NEAR_A_VERDICT = 0.9
VectorsOf = Callable[[list[int]], dict[int, Vectors]]


@dataclass
class Habit:
    role: str
    behaviour: str  # the digest of what the role tells its model
    target: float
    since: int = 0  # older answers of the model count for nothing
    stale: dict[str, int] = field(default_factory=dict)  # the same, for single answers
    examples: dict[int, Example] = field(default_factory=dict)
    verdicts: dict[int, Example] = field(default_factory=dict)  # people's, by input. An empty answer: it was wrong.
    reflex: Reflex | None = None
    news: int = 0  # examples since the last fit
    is_urgent: bool = False
    is_signed: bool = False  # the journal says that a reflex stands
    unsigned: str = ""  # why the journal's record of this habit is out of date
    _judged: tuple[list[str], Vectors] | None = None
    _barred: set[str] = field(default_factory=set)
    _suspicion: Counter[str] = field(default_factory=Counter)
    _suspect_since: dict[str, int] = field(default_factory=dict)
    _audits: deque[tuple[int, str, bool]] = field(default_factory=lambda: deque(maxlen=AUDIT_WINDOW))
    _alert: int = 0
    _random: random.Random = field(default_factory=random.Random)

    def add(self, example: Example) -> None:
        self.examples[example.id] = example
        self.news += 1
        if example.by_person:
            self.verdicts[example.said], self.is_urgent, self._judged = example, True, None
        if len(self.examples) > 2 * MAX_EXAMPLES:
            self.examples = {each.id: each for each in self.usable()}

    def forget(self, ids: set[int]) -> None:
        self.verdicts = {said: verdict for said, verdict in self.verdicts.items() if verdict.id not in ids}
        if ids & self.examples.keys():
            self.examples = {id: example for id, example in self.examples.items() if id not in ids}
            self.reflex, self._judged, self.is_urgent, self.unsigned = None, None, True, "examples were forgotten"

    def usable(self) -> list[Example]:
        """The newest, with a person's answer in place of the model's wherever the input is the same."""
        found = []
        for example in self.examples.values():
            if verdict := self.verdicts.get(example.said):
                found += [example._replace(answer=verdict.answer, by_person=True)] if verdict.answer else []
            elif example.id >= max(self.since, self.stale.get(example.answer, 0)):
                found.append(example)
        return sorted(found, key=lambda example: (example.by_person, example.id))[-MAX_EXAMPLES:]

    @property
    def is_due(self) -> bool:
        count = min(len(self.examples), MAX_EXAMPLES)
        return self.is_urgent or (count >= LEAST_EXAMPLES and self.news >= max(20, count // 20))

    def begin_fit(self) -> tuple[int, dict[str, int]]:
        self.news, self.is_urgent = 0, False
        return self.since, dict(self.stale)

    def end_fit(self, reflex: Reflex | None, began: tuple[int, dict[str, int]], used: list[Example]) -> None:
        """A fit that began before a withdrawal, or before one of its examples was forgotten, is of no use."""
        if began != (self.since, self.stale) or any(example.id not in self.examples for example in used):
            self.is_urgent = True
        elif reflex or self.reflex or self.is_signed:
            self.reflex, self._barred = reflex, set()
            self.unsigned = "calibrated" if reflex else "its examples no longer reach the aim"

    def consult(self, said: int, vector: Vectors, vectors_of: VectorsOf) -> Findings:
        if self.reflex is None:
            return Findings()
        if verdict := self.verdicts.get(said):
            return Findings(reflex=verdict.answer or None, margin=max(self.reflex.threshold, 1))
        guess = self.reflex.guess(vector)
        if guess is None or guess[0] in self._barred or self._contradicts_a_person(guess[0], vector, vectors_of):
            return Findings()
        self._alert -= 1
        rate = 1 if guess[0] in self._suspicion else ALERT_RATE if self._alert > 0 else AUDIT_RATE
        return Findings(reflex=guess[0], margin=guess[1], audit_rate=rate if self._random.random() < rate else 0)

    def audited(self, id: int, guess: str, agreed: bool, is_sample: bool) -> None:
        """By the model, or by a person."""
        if self.reflex is None or guess in self._barred or id < max(self.since, self.stale.get(guess, 0)):
            return
        self._suspicion[guess] += HIT if agreed else MISS
        self._suspect_since.setdefault(guess, id)
        if is_sample:
            self._audits.append((id, guess, agreed))
        misses, expected = sum(not agreed for _, _, agreed in self._audits), len(self._audits) * (1 - self.target)
        if misses > expected + 4 * expected**0.5 + 2:
            self.since, self.reflex = self._audits[0][0], None
            self._withdrawn(f"withdrawn: {misses} of the last {len(self._audits)} audits disagreed")
            self._audits.clear()
        elif self._suspicion[guess] >= WITHDRAW_AT:
            self.stale[guess] = self._suspect_since[guess]
            self._barred.add(guess)
            self._audits = deque((audit for audit in self._audits if audit[1] != guess), AUDIT_WINDOW)
            self._withdrawn(f"withdrawn for {guess}: audits disagreed")
        elif self._suspicion[guess] > 0:
            return
        del self._suspicion[guess], self._suspect_since[guess]

    def record(self) -> ev.ReflexSigned:
        reflex = self.reflex
        threshold, agreement, coverage = (
            (reflex.threshold, reflex.agreement, reflex.coverage) if reflex else (None, 0, 0)
        )
        figures = (agreement, coverage, len(reflex.points) if reflex else 0)
        return ev.ReflexSigned(
            self.role, self.behaviour, self.unsigned, threshold, *figures, self.since, {**self.stale}
        )

    def _withdrawn(self, why: str) -> None:
        self.unsigned, self.is_urgent, self._alert = why, True, ALERT_TASKS

    def _contradicts_a_person(self, guess: str, vector: Vectors, vectors_of: VectorsOf) -> bool:
        if not self.verdicts:
            return False
        if self._judged is None:
            answer_of = {verdict.key: verdict.answer for verdict in [*self.verdicts.values()][-MAX_EXAMPLES:]}
            if not (known := vectors_of([*answer_of])):
                return False
            self._judged = [answer_of[key] for key in known], np.stack([*known.values()])
        answers, points = self._judged
        nearest = int((cosines := points @ vector).argmax())
        return bool(cosines[nearest] >= NEAR_A_VERDICT) and answers[nearest] != guess
