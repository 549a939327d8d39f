"""A conversation: tasks of one role and one principal, each of which sees those before it."""

from collections.abc import Iterator
from copy import deepcopy
from dataclasses import dataclass
from typing import Unpack

from msgspec.structs import replace

from acc_ray.client.channel import Channel, TurnOptions, new_id
from acc_ray.client.task import Task, aperform, perform, submit
from acc_ray.core import events as ev
from acc_ray.core.display import Displayed, Table, clock
from acc_ray.core.errors import BadInput, NotFound
from acc_ray.core.results import Result
from acc_ray.core.task import TaskState
from acc_ray.core.values import JsonObject, checked_name
from acc_ray.journal.reader import END
from acc_ray.journal.verify import Verification, verify
from acc_ray.memory.entries import clipped
from acc_ray.runtime.intake import Submission


@dataclass(frozen=True)
class SessionInfo:
    id: str
    role: str
    principal: str
    turns: int
    last_turn: str
    continues: str | None
    opening: str


@dataclass(frozen=True)
class SessionCheck:
    ok: bool
    turns: int
    all_gated: bool  # every model call, tool call and answer has a ruling that allowed it
    any_blocked: bool
    journal: Verification


class Session(Displayed):
    def __init__(self, channel: Channel, role: str, id: str | None, principal: str) -> None:
        self._channel, self.role, self.principal = channel, role, principal
        self.id = f"s{new_id()[1:]}" if id is None else checked_name("session's id", id)
        self._resumes: str | None = None

    def __repr__(self) -> str:
        return f"<Session {self.id} with {self.role}>"

    @property
    def continues(self) -> str | None:
        """The session that this one resumed."""
        first = self._channel.journal.first_turn(self._scope)
        return first.continues if first else self._resumes

    def run(self, input: object, timeout: float | None = None, **options: Unpack[TurnOptions]) -> Result:
        return perform(self._channel, self._turn(input, True, options), timeout)

    async def arun(self, input: object, **options: Unpack[TurnOptions]) -> Result:
        return await aperform(self._channel, self._turn(input, True, options))

    def submit(self, input: object, **options: Unpack[TurnOptions]) -> Task:
        return Task(self._channel, submit(self._channel, self._turn(input, False, options)))

    def resume(self, id: str | None = None) -> "Session":
        """A new session that begins with this one's turns and taint. This one stays as it is."""
        if not self._turns(limit=1):
            raise NotFound(f"Session {self.id!r} has no turns to resume. `acc sessions list` shows those that have.")
        new = Session(self._channel, self.role, id, self.principal)
        if new._turns(limit=1):
            raise BadInput(f"Session {new.id!r} exists. Give the new one another id.")
        new._resumes = self.id if self._channel.journal.first_turn(self._scope) else self._resumes
        return new

    def messages(self) -> list[JsonObject]:
        """What was asked and what was answered, in order, from the first session that it continues."""
        messages = []
        for task in self._turns():
            messages.append({"role": "user", "content": task.request.input})
            if task.ended and task.ended.output is not None:
                partial = {"partial": True} if task.ended.partial else {}
                messages.append({"role": "assistant", "content": task.ended.output} | partial)
        return deepcopy(messages)  # the journal keeps these turns for its next reader

    def export(self) -> Iterator[JsonObject]:
        """As the records of ACC's tracelog."""
        for task in self._turns():
            for record in self._channel.journal.records(0, task.id):
                place = {"ts": record.at, "session_id": task.request.session, "task_id": task.id}
                yield from (place | entry for entry in _trace(task, record.body))

    def verify(self) -> SessionCheck:
        journal, turns = self._channel.journal, self._turns()
        events = (record.body for task in turns for record in journal.records(0, task.id))
        all_gated = all(map(_was_allowed, events))
        found, any_blocked = verify(journal), any(task.state == "blocked" for task in turns)
        return SessionCheck(found.ok and all_gated, len(turns), all_gated, any_blocked, found)

    def tables(self) -> list[Table]:
        title = f"Session {self.id}" + (f", which continues {self.continues}" if self.continues else "")
        return [Table(title, (), [(message["role"], message["content"]) for message in self.messages()])]

    @property
    def _scope(self) -> ev.Request:
        return ev.Request(self.role, None, self.principal, session=self.id)

    def _turns(self, limit: int = END) -> list[TaskState]:
        return self._channel.journal.earlier_turns(
            ev.TaskAccepted(self._scope, sees_until=END, continues=self._resumes), limit
        )

    def _turn(self, input: object, wait: bool, options: TurnOptions) -> Submission:
        submission = self._channel.submission(
            self.role, input, wait, {**options, "principal": self.principal, "session": self.id}
        )
        return replace(submission, continues=self._resumes)


def sessions_in(channel: Channel) -> list[SessionInfo]:
    rows = channel.journal.sessions()
    firsts = {record.seq: record.body for record in channel.journal.records_at([row[4] for row in rows])}
    return [
        SessionInfo(id, role, principal, turns, clock(at), first.continues, clipped(first.request.input, 60))
        for id, role, principal, turns, seq, at in rows
        if isinstance(first := firsts.get(seq), ev.TaskAccepted)
    ]


def _was_allowed(event: ev.Event) -> bool:
    match event:
        case ev.ModelReplied(ruling=ruling) | ev.ToolIntended(ruling=ruling) | ev.TaskEnded("completed", ruling=ruling):
            return ruling is not None and ruling.verdict == "allow"
    return True


def _trace(task: TaskState, event: ev.Event) -> Iterator[JsonObject]:
    if ruling := getattr(event, "ruling", None):
        yield {"kind": "governance", "of": event.kind, "verdict": ruling.verdict, "rule_id": " ".join(ruling.rule_ids)}
    match event:
        case ev.TaskAccepted(request=request):
            yield {"kind": "prompt_in", "role": request.role, "prompt": request.input}
        case ev.ToolFinished():
            call, ok = next(state.call for state in task.calls() if state.call.id == event.call), event.outcome == "ok"
            yield {
                "kind": "tool_call",
                "target": call.tool,
                "args": call.args,
                "ok": ok,
                "output" if ok else "error": event.text,
            }
        case ev.TaskEnded():
            ending = {
                "blocked": event.state == "blocked",
                "state": event.state,
                "latency_ms": round(event.usage.seconds * 1000),
            }
            yield {"kind": "reply_out", "reply": event.output} | ending
