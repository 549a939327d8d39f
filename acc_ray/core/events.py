"""The journal's events. Their JSON is a stored format: add fields with neutral defaults, and change none."""

from typing import get_args

import msgspec

from acc_ray.core.parts import ENDED as ENDED
from acc_ray.core.parts import Answer as Answer
from acc_ray.core.parts import Call as Call
from acc_ray.core.parts import Card as Card
from acc_ray.core.parts import Check as Check
from acc_ray.core.parts import DecisionKind as DecisionKind
from acc_ray.core.parts import Ending as Ending
from acc_ray.core.parts import Finding as Finding
from acc_ray.core.parts import Frame as Frame
from acc_ray.core.parts import Grade as Grade
from acc_ray.core.parts import Hit as Hit
from acc_ray.core.parts import Lineage as Lineage
from acc_ray.core.parts import Outcome as Outcome
from acc_ray.core.parts import Request as Request
from acc_ray.core.parts import Ruling as Ruling
from acc_ray.core.parts import SavedFile as SavedFile
from acc_ray.core.parts import Share as Share
from acc_ray.core.parts import Standing as Standing
from acc_ray.core.parts import State as State
from acc_ray.core.parts import Usage as Usage
from acc_ray.core.parts import Value as Value
from acc_ray.core.parts import Verdict as Verdict
from acc_ray.core.values import Json, JsonObject


class _Event(Value, frozen=True, tag_field="kind"):
    @property
    def kind(self) -> str:
        return KINDS[type(self)]


# Control events. Each one raises the control version.


class CollectiveCreated(_Event, frozen=True, tag="collective.created"):
    name: str
    uuid: str
    public_key: str


class KeyRegistered(_Event, frozen=True, tag="key.registered"):
    name: str
    public_key: str


class KeyRotated(_Event, frozen=True, tag="key.rotated"):
    """Its commit is signed with the arbiter's key as it was before."""

    name: str
    public_key: str
    former: tuple[str, ...]
    by: str


class Configured(_Event, frozen=True, tag="collective.configured"):
    policy: str  # the constitution's SHA-256
    headless: bool = False
    index: JsonObject | None = None  # the memory's store and embedder. None: the defaults.
    rebuilds: int = 0  # of that index
    nats: JsonObject | None = None
    bridge_shut: bool = False
    telemetry: JsonObject | None = None
    supply: JsonObject | None = None  # of packs


class RoleSigned(_Event, frozen=True, tag="role.signed"):
    name: str
    version: int
    definition: JsonObject
    import_roots: tuple[str, ...]
    signature: bytes
    decision: str = ""  # the approval of the proposal that amended it
    declared: str = ""  # the digest of what was amended. The amendment stands until a start declares something else.
    by: str = ""


class SetpointsSigned(_Event, frozen=True, tag="setpoints.signed"):
    role: str
    values: JsonObject  # all that outrank the role's own
    pinned: tuple[str, ...] = ()
    by: str = ""
    reason: str = ""
    set_at: int = 0  # the control version at a person's last change
    signature: bytes = b""


class RuleSigned(_Event, frozen=True, tag="rule.signed"):
    role: str
    id: str
    rule: JsonObject | None  # None: it is withdrawn
    by: str
    decision: str = ""  # the approval of its proposal
    signature: bytes = b""


class PolicySigned(_Event, frozen=True, tag="policy.signed"):
    artifact: str | None  # the user's own Rego, built
    by: str
    signature: bytes = b""


class EvidenceSigned(_Event, frozen=True, tag="evidence.signed"):
    agent: str
    findings: tuple[Finding, ...]  # all that stand
    enforced: bool
    by: str
    signature: bytes = b""


class GrantSigned(_Event, frozen=True, tag="grant.signed"):
    id: str
    holder: str  # a principal, or with a star all those of one issuer
    capabilities: tuple[str, ...]  # none: it is revoked
    expires_at: float
    by: str
    token: str = ""  # the digest of its bearer's secret. Without one, an issuer or a proxy says who the holder is.
    untrusted: bool = False
    parent: str = ""  # the grant that it was narrowed from
    signature: bytes = b""


