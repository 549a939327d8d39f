"""The journal's events. Their JSON is a stored format: add fields with neutral defaults, and change none."""

from typing import Literal, get_args

import msgspec
from msgspec import Struct

from acc_ray.core.values import Json, JsonObject

Verdict = Literal["allow", "ask", "deny"]
Ending = Literal["completed", "failed", "blocked", "cancelled"]
State = Literal["accepted", "running", "waiting"] | Ending
ENDED = get_args(Ending)
Outcome = Literal["ok", "error", "invalid", "repeated", "planned", "denied", "rejected", "expired"]
DecisionKind = Literal["approval", "in_doubt"]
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


class _Event(Value, frozen=True, tag_field="kind"):
    @property
    def kind(self) -> str:
        return _KINDS[type(self)]


# Control events. Each one raises the control version.


class CollectiveCreated(_Event, frozen=True, tag="collective.created"):
    name: str
    uuid: str
    public_key: str


class KeyRegistered(_Event, frozen=True, tag="key.registered"):
    name: str
    public_key: str


class Configured(_Event, frozen=True, tag="collective.configured"):
    policy: str  # the constitution's SHA-256
    headless: bool = False
    index: JsonObject | None = None  # the memory's store and embedder. None: the defaults.
    rebuilds: int = 0  # of that index
    nats: JsonObject | None = None
    bridge_shut: bool = False


class RoleSigned(_Event, frozen=True, tag="role.signed"):
    name: str
    version: int
    definition: JsonObject
    import_roots: tuple[str, ...]
    signature: bytes
    decision: str = ""  # the approval of the proposal that amended it
    declared: str = ""  # the digest of what was amended. The amendment stands until a start declares something else.


class AgentStarted(_Event, frozen=True, tag="agent.started"):
    agent: str
    incarnation: str


class StopChanged(_Event, frozen=True, tag="stop.changed"):
    stopped: bool
    by: str
    reason: str = ""


class PauseChanged(_Event, frozen=True, tag="pause.changed"):
    task: str  # a schedule or an objective
    paused: bool
    by: str


class PeerInvited(_Event, frozen=True, tag="peer.invited"):
    """The grant, which holds for whichever key is pinned under that name."""

    name: str
    invite: str  # the public half of the invite's secret
    roles: tuple[str, ...]
    rate_per_minute: float
    expires_at: float  # of the invite
    by: str


class PeerPinned(_Event, frozen=True, tag="peer.pinned"):
    card: Card
    invite: str


class PeerJoined(_Event, frozen=True, tag="peer.joined"):
    card: Card
    offers: dict[str, str]  # the purpose of each role
    ticket: bytes
    rules: tuple[JsonObject, ...]
    by: str


class PeerRemoved(_Event, frozen=True, tag="peer.removed"):
    name: str
    by: str


class LinkChanged(_Event, frozen=True, tag="link.changed"):
    name: str  # empty for NATS itself
    way: str  # empty: it is down
    problem: str = ""


class CheckpointRestored(_Event, frozen=True, tag="checkpoint.restored"):
    """It saves what the restore replaces, and so is a checkpoint too."""

    checkpoint: int
    file: SavedFile
    by: str


class CheckpointsPruned(_Event, frozen=True, tag="checkpoints.pruned"):
    checkpoints: tuple[int, ...]
    by: str


class ReflexSigned(_Event, frozen=True, tag="reflex.signed"):
    role: str
    behaviour: str  # the digest of the role's prompt and schema, for which alone it holds
    reason: str
    threshold: float | None  # None: it is withdrawn
    agreement: float
    coverage: float
    examples: int
    since: int  # the model's answers before this event count for nothing
    stale: dict[str, int]  # the same, for single answers
    signature: bytes = b""


class Forgotten(_Event, frozen=True, tag="memory.forgotten"):
    """The tombstone of what was erased."""

    tasks: dict[str, State]
    events: tuple[int, ...]  # the first event of each of those tasks, and the events of other memories
    by: str
    reason: str = ""


