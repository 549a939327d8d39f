"""The values that events carry. Their JSON is part of the same stored format."""

from typing import Literal, get_args

import msgspec
from msgspec import Struct

from acc_ray.core.values import Json, JsonObject

Verdict = Literal["allow", "ask", "deny"]
Ending = Literal["completed", "failed", "blocked", "cancelled"]
State = Literal["accepted", "running", "waiting"] | Ending
ENDED = get_args(Ending)
Outcome = Literal["ok", "error", "invalid", "repeated", "planned", "denied", "rejected", "expired"]
DecisionKind = Literal["approval", "in_doubt", "proposal"]
Grade = Literal["GOOD", "PARTIAL", "NEEDS_REVISE", "BAD"]
Answer = Literal["approved", "rejected", "expired", "cancelled", "voided", "retry", "done", "fail"]


class Value(Struct, frozen=True, omit_defaults=True, gc=False):
    pass


class Ruling(Value, frozen=True):
    """What the gate said. With the task's earlier events, the time and control version fix its whole input."""

    verdict: Verdict
    rule_ids: tuple[str, ...]
    at: float
    control: int
    error: str = ""
    upfront: int = 0  # the tokens of the prompt, where they are paid for before the call


class Usage(Value, frozen=True):
    input_tokens: int = 0
    output_tokens: int = 0
    steps: int = 0
    seconds: float = 0
    cache_read_tokens: int = 0  # these two are part of input_tokens
    cache_write_tokens: int = 0

    @property
    def total_tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(
            self.input_tokens + other.input_tokens,
            self.output_tokens + other.output_tokens,
            self.steps + other.steps,
            self.seconds + other.seconds,
            self.cache_read_tokens + other.cache_read_tokens,
            self.cache_write_tokens + other.cache_write_tokens,
        )

    def __sub__(self, other: "Usage") -> "Usage":
        return self + Usage(*(-amount for amount in msgspec.structs.astuple(other)))


class Share(Value, frozen=True):
    """A part of a budget."""

    steps: int = 0
    tokens: int = 0
    millis: int = 0

    def __add__(self, other: "Share") -> "Share":
        return Share(self.steps + other.steps, self.tokens + other.tokens, self.millis + other.millis)

    def __sub__(self, other: "Share") -> "Share":
        return Share(self.steps - other.steps, self.tokens - other.tokens, self.millis - other.millis)

    def __floordiv__(self, parts: int) -> "Share":
        return Share(self.steps // parts, self.tokens // parts, self.millis // parts)

    def at_most(self, other: "Share") -> "Share":
        return Share(min(self.steps, other.steps), min(self.tokens, other.tokens), min(self.millis, other.millis))

    def at_least(self, other: "Share") -> "Share":
        return self + other - self.at_most(other)

    @property
    def is_spent(self) -> bool:
        return min(self.steps, self.tokens, self.millis) <= 0


class Lineage(Value, frozen=True):
    """Where a child task comes from."""

    parent: str  # empty for a task that a peer asked for
    path: tuple[str, ...]  # the roles that handed the work on, from the first
    hops: int | None = None  # how many more times it may be
    share: Share | None = None
    taint: tuple[str, ...] = ()
    attempt: int = 0  # that peer's
    asked_at: float = 0  # when that peer took the work in, by our clock


class Standing(Value, frozen=True):
    """When a schedule or an objective runs."""

    kind: Literal["schedule", "objective"]
    name: str
    cron: str = ""
    timezone: str = "UTC"
    every: float = 0  # seconds between one run's end and the next
    budget: Share | None = None


class Card(Value, frozen=True):
    """A collective, as its peers know it."""

    name: str
    key: str  # signs its envelopes
    box: str  # seals those that are for it


class Call(Value, frozen=True):
    id: str  # ours, unique in the task
    ref: str  # the model's own, which it expects back
    tool: str
    args: JsonObject  # coerced by the tool's schema
    problem: str = ""  # why it cannot run
    routes: bool = False  # it hands the whole task on, and its result is the answer


class Frame(Value, frozen=True):
    """What a caller who keeps its own conversation sends along with an input."""

    instructions: str = ""
    history: tuple[tuple[str, str], ...] = ()  # what was asked, and what was answered
    output: JsonObject | None = None  # a schema that the answer must fit, as well as the role's own


class Check(Value, frozen=True):
    """What makes a task part of an evaluation."""

    name: str
    run: str  # empty on a schedule
    expects: JsonObject
    side: str = ""  # of a comparison, in which the next two stand in for the role's own
    system: str | None = None
    models: tuple[JsonObject, ...] = ()
    total: int = 0  # of its run's tasks


class Request(Value, frozen=True):
    """What a caller asks for. The same id always stands for the same request."""

    role: str
    input: Json
    principal: str = ""
    mode: str | None = None
    untrusted: bool = False
    require: tuple[str, ...] = ()
    session: str | None = None
    batch: str | None = None
    images: tuple[str, ...] = ()  # artifacts
    plan: JsonObject | None = None  # its role's agent conducts the steps, and calls no model
    standing: Standing | None = None  # the rest of the request is then that of each run
    step: str = ""  # of a plan. The next three are that step's.
    reviewer: str | None = None
    max_iterations: int | None = None
    timeout: float | None = None
    wait_for_peer: bool = False
    expires_in: float | None = None  # for a peer's role: seconds in the outbox
    patience: float | None = None  # and seconds from the peer's acceptance until its parent gives up
    frame: Frame | None = None
    folder: str = ""  # that the steps of an outside scheduler's run share
    genomes: tuple[int, ...] | None = None  # of a repair or a trial: it is shown these entries, and no others
    check: Check | None = None

    @property
    def is_trial(self) -> bool:
        """Its outcome says nothing of the agent, or of the role as it stands."""
        return self.genomes is not None or self.check is not None

    @property
    def output(self) -> JsonObject | None:
        return self.frame.output if self.frame else None

    @property
    def said(self) -> Json:
        """All of the caller's words, the input first."""
        return [self.input, msgspec.to_builtins(self.frame)] if self.frame else self.input


class SavedFile(Value, frozen=True):
    """A file of a workspace, as it was before a change."""

    workspace: str
    path: str
    artifact: str | None = None  # None: there was no such file
    size: int = 0
    mode: int = 0


class Hit(Value, frozen=True):
    """A memory that a task was shown. Its text is not copied, so that it can be erased in one place."""

    id: int
    kind: str
    score: float


class Finding(Value, frozen=True):
    """What a monitor of the kernel saw an agent's pod do."""

    source: str
    hook: str  # execve, openat or connect
    target: str  # a program, a path or an address
    rule: str = ""  # that it breaks
