"""Asking the gate again about the past. Each ruling's input is rebuilt from its task's events."""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from hashlib import sha256
from typing import NamedTuple

from msgspec.structs import replace

from acc_ray.core import events as ev
from acc_ray.core.answers import answer_in
from acc_ray.core.control import Control
from acc_ray.core.decisions import Action, input_action, plan_action, text_action
from acc_ray.core.display import Displayed, Table
from acc_ray.core.roles import PinnedRole
from acc_ray.core.steps import output_subject
from acc_ray.core.task import TaskState, apply, begin
from acc_ray.core.values import JsonObject
from acc_ray.governance.gate import ERROR, Gate, GateInput, gate_input, users_policy
from acc_ray.governance.wasm import Policy, kept_as
from acc_ray.journal.journal import Journal

AT_ONCE, SHOWN = 4000, 1000
_RULED = {ev.ModelReplied, ev.ModelInterrupted, ev.ReflexAnswered, ev.Forwarded, ev.TaskEnded}
_RULED |= {ev.ToolIntended, ev.ToolFinished, ev.DecisionRequested}
_OF_THE_GATE = (
    *(ev.CollectiveCreated, ev.KeyRotated, ev.Configured, ev.StopChanged, ev.PeerJoined, ev.PeerRemoved),
    *(ev.RoleSigned, ev.SetpointsSigned, ev.RuleSigned, ev.AgentMoved, ev.PolicySigned, ev.EvidenceSigned),
)


class Past(NamedTuple):
    seq: int
    agent: str
    task: TaskState  # as the gate saw it
    event: ev.Event
    ruling: ev.Ruling


@dataclass(frozen=True)
class Candidate:
    """With nothing set, each decision is replayed under what was in force then."""

    amend: Callable[[PinnedRole], PinnedRole] | None = None
    constitution: Policy | None = None
    policy: Policy | None = None  # in the place of the user's own


@dataclass(frozen=True)
class Change:
    event: int
    task_id: str
    role: str
    action: str
    args: JsonObject
    was: str
    would_be: str
    rule_ids: tuple[str, ...]


@dataclass
class Replay(Displayed):
    decisions: int = 0
    unchecked: int = 0  # those whose input or policy is not in the journal, and those at which the gate failed
    counts: Counter[str] = field(default_factory=Counter)  # such as "allow to ask"
    changes: list[Change] = field(default_factory=list)  # the first of them

    @property
    def changed(self) -> int:
        return self.counts.total()

    def __str__(self) -> str:
        counts = "".join(f", {count:,} from {what}" for what, count in self.counts.most_common())
        unchecked = f" {self.unchecked:,} more could not be replayed." * bool(self.unchecked)
        return f"Of {self.decisions:,} past decisions, {self.changed:,} would change{counts}.{unchecked}"

    def tables(self) -> list[Table]:
        columns = ("event", "task", "role", "action", "args", "was", "would be", "rules")
        rows = [[*vars(change).values()] for change in self.changes[:50]]
        return [Table.of("Replay", {"result": str(self)}), Table("The first changes", columns, rows)]


def replay(journal: Journal, candidate: Candidate, after: int = 0, role: str | None = None) -> Replay:
    """One step at a time: it does not follow what a task would have done next."""
    found, history = Replay(), History(journal, candidate)
    waiting: dict[tuple[int, str, str], list[Past]] = defaultdict(list)
    for number, past in enumerate(history.decisions(after), 1):
        if role in (None, past.task.request.role):
            waiting[history.version_at(past.ruling.control), past.agent, past.task.request.role].append(past)
        if number % AT_ONCE == 0:
            _judge(history, waiting, found, exactly=candidate == Candidate())
    _judge(history, waiting, found, exactly=candidate == Candidate())
    found.changes.sort(key=lambda change: change.event)
    return found


def _judge(history: "History", waiting: dict[tuple[int, str, str], list[Past]], found: Replay, exactly: bool) -> None:
    for key, pasts in waiting.items():
        role, gate = history.gate(*key)
        asked = [(past, given) for past in pasts if gate and (given := question_of(role, past))]
        found.decisions += len(asked)
        found.unchecked += len(pasts) - len(asked)
        rulings = gate.decide_all([given for _, given in asked]) if gate and asked else ()
        for (past, _), ruling in zip(asked, rulings, strict=True):
            if ruling.verdict != past.ruling.verdict or (exactly and ruling.rule_ids != past.ruling.rule_ids):
                found.counts[f"{past.ruling.verdict} to {ruling.verdict}"] += 1
                if len(found.changes) < SHOWN and (action := action_of(role, past)):
                    what = (past.seq, past.task.id, role.name, action.tool, action.args)
                    found.changes.append(Change(*what, past.ruling.verdict, ruling.verdict, ruling.rule_ids))
    waiting.clear()


