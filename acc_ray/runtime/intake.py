"""Accepting a task. An agent does it when it can be reached, and else the client does, on this same code."""

import time
from collections import Counter
from collections.abc import Callable

import msgspec
from msgspec.structs import asdict, replace

from acc_ray.core import events as ev
from acc_ray.core.errors import BadInput, Conflict, Duplicate, QueueFull
from acc_ray.core.events import Value
from acc_ray.core.history import WHOLE_TURNS
from acc_ray.core.results import Result
from acc_ray.core.roles import PinnedRole
from acc_ray.core.task import TaskState, begin, joined
from acc_ray.core.values import digest_of
from acc_ray.governance.secrets import mask_json
from acc_ray.journal.commit import Write
from acc_ray.journal.journal import Journal
from acc_ray.journal.writer import Writer


class Submission(Value, frozen=True):
    task_id: str
    request: ev.Request
    wait: bool = False  # the caller wants the result, and so does not watch a stream
    headless: bool = False
    position: int = 0
    images: tuple[bytes, ...] = ()
    lineage: ev.Lineage | None = None
    continues: str | None = None
    trace: str = ""


class Notice(Value, frozen=True):
    """An agent's one answer to a submission. With neither field set, the task is safe in the journal."""

    ticket: int
    result: Result | None = None
    refused: bool = False


encode = msgspec.json.Encoder().encode
decode_submissions = msgspec.json.Decoder(dict[int, Submission]).decode
decode_notices = msgspec.json.Decoder(tuple[str, int, list[Notice]]).decode  # after the agent's incarnation and load


class Intake:
    def __init__(self, journal: Journal, writer: Callable[[], Writer]) -> None:
        self._journal, self._writer = journal, writer
        self._room: dict[str, tuple[float, int]] = {}  # in each role's queue, and until when that is trusted
        self._unwritten = Counter[str]()

    async def accept(self, submission: Submission, role: PinnedRole, owner: str | None) -> tuple[TaskState | None, int]:
        """The new task and the control version, or no task if this one was accepted before."""
        journal, request, lineage = self._journal, masked(submission.request), submission.lineage
        parent = (lineage.parent or None) if lineage else None
        if queues := owner is None and not parent:
            self._take_place(submission.task_id, role)
        taint = joined(["input"] if request.untrusted else [], lineage.taint if lineage else ())
        if (
            request.frame
            and request.frame.history
            and not lineage
            and any(t.untrusted_output or t.to for t in role.tools)
        ):
            taint = joined(taint, ["history"])  # earlier answers may repeat what those read, and come back unmarked
        sees_until = journal.head().seq if request.session else 0
        accepted = ev.TaskAccepted(
            request,
            owner,
            taint,
            not submission.wait,
            submission.headless,
            submission.position,
            sees_until,
            lineage and replace(lineage, taint=()),
            submission.continues,
            submission.trace,
        )
        if sees_until:
            earlier = journal.earlier_turns(accepted, WHOLE_TURNS)
            accepted = replace(accepted, taint=joined(taint, *(turn.taint for turn in earlier)))
        self._unwritten[role.name] += queues
        try:
            control = await self._writer().write(Write(submission.task_id, [accepted], artifacts=submission.images))
        except Duplicate:
            task = journal.task(submission.task_id)
            if task.parent != parent:
                raise BadInput(f"The id {task.id!r} belongs to another task. Give new work a new id.") from None
            if lineage is None:
                check_same(task, request)
            return None, 0
        finally:
            self._unwritten[role.name] -= queues
        return begin(submission.task_id, accepted), control

    def _take_place(self, task_id: str, role: PinnedRole) -> None:
        """A long queue is slow to count, so that is done once a second while there is room."""
        (until, room), most = self._room.get(role.name, (0, 0)), role.setpoints.max_queued
        if room <= 0 or until < time.monotonic():
            until, room = time.monotonic() + 1, most - self._journal.queued(role.name) - self._unwritten[role.name]
        if room <= 0 and not self._journal.task_rows([task_id]):
            raise QueueFull(
                f"The queue of role {role.name!r} is full, with {most:,} tasks, and this one was not accepted. "
                "Submit it later, or raise the role's replicas or its setpoint max_queued."
            )
        self._room[role.name] = until, room - 1


def check_same(task: TaskState, request: ev.Request) -> None:
    before, now = asdict(masked(task.request)), asdict(masked(request))
    if changed := [name for name, value in now.items() if digest_of(value) != digest_of(before[name])]:
        what = " and ".join(changed).replace("images", "set of images").replace("frame", "history or schema")
        raise Conflict(f"Task {task.id!r} exists with another {what}. Give new work a new id.")


def masked(request: ev.Request) -> ev.Request:
    frame = request.frame and msgspec.convert(mask_json(msgspec.to_builtins(request.frame)), ev.Frame)
    return replace(request, input=mask_json(request.input), plan=request.plan and mask_json(request.plan), frame=frame)
