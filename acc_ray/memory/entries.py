"""From events to memories. Only inputs, answers and people's words go in: never recalled or system text."""

from collections.abc import Sequence

from msgspec.structs import replace

from acc_ray.core import events as ev
from acc_ray.core.control import Control
from acc_ray.core.memories import MAX_ABOUT_CHARS, Memory, Query, about
from acc_ray.core.pii import redact
from acc_ray.core.reviews import REVIEW
from acc_ray.core.roles import PinnedRole
from acc_ray.core.task import TaskState
from acc_ray.core.values import Json, as_text
from acc_ray.governance import secrets
from acc_ray.journal.journal import Journal

SHOWN_CHARS = 600


def hydrate(journal: Journal, control: Control, query: Query, hits: Sequence[tuple[int, float]]) -> list[Memory]:
    """The hits as the journal has them now. It has the last word on what exists, whose it is and how it is tainted."""
    records = journal.records_at([id for id, _ in hits])
    tasks = {task.id: task for task in journal.tasks([record.task_id for record in records if record.task_id])}
    found = {
        record.seq: of_task(record.seq, tasks[record.task_id]) if record.task_id in tasks else of_event(control, record)
        for record in records
    }
    return [
        replace(memory, score=score, about="", thread="")
        for id, score in hits
        if (memory := found.get(id))
        and memory.role == query.role
        and memory.principal in (query.principal, None)
        and not (query.clean_only and memory.taint)
    ]


def of_task(seq: int, task: TaskState) -> Memory | None:
    """A task is an episode if it used the memory, and has an answer or a verdict."""
    request, feedback, ended = task.request, task.outcome, task.ended
    if not (task.recalled and ended) or ended.state == "blocked":
        return None
    lines, judge = (
        [f"Input: {clipped(request.input)}"],
        "a person" if task.feedback else "its reviewer" if task.reviews else "a peer",
    )
    if feedback and feedback.corrected:
        lines.append(f"Right answer, by a person: {clipped(feedback.output)}")
    elif feedback and ended.reason == REVIEW:
        lines.append("No answer passed review.")
    elif ended.state != "completed" or (ended.source == "reflex" and not feedback):
        return None
    else:
        verdict = (
            "" if not feedback else f", confirmed by {judge}" if feedback.good else ", which a person called wrong"
        )
        lines.append(f"Answer{verdict}: {clipped(ended.output)}")
    if feedback and feedback.comment:
        lines.append(f"{'Comment' if task.feedback else 'Sent back for'}: {clipped(feedback.comment)}")
    return Memory(
        seq,
        "episode",
        request.role,
        request.principal,
        "\n".join(lines),
        task.id,
        about(request.input),
        thread=f"session {request.session}" if request.session else "",
        taint=task.taint,
        reviewed=task.feedback is not None,
    )


def of_event(control: Control, record: ev.Record) -> Memory | None:
    match record.body:
        case ev.Remembered() as told:
            return Memory(
                record.seq,
                "document" if told.place else "text",
                told.role,
                told.principal,
                told.text,
                told.source,
                place=told.place,
                thread=f"source {told.source}",
                taint=told.taint,
            )
        case ev.NoteSigned() as note if control.is_arbiters(note):
            source = f"note {record.seq}"
            shown = (note.text, source, note.about)
            return Memory(record.seq, "note", note.role, note.principal, *shown, taint=note.taint, cites=note.cites)
    return None


def right_answer(task: TaskState) -> tuple[Json, ...]:
    """The answer to learn from, if there is one. Feedback outranks the model, and a reflex does not teach itself."""
    feedback, ended = task.feedback, task.ended
    if feedback and feedback.corrected:
        return (feedback.output,)
    if not ended or ended.state != "completed":
        return ()
    if feedback:
        return (ended.output,) if feedback.good else ()
    is_stopgap = any("/" in state.to and state.status != "ok" for state in task.calls())  # for a peer that failed it
    return (ended.output,) if ended.source != "reflex" and not is_stopgap else ()


def clipped(value: Json, most: int = SHOWN_CHARS) -> str:
    return text if len(text := as_text(value)) <= most else text[:most] + "…"


def fit_to_embed(role: PinnedRole | None, text: str) -> str:
    """An embedder is a model too, and reads no more than the role's own."""
    text = secrets.mask(text[:MAX_ABOUT_CHARS])
    return redact(text, role.pii.kinds) if role and role.pii.input == "redact" else text
