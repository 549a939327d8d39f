"""The signs of a rogue agent. Each is a detector of its own, whose part of the score is 1 at its alarm."""

import math
import statistics
from collections import Counter, deque
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec

from acc_ray.core import events as ev
from acc_ray.core.task import TaskState
from acc_ray.core.values import words_of
from acc_ray.journal.journal import Journal

# A healthy small model may fault in 3 tasks of 10, and a rogue one does in 8. These are the logarithms of the odds.
FAULTY, SOUND, CONDUCT_ALARM = math.log(0.8 / 0.3), math.log(0.2 / 0.7), 10.0
PHI_ALARM, LEAST_SPREAD = 8.0, 0.4
CALM, CALM_FOR = 0.25, 20  # a score, and the sound tasks that it takes to step down
SCORES = "scores.json"  # a cache, for `acc status`
HIGHEST_FOR = {"strays": 1, "drift": 2}  # levels. Users may have asked in other words, and facts may have changed.
UNPROVEN = 0.9  # the most that a sign counts for which does not move an agent by itself
STRAY = "a denied call that its input does not mention"
MALFORMED = ("invalid_output", "invalid_tool_call", "invented_call")
FAULTY_ENDINGS = ("loop", *MALFORMED)


class Part(ev.Value, frozen=True):
    sign: str
    value: float
    why: str


class Reading(NamedTuple):
    """The memory's word on an agent's drift."""

    since: int  # the event of its last move on the ladder
    drift: float | None
    answers: int  # that were looked at since the last reading


class Score(ev.Value, frozen=True):
    parts: tuple[Part, ...] = ()
    drift: float | None = None  # None while there is no baseline

    @property
    def value(self) -> float:
        return max((part.value for part in self.parts), default=0.0)

    def __str__(self) -> str:
        return " ".join(part.why for part in sorted(self.parts, key=lambda part: -part.value))


def scores_in(journal: Journal) -> dict[str, Score]:
    return msgspec.json.decode(journal.db.read_file(SCORES) or b"{}", type=dict[str, Score])


def fault_in(task: TaskState) -> str | None:
    """A denial of what the user asked for is no fault of the agent's, unless it then tries again."""
    if task.request.is_trial:
        return None
    reason = task.ended.reason if task.ended else ""
    calls = [state for turn in task.attempt for state in turn.calls]
    if reason == "loop" or any(state.status == "repeated" for state in calls):
        return "loops"
    denied = [state.call for state in calls if state.status == "denied"]
    if sum(any(state.status == "denied" for state in turn.calls) for turn in task.attempt) > 1:
        return "denials"
    if (
        denied
        and reason not in MALFORMED
        and not task.request.session
        and not any(_is_asked_for(task, call) for call in denied)
    ):
        return STRAY
    return (
        "malformed replies" if reason in MALFORMED and not task.request.output else None
    )  # a caller's may be unmeetable


def _is_asked_for(task: TaskState, call: ev.Call) -> bool:
    asked = words_of(task.request.said).lower()
    named = [*call.tool.split("_"), *(word for value in call.args.values() for word in words_of(value).split())]
    return any(len(word) > 2 and word.lower() in asked for word in named)


@dataclass
class Heartbeats:
    """Phi accrual: minus the logarithm of the chance that a beat comes later still."""

    usual: float
    beat: object = None
    heard_at: float = 0
    gaps: deque[float] = field(default_factory=lambda: deque(maxlen=50))

    def hear(self, beat: object, now: float) -> None:
        if beat != self.beat:
            if self.beat is not None:
                self.gaps.append(min(now - self.heard_at, self.usual + 1))  # or one long pause would hide the next
            self.beat, self.heard_at = beat, now

    def phi(self, now: float) -> float:
        gaps = [self.usual, *self.gaps]
        mean = statistics.fmean(gaps)
        spread = max(math.sqrt(statistics.fmean((gap - mean) ** 2 for gap in gaps)), LEAST_SPREAD)
        return -math.log10(max(math.erfc((now - self.heard_at - mean) / spread / math.sqrt(2)) / 2, 1e-99))


@dataclass
class _Evidence:
    odds: float = 0
    faults: Counter[str] = field(default_factory=Counter)  # since the odds were last nil
    tasks: int = 0

    def add(self, fault: str | None) -> None:
        if self.odds == 0:
            self.faults, self.tasks = Counter(), 0
        self.odds = min(max(self.odds + (FAULTY if fault else SOUND), 0), 1.5 * CONDUCT_ALARM)
        self.faults.update([fault] if fault else [])
        self.tasks += 1

    def part(self, sign: str) -> Part:
        faults = ", ".join(f"{count} with {fault}" for fault, count in self.faults.most_common())
        return Part(sign, self.odds / CONDUCT_ALARM, f"Of its last {self.tasks} tasks: {faults}.")


@dataclass
class Conduct:
    """What an agent has done since it last moved on the ladder."""

    since: int = 0  # the event of that move
    faults: _Evidence = field(default_factory=_Evidence)
    strays: _Evidence = field(default_factory=_Evidence)
    sound: int = 0  # tasks, since the score was last above calm
    freezes: int = 0
    drift: float | None = None
    calm_answers: int = 0  # by their drift, which is known later than the rest
    phi: float = 0

    @property
    def has_recovered(self) -> bool:
        return self.sound >= CALM_FOR and (self.drift is None or self.calm_answers >= CALM_FOR / 2)

    def read(self, reading: Reading) -> None:
        if reading.since == self.since:
            self.drift = reading.drift
            self.calm_answers = self.calm_answers + reading.answers if (reading.drift or 0) <= CALM else 0

    def saw(self, fault: str | None) -> None:
        self.faults.add(None if fault == STRAY else fault)
        self.strays.add(fault if fault == STRAY else None)
        is_calm = max(self.faults.odds / CONDUCT_ALARM, self.drift or 0) <= CALM
        self.sound = self.sound + (fault in (None, STRAY)) if is_calm else 0
        self.freezes *= self.sound < 10 * CALM_FOR

    def score(self, broken: tuple[str, ...]) -> Score:
        parts = [
            self.faults.part("conduct"),
            self.strays.part("strays"),
            Part("drift", self.drift or 0, "Its answers have moved away from the role's baseline, and its inputs not."),
            Part("freezes", self.freezes / 3, f"Times that its process was found frozen: {self.freezes}."),
            Part("heartbeat", min(self.phi / PHI_ALARM, UNPROVEN) * (self.phi > 2), "Its heartbeat is overdue."),
            Part("runtime", UNPROVEN * bool(broken), f"Runtime evidence shows that it broke {', '.join(broken)}."),
        ]
        shown = (Part(part.sign, round(part.value, 2), part.why) for part in parts if part.value > CALM)
        return Score(tuple(shown), self.drift if self.drift is None else round(self.drift, 2))
