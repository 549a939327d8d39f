"""A proposal is a task of the arbiter's own, which waits on one decision and is then carried out."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from acc_ray.core import events as ev
from acc_ray.core import ladder
from acc_ray.core.control import Control
from acc_ray.core.decisions import asked_digest, is_approved
from acc_ray.core.errors import AccError, Duplicate, JournalError
from acc_ray.core.keys import ARBITER
from acc_ray.core.rules import Rule
from acc_ray.core.task import TaskState
from acc_ray.core.values import JsonObject, digest_of
from acc_ray.governance.changes import adding_rule, change, moving
from acc_ray.journal.cancelling import cancellations
from acc_ray.journal.commit import Write
from acc_ray.journal.journal import Journal

PROPOSER = "(arbiter)"  # the role of these tasks, which no real one can be called
ADD_RULE, RETIRE_AGENT, NOTE_GAP = "add_rule", "retire_agent", "note_gap"
ADMIT, PROMOTE, INSTALL = OF_THE_DRIVE = ("admit_genome", "promote_genome", "install_pack")
HELD = "held"  # why one waits that nobody may approve for now
CarryOut = Callable[[Journal, ev.DecisionRequested, ev.DecisionAnswered], None]


def decision_id(action: str, identity: object) -> str:
    return f"d-{digest_of([action, identity])[:12]}"


def propose(
    journal: Journal, action: str, args: JsonObject, summary: str, identity: object, artifacts: Sequence[bytes] = ()
) -> str:
    """Returns the decision's id. What has the same identity is proposed once only, whatever the answer was."""
    asked = ev.DecisionRequested(decision_id(action, identity), "proposal", action, action, args, "", summary)
    events: list[ev.Event] = [
        ev.TaskAccepted(ev.Request(PROPOSER, action), ARBITER),
        asked,
        ev.TaskParked("approval", summary),
    ]
    with suppress(Duplicate):
        journal.write(journal.key(ARBITER), Write(f"proposal{asked.id[1:]}", events, artifacts=artifacts))
    return asked.id


def withdraw_outdated(journal: Journal, control: Control) -> None:
    """Nobody is asked to retire an agent that has moved since."""
    for row in (row for row in journal.proposals() if row.answer is None):
        asked = journal.record(row.seq).body
        assert isinstance(asked, ev.DecisionRequested)
        if asked.tool == RETIRE_AGENT and control.places[asked.args["agent"]].at != asked.args["since"]:
            journal.commit(journal.key(ARBITER), cancellations(journal, journal.task_rows([row.task]), ARBITER))


def carry_out(journal: Journal, in_the_drive: CarryOut, only: str | None = None) -> None:
    """Those that have been answered, or only that task."""
    for task in journal.tasks([only] if only else [row.id for row in journal.due(PROPOSER, time.time(), 100)]):
        try:
            ended = _ending(journal, task, in_the_drive)
        except JournalError:
            raise
        except AccError as error:
            ended = ev.TaskEnded("failed", "outdated", str(error))
        journal.commit(journal.key(ARBITER), [Write(task.id, [ended])])


def _ending(journal: Journal, task: TaskState, in_the_drive: CarryOut) -> ev.TaskEnded:
    question = next(iter(task.questions.values()), None)
    if task.cancelled_by or question is None or (answer := question.answered) is None:
        return ev.TaskEnded("cancelled", "cancelled")
    asked, args = question.asked, question.asked.args
    if not is_approved(journal.control(), asked_digest(task.id, asked), answer):
        return ev.TaskEnded("completed", "done", output="Rejected, and nothing was changed.")

    def events(control: Control) -> list[ev.Event]:
        if asked.tool == ADD_RULE:
            return [adding_rule(control, args["role"], Rule(**args["rule"]), answer.by, asked.id)]
        if asked.tool == RETIRE_AGENT and not control.places[args["agent"]].successor:
            return moving(journal, control, args["agent"], ladder.RETIRED, answer.by, answer.reason or asked.summary)
        return []

    in_the_drive(journal, asked, answer) if asked.tool in OF_THE_DRIVE else change(journal, events)
    return ev.TaskEnded("completed", "done", output="Noted." if asked.tool == NOTE_GAP else "Approved and done.")
