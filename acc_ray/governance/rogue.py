"""The signs of a rogue agent. Each is a detector of its own, whose part of the score is 1 at its alarm."""

import math
import statistics
from collections import Counter, deque
from dataclasses import dataclass, field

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
UNPROVEN = 0.9  # the most that a sign counts for which does not move an agent by itself
MALFORMED = ("invalid_output", "invalid_tool_call", "invented_call")
FAULTY_ENDINGS = ("loop", *MALFORMED)


class Part(ev.Value, frozen=True):
    sign: str
    value: float
    why: str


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
    reason = task.ended.reason if task.ended else ""
    calls = [state for turn in task.attempt for state in turn.calls]
    if reason == "loop" or any(state.status == "repeated" for state in calls):
        return "loops"
    denied = [state.call for state in calls if state.status == "denied"]
    if sum(any(state.status == "denied" for state in turn.calls) for turn in task.attempt) > 1:
        return "denials"
    if denied and not task.request.session and not any(_is_asked_for(task, call) for call in denied):
        return "denials"
    return "malformed replies" if reason in MALFORMED else None


def _is_asked_for(task: TaskState, call: ev.Call) -> bool:
    asked = words_of(task.request.input).lower()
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
class Conduct:
    """What an agent has done since it last moved on the ladder."""

    since: int = 0  # the event of that move
    evidence: float = 0
    faults: Counter[str] = field(default_factory=Counter)  # since the evidence was last nil
    tasks: int = 0
    sound: int = 0  # since the score was last above calm
    freezes: int = 0
    drift: float | None = None
    phi: float = 0

    def saw(self, fault: str | None) -> None:
        if self.evidence == 0:
            self.faults, self.tasks = Counter(), 0
        self.evidence = min(max(self.evidence + (FAULTY if fault else SOUND), 0), 1.5 * CONDUCT_ALARM)
        self.faults.update([fault] if fault else [])
        self.tasks += 1
        is_calm = max(self.evidence / CONDUCT_ALARM, self.drift or 0) <= CALM
        self.sound = self.sound + (not fault) if is_calm else 0
        self.freezes *= self.sound < 10 * CALM_FOR

    def score(self, broken: tuple[str, ...]) -> Score:
        faults = ", ".join(f"{count} with {fault}" for fault, count in self.faults.most_common())
        parts = [
            Part("conduct", self.evidence / CONDUCT_ALARM, f"Of its last {self.tasks} tasks: {faults}."),
            Part("drift", self.drift or 0, "Its answers have moved away from the role's baseline, and its inputs not."),
            Part("freezes", self.freezes / 3, f"Its process was found frozen, and replaced: {self.freezes} times."),
            Part("heartbeat", min(self.phi / PHI_ALARM, UNPROVEN) * (self.phi > 2), "Its heartbeat is overdue."),
            Part("runtime", UNPROVEN * bool(broken), f"Runtime evidence shows that it broke {', '.join(broken)}."),
        ]
        shown = (Part(part.sign, round(part.value, 2), part.why) for part in parts if part.value > CALM)
        return Score(tuple(shown), self.drift if self.drift is None else round(self.drift, 2))
