"""A journal that was restored does not know what its tasks went on to do, so a person is asked before each effect."""

from acc_ray.core import events as ev
from acc_ray.core.control import Control
from acc_ray.core.display import clock
from acc_ray.core.roles import ToolSpec
from acc_ray.core.steps import doubt_subject
from acc_ray.core.task import CallState, TaskState
from acc_ray.core.values import digest_of
from acc_ray.journal.journal import Journal


def doubt_after_restore(
    journal: Journal, control: Control, task: TaskState, state: CallState, spec: ToolSpec
) -> ev.DecisionRequested | None:
    if control.restored is None or spec.effect == "read" or (spec.idempotent and state.attempts):
        return None
    seq, subject = control.seqs["journal.restored"], doubt_subject(state)
    id = f"d-{digest_of([seq, task.id, task.retries, subject])[:12]}"
    is_answered = subject in task.questions and task.questions[subject].asked.id == id
    if is_answered or state.runner == task.owner or not _may_have_run(journal, control.restored, seq, task):
        return None
    summary = (
        f"The journal is from a backup of {clock(control.restored.taken_at)}, and this work may have gone on after "
        f"that. Look whether a call of {spec.name} like this one has taken effect."
    )
    return ev.DecisionRequested(id, "in_doubt", subject, spec.name, state.call.args, spec.digest, summary)


def _may_have_run(journal: Journal, restored: ev.Restored, seq: int, task: TaskState) -> bool:
    (row,) = journal.task_rows([task.id])
    first, *below = *journal.above(row), row
    if first.id.startswith("schedule:") and below:
        return below[0].seq < seq or below[0].id in restored.runs
    lineage = journal.task(first.id).accepted.lineage
    was_asked_before = lineage is not None and 0 < lineage.asked_at < restored.at
    return first.seq < seq or was_asked_before or (first.batch is not None and journal.batch_began(first.batch) < seq)


def idempotency_key(journal: Journal, control: Control, task_id: str, call_id: str) -> str:
    """A restored schedule counts its runs from the backup again, so its later ones must not get the original's keys."""
    restores = []
    if control.restored and task_id.startswith("schedule:"):
        (run,) = journal.task_rows(["/".join(task_id.split("/")[:2])])
        events = (each.body for each in journal.records(kinds=["journal.restored"]) if each.seq < run.seq)
        restores = [each.at for each in events if isinstance(each, ev.Restored) and run.id not in each.runs]
    return digest_of([control.uuid, task_id, call_id, *restores])[:32]