class History:
    def __init__(self, journal: Journal, candidate: Candidate) -> None:
        self._journal, self._candidate = journal, candidate
        self._until = journal.head().seq
        self._control = [*journal.records(kinds=[ev.KINDS[kind] for kind in _OF_THE_GATE])]
        self._versions = [record.seq for record in self._control]
        self.gate = lru_cache(64)(self._gate)
        self._constitution = lru_cache(4)(self._load_constitution)

    def version_at(self, control: int) -> int:
        return bisect_right(self._versions, control)

    def decisions(self, after: int = 0, task_id: str | None = None) -> Iterator[Past]:
        """It holds only the open tasks."""
        tasks: dict[str, tuple[TaskState, TaskState, float]] = {}  # now; as the gate saw it, and when
        for record in self._journal.records(after, task_id):
            if record.seq > self._until:
                return
            if (id := record.task_id) is None or (kind := type(event := record.body)) is ev.FeedbackGiven:
                continue
            if type(event) is ev.TaskAccepted:
                tasks[id] = (task := begin(id, event)), task, 0
                continue
            if (held := tasks.get(id)) is None:  # it began before the cursor, or is retried
                if not (earlier := self._journal.tasks([id], record.seq - 1)):
                    continue
                held = earlier[0], earlier[0], 0
            task, seen, seen_at = held
            # The calls of one reply are ruled on together, before any of them is intended. A plan's children are
            # gathered after its ruling.
            seen = seen if seen_at == record.at else task
            ruling = event.ruling if kind in _RULED else None  # type: ignore[union-attr]
            if ruling and (ruling.verdict != "ask" or kind is ev.DecisionRequested):  # a refusal repeats its question's
                yield Past(record.seq, record.writer, seen, event, ruling)
            if kind is ev.TaskEnded:
                tasks.pop(id, None)
            else:
                is_of_batch = (kind is ev.ToolIntended or seen is not task) or (
                    kind is ev.Gathered and task.request.plan
                )
                tasks[id] = apply(task, event), seen, record.at if is_of_batch else 0  # type: ignore[arg-type]

    def _gate(self, version: int, agent: str, name: str) -> tuple[PinnedRole, Gate | None]:
        control, candidate = Control.of(self._control[:version]), self._candidate
        role = control.remote_role(name) if "/" in name else control.role_of(agent)
        role = candidate.amend(role) if candidate.amend else role
        role = role.but(has_policy=True) if candidate.policy else role
        constitution = candidate.constitution or (control.settings and self._constitution(control.settings.policy))
        policy = candidate.policy or users_policy(self._journal, control)
        return role, Gate(constitution, role, control, agent, policy) if constitution else None

    def _load_constitution(self, digest: str) -> Policy | None:
        if (kept := self._journal.db.read_file(kept_as(digest))) and sha256(kept).hexdigest() == digest:
            return Policy.of(kept, self._journal.home.path / "cache")
        return shipped if (shipped := Policy.load()).digest == digest else None


def question_of(role: PinnedRole, past: Past) -> GateInput | None:
    if past.ruling.rule_ids == (ERROR,) or (action := action_of(role, past)) is None:
        return None
    question = past.task.questions.get(action.subject)
    approved = bool(question and question.answered and question.answered.answer == "approved")
    approved = approved and type(past.event) is not ev.DecisionRequested  # it was asked again, for other code
    given = gate_input(role, action, past.task, approved, past.ruling.at, past.ruling.upfront)
    return given if given.now == (now := round(past.ruling.at * 1000)) else replace(given, now=now)


def action_of(role: PinnedRole, past: Past) -> Action | None:
    task, event = past.task, past.event
    if isinstance(event, ev.ToolIntended | ev.ToolFinished):
        call = next(state.call for state in task.turns[-1].calls if state.call.id == event.call)
        return Action("tool", call.id, call.tool, call.args)
    is_of_output = False
    if isinstance(event, ev.DecisionRequested):
        if event.pin:
            return Action("tool", event.subject, event.tool, event.args)
        is_of_output = event.tool != "input"
    elif isinstance(event, ev.TaskEnded):
        is_of_output = event.state == "completed" or event.detail.startswith("The answer")
    if not is_of_output:
        return input_action(role, task.request)
    subject, value = output_subject(task), None
    if isinstance(event, ev.DecisionRequested):
        value = event.args.get("value", event.args.get("text"))
    elif isinstance(event, ev.TaskEnded) and event.state == "completed":
        value = event.output
    elif not task.turns or task.turns[-1].calls or role.output_code:  # it is not kept, or a class had parsed it
        return None
    else:
        with suppress(ValueError):
            value = answer_in(task.turns[-1].text, role.output or task.request.output)
    return (
        plan_action(role, subject, value)
        if task.request.plan or task.healing
        else text_action(role, "output", subject, value)
    )
