"""Decisions, as a person reads and answers them. The journal is all that this needs."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field

from acc_ray.client.channel import Channel, operator_name, operator_reason
from acc_ray.core import events as ev
from acc_ray.core.decisions import ANSWERS_OF_A_PERSON, asked_digest, sign_answer
from acc_ray.core.display import Displayed, Table, clock
from acc_ray.core.errors import BadInput, Refused
from acc_ray.core.keys import OPERATOR
from acc_ray.core.values import JsonObject
from acc_ray.governance import proposals
from acc_ray.journal.commit import Write
from acc_ray.journal.journal import Journal
from acc_ray.journal.reader import END
from acc_ray.journal.schema import DecisionRow


@dataclass(frozen=True)
class Decision(Displayed):
    id: str
    kind: ev.DecisionKind
    task_id: str
    role: str
    principal: str
    tool: str  # or "input", "output"
    args: JsonObject
    rule_ids: list[str]
    summary: str
    expires_at: float | None
    owner_dead: bool | None  # of an in_doubt decision
    chain: list[str] = field(default_factory=list)  # the roles through which the work came, its own last
    root_task_id: str = ""

    def tables(self) -> list[Table]:
        facts = {
            "task": self.task_id,
            "role": self.role,
            "chain": f"{' → '.join(self.chain)}, for task {self.root_task_id}"
            if self.root_task_id != self.task_id
            else "",
            "principal": self.principal,
            "tool": self.tool,
            "args": self.args,
            "why": self.summary,
            "expires": self.expires_at and clock(self.expires_at),
        }
        return [Table.of(f"{self.id} ({self.kind})", facts, whole=True)]


class Decisions(list[Decision], Displayed):
    def tables(self) -> list[Table]:
        return [table for decision in self for table in decision.tables()]


def pending(
    journal: Journal, task_id: str | None = None, limit: int = END, wanted: Callable[[Decision], bool] = bool
) -> Decisions:
    """The oldest first."""
    now, found = time.time(), Decisions()
    rows = [row for row in journal.open_decisions() if task_id is None or f"{row.task}/".startswith(f"{task_id}/")]
    for row in rows:
        if len(found) >= limit:
            break
        line = [*journal.above(task := journal.task_rows([row.task])[0]), task]
        if (row.expires_at is None or row.expires_at > now) and task_id in (None, *(each.id for each in line)):
            asked, accepted = _asked(journal, row), journal.record(task.seq).body
            path = accepted.lineage.path if isinstance(accepted, ev.TaskAccepted) and accepted.lineage else ()
            rule_ids = list(asked.ruling.rule_ids) if asked.ruling else []
            what = (asked.tool, asked.args, rule_ids, asked.summary, asked.expires_at, asked.owner_dead)
            whence = ([*path, task.role], line[0].id)
            found += filter(
                wanted, [Decision(asked.id, asked.type, task.id, task.role, task.principal, *what, *whence)]
            )
    return found


def answer(channel: Channel, decision: "str | Decision", choice: str, reason: str, by: str | None) -> str:
    """Raises Refused if the decision is closed. Returns the id of its task."""
    row = channel.journal.decision(decision.id if isinstance(decision, Decision) else str(decision))
    if row.answer:
        raise Refused(f"Decision {row.id} is closed: {row.answer}. `acc oversight` lists the open ones.")
    allowed = next((answer for answer in ANSWERS_OF_A_PERSON[row.type] if answer == choice), None)
    if allowed is None:
        how = "approve or reject it" if row.type != "in_doubt" else "resolve it with retry, done or fail"
        raise BadInput(f"Decision {row.id} is of kind {row.type}: {how}.")
    unsigned = ev.DecisionAnswered(row.id, allowed, operator_name(by), operator_reason(channel.journal, reason))
    asked, journal = _asked(channel.journal, row), channel.journal
    signed = sign_answer(journal.key(OPERATOR), journal.control(), asked_digest(row.task, asked), unsigned)
    if not (row.type == "proposal" and asked.tool in proposals.OF_THE_DRIVE):
        journal.write(channel.key, Write(row.task, [signed]))
        return row.task
    from acc_ray.runtime import installing

    if allowed == "approved":
        if (parked := journal.task(row.task).parked) and parked.reason == proposals.HELD:
            raise Refused(f"{parked.detail} To approve it, run `acc quarantine hold {row.id} --release` first.")
        installing.check(journal, asked, signed.reason)
    journal.write(channel.key, Write(row.task, [signed]))
    proposals.carry_out(journal, installing.carry_out, row.task)  # at once, and with no arbiter too
    if (ended := journal.task(row.task).ended) and ended.state == "failed":
        raise Refused(f"It was approved, and could not be carried out. {ended.detail}")
    channel.forget_roles()
    return row.task


def _asked(journal: Journal, row: DecisionRow) -> ev.DecisionRequested:
    asked = journal.record(row.seq).body
    assert isinstance(asked, ev.DecisionRequested)
    return asked