# Of no task, and changing nothing.


class EnvelopeRefused(_Event, frozen=True, tag="envelope.refused"):
    peer: str  # as a sender with an invite or a pinned key calls itself
    reason: str
    count: int


# Memories that belong to no task. Unlike control events, they can be erased.


class Remembered(_Event, frozen=True, tag="memory.remembered"):
    role: str
    principal: str | None  # None: shared with all
    text: str
    source: str
    taint: tuple[str, ...] = ()
    place: str = ""  # set for a passage of a document
    is_first: bool = False  # of a document, which then replaces any earlier one of its source
    by_task: str = ""


class NoteSigned(_Event, frozen=True, tag="note.signed"):
    role: str
    principal: str
    text: str
    about: str
    cites: tuple[str, ...]  # tasks
    taint: tuple[str, ...] = ()
    signature: bytes = b""


# Task events.


class TaskAccepted(_Event, frozen=True, tag="task.accepted"):
    request: Request
    owner: str | None = None  # None: queued for any of the role's agents
    taint: tuple[str, ...] = ()
    stream: bool = False
    headless: bool = False
    position: int = 0  # in its batch
    sees_until: int = 0  # the last event of its session that it takes into account
    lineage: Lineage | None = None
    continues: str | None = None  # on a session's first turn: the session that it resumes


class TaskClaimed(_Event, frozen=True, tag="task.claimed"):
    owner: str
    previous: str | None = None


class Recalled(_Event, frozen=True, tag="memory.recalled"):
    hits: tuple[Hit, ...] = ()
    taint: tuple[str, ...] = ()
    unavailable: str = ""  # why the task goes on without recall
    behaviour: str = ""  # of a role with reflexes
    guess: str = ""  # its reflex's answer, as JSON
    audit_rate: float = 0  # if set, the model answers all the same


class ReflexAnswered(_Event, frozen=True, tag="reflex.answered"):
    text: str
    margin: float
    ruling: Ruling


class ModelStreamed(_Event, frozen=True, tag="model.streamed"):
    offset: int  # 0 starts the reply afresh
    text: str


class ModelReplied(_Event, frozen=True, tag="model.replied"):
    text: str
    calls: tuple[Call, ...]
    usage: Usage
    ruling: Ruling
    truncated: bool = False
    fallback: str = ""  # the model that replied, if not the first of the chain


class ModelFailedOver(_Event, frozen=True, tag="model.failed_over"):
    source: str
    target: str
    error: str
    refused: bool = False  # the target is in another zone, and was not called


class ModelInterrupted(_Event, frozen=True, tag="model.interrupted"):
    seconds: float
    ruling: Ruling


class ContextShrunk(_Event, frozen=True, tag="context.shrunk"):
    max_chars: int


class ToolIntended(_Event, frozen=True, tag="tool.intended"):
    call: str
    repeatable: bool
    ruling: Ruling
    taint: str | None = None  # the source label that the tool's output will carry
    to: str = ""  # the role of the child task that the call stands for


class CheckpointSaved(_Event, frozen=True, tag="checkpoint.saved"):
    call: str
    tool: str
    file: SavedFile
    decision: str | None = None  # the approval behind the edit, if it needed one
    approved_by: str | None = None


class ToolUnsettled(_Event, frozen=True, tag="tool.unsettled"):
    """The agent lives, and has no outcome for the call."""

    call: str
    why: str


class ToolFinished(_Event, frozen=True, tag="tool.finished"):
    call: str
    outcome: Outcome
    text: str  # what the model is told
    artifact: str | None = None  # the whole of an oversized result
    seconds: float = 0
    ruling: Ruling | None = None


class Gathered(_Event, frozen=True, tag="task.gathered"):
    """What children that have ended spent and read."""

    usage: Usage
    taint: tuple[str, ...] = ()


class Reviewed(_Event, frozen=True, tag="output.reviewed"):
    reviewer: str  # empty for a step's verdict on itself
    verdict: Grade | None  # None: the reviewer gave none
    critique: str = ""