class HookSigned(_Event, frozen=True, tag="hook.signed"):
    name: str
    hook: JsonObject | None  # None: it is removed
    by: str
    since: int = 0  # the last event that it does not send
    signature: bytes = b""


class AgentMoved(_Event, frozen=True, tag="agent.moved"):
    """An agent's whole place on the ladder."""

    agent: str
    level: int = 0
    by: str = ""
    reason: str = ""
    at: float = 0
    generation: int = 0
    isolated: bool = False
    nudge: str = ""
    cleared_at: int = 0  # the control version up to which a process of its is too old
    vouched_at: int = 0  # and that at which a person last called it healthy
    behaviour: JsonObject | None = None  # of the last good role
    role_version: int = 0  # in whose place that stands
    successor: str = ""
    signature: bytes = b""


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


class Restored(_Event, frozen=True, tag="journal.restored"):
    taken_at: float  # of the backup
    at: float
    runs: tuple[str, ...]  # the next of each schedule by then
    by: str


class PackInstalled(_Event, frozen=True, tag="pack.installed"):
    name: str
    version: str
    artifact: str
    signer: str  # empty: a person let it in unsigned
    by: str


class DriveChanged(_Event, frozen=True, tag="drive.changed"):
    """It ends each commit that stores or removes genomes."""

    what: str
    count: int
    by: str


# The drive's, which belong to no task.


class GenomeStored(_Event, frozen=True, tag="genome.stored"):
    """It can be erased. Its content is the artifact with that hash."""

    tier: str
    owner: str
    hash: str
    manifest: JsonObject
    provenance: JsonObject
    about: str
    advice: str
    by: str
    principal: str | None = None  # None: it advises everyone's tasks
    cites: tuple[str, ...] = ()
    source: str = ""
    signature: bytes = b""

    @property
    def artifact(self) -> str:
        return self.hash.removeprefix("sha256:")


class GenomesRemoved(_Event, frozen=True, tag="genomes.removed"):
    entries: tuple[int, ...]
    hostile: str = ""  # a content hash that is refused from here on


class GenomesUsed(_Event, frozen=True, tag="genomes.used"):
    hashes: tuple[str, ...]
    score: float
    by: str  # a task, or a harness
    replaces: float | None = None  # the score that the same task gave before


class SnapshotMarked(_Event, frozen=True, tag="snapshot.marked"):
    by: str
    pinned: bool = False
    snapshot: int = 0  # none: this event is a new one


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


class Reported(_Event, frozen=True, tag="outside.reported"):
    """The word of a program outside, which passed no gate. It is erasable too."""

    principal: str
    topic: str
    what: str
    data: JsonObject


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
    trace: str = ""  # the traceparent of its caller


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


class Advised(_Event, frozen=True, tag="drive.advised"):
    entries: tuple[int, ...]
    hashes: tuple[str, ...]


class HealingBegan(_Event, frozen=True, tag="task.healing"):
    """It stands in the place of a failure, which has the reason and the detail."""

    entries: tuple[int, ...]  # the genome of each repair
    reason: str
    detail: str
    usage: Usage  # of the task by then
    retries: int = 0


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
    model: str = ""  # its backend, a space and its name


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
    | KeyRotated
    | RoleSigned
    | SetpointsSigned
    | RuleSigned
    | PolicySigned
    | EvidenceSigned
    | GrantSigned
    | HookSigned
    | AgentMoved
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
    | Restored
    | PackInstalled
    | DriveChanged
)
TaskEvent = (
    TaskAccepted
    | TaskClaimed
    | Recalled
    | Advised
    | HealingBegan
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
DriveEvent = GenomeStored | GenomesRemoved | GenomesUsed | SnapshotMarked
Event = ControlEvent | MemoryEvent | DriveEvent | Reported | EnvelopeRefused | TaskEvent

KINDS = {event: str(event.__struct_config__.tag) for event in get_args(Event)}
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
