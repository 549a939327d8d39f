"""Accepting a task. An agent does it when it can be reached, and else the client does, on this same code."""

import msgspec
from msgspec.structs import asdict, replace

from acc_ray.core import events as ev
from acc_ray.core.errors import BadInput, Duplicate
from acc_ray.core.events import Value
from acc_ray.core.results import Result
from acc_ray.core.task import TaskState, begin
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


class Notice(Value, frozen=True):
    """An agent's one answer to a submission. With neither field set, the task is safe in the journal."""

    ticket: int
    result: Result | None = None
    refused: bool = False


encode = msgspec.json.Encoder().encode
decode_submissions = msgspec.json.Decoder(dict[int, Submission]).decode
decode_notices = msgspec.json.Decoder(tuple[str, list[Notice]]).decode  # the agent's incarnation comes first


async def accept(
    journal: Journal, writer: Writer, submission: Submission, owner: str | None
) -> tuple[TaskState | None, int]:
    """The new task and the control version, or no task if this one was accepted before."""
    request = _masked(submission.request)
    taint = ["input"] if request.untrusted else []
    if sees_until := journal.head().seq if request.session else 0:
        taint += [source for earlier in journal.earlier_turns(request, sees_until) for source in earlier.taint]
    sources, stream = tuple(dict.fromkeys(taint)), not submission.wait
    accepted = ev.TaskAccepted(request, owner, sources, stream, submission.headless, submission.position, sees_until)
    try:
        control = await writer.write(Write(submission.task_id, [accepted], artifacts=submission.images))
    except Duplicate:
        check_same(journal.task(submission.task_id), request)
        return None, 0
    return begin(submission.task_id, accepted), control


def check_same(task: TaskState, request: ev.Request) -> None:
    before, now = asdict(_masked(task.request)), asdict(_masked(request))
    if changed := [name for name, value in now.items() if digest_of(value) != digest_of(before[name])]:
        what = " and ".join(changed).replace("images", "set of images")
        raise BadInput(f"Task {task.id!r} exists with another {what}. Give new work a new id.")


def _masked(request: ev.Request) -> ev.Request:
    return replace(request, input=mask_json(request.input))