class Escalated(_Event, frozen=True, tag="task.escalated"):
    """The runtime makes this call in the model's place."""

    call: Call
    why: str = ""


class Forwarded(_Event, frozen=True, tag="task.forwarded"):
    """How a task for a peer's role stands."""

    stage: str
    detail: str
    ruling: Ruling | None = None  # from here on, it may have left
    taint: str = ""


class RunDue(_Event, frozen=True, tag="run.due"):
    """It sums up all earlier runs, so the task can be loaded from the newest one on."""

    number: int
    at: float
    usage: Usage = Usage()
    spent: Usage = Usage()


class OutputRejected(_Event, frozen=True, tag="output.rejected"):
    reason: str
    feedback: str


class DecisionRequested(_Event, frozen=True, tag="decision.requested"):
    id: str
    type: DecisionKind
    subject: str  # a call's id, or the input, or one reply
    tool: str  # or "input", "output"
    args: JsonObject
    pin: str  # the tool's digest
    summary: str
    ruling: Ruling | None = None
    expires_at: float | None = None
    owner_dead: bool | None = None


class DecisionAnswered(_Event, frozen=True, tag="decision.answered"):
    id: str
    answer: Answer
    by: str
    reason: str = ""
    signature: bytes = b""  # the operator's, on every answer that a person gave


class TaskParked(_Event, frozen=True, tag="task.parked"):
    reason: str
    detail: str = ""
    until: float | None = None
    held: bool = False  # wakes at the next control event


class CancelRequested(_Event, frozen=True, tag="task.cancel_requested"):
    by: str


class TaskEnded(_Event, frozen=True, tag="task.ended"):
    state: Ending
    reason: str
    detail: str = ""
    output: Json = None
    partial: bool = False
    ruling: Ruling | None = None
    usage: Usage = Usage()
    source: str = "model"


class FeedbackGiven(_Event, frozen=True, tag="feedback.given"):
    good: bool
    by: str
    corrected: bool = False
    output: Json = None  # the right one, if corrected
    comment: str = ""


class TaskRetried(_Event, frozen=True, tag="task.retried"):
    by: str
    share: Share | None = None  # a new one, from its plan
    tops_up: bool = False  # that share is in addition to what it has spent, and nothing else is renewed
    attempt: int = 0  # of the peer that asks for it


ControlEvent = (
    CollectiveCreated
    | KeyRegistered
    | Configured
    | RoleSigned
    | AgentStarted
    | StopChanged
    | PauseChanged
    | PeerInvited
    | PeerPinned
    | PeerJoined
    | PeerRemoved
    | LinkChanged
    | CheckpointRestored
    | CheckpointsPruned
    | ReflexSigned
    | Forgotten
)
TaskEvent = (
    TaskAccepted
    | TaskClaimed
    | Recalled
    | ReflexAnswered
    | ModelStreamed
    | ModelReplied
    | ModelFailedOver
    | ModelInterrupted
    | ContextShrunk
    | ToolIntended
    | CheckpointSaved
    | ToolUnsettled
    | ToolFinished
    | Gathered
    | Reviewed
    | Escalated
    | Forwarded
    | RunDue
    | OutputRejected
    | DecisionRequested
    | DecisionAnswered
    | TaskParked
    | CancelRequested
    | TaskEnded
    | FeedbackGiven
    | TaskRetried
)
MemoryEvent = Remembered | NoteSigned
Event = ControlEvent | MemoryEvent | EnvelopeRefused | TaskEvent

_KINDS = {event: str(event.__struct_config__.tag) for event in get_args(Event)}
encode_event = msgspec.json.Encoder().encode
decode_event = msgspec.json.Decoder(Event).decode


class Record(Value, frozen=True):
    """An event in its place in the journal. `seq` is the cursor."""

    seq: int
    at: float
    task_id: str | None
    writer: str
    body: Event

    @property
    def kind(self) -> str:
        return self.body.kind
