"""The arbiter's proposals of rules, from what people keep rejecting and the gate keeps denying."""

from collections import defaultdict, deque
from functools import partial
from typing import Literal

from acc_ray.core import events as ev
from acc_ray.core.control import Control
from acc_ray.core.errors import BadInput
from acc_ray.core.keys import ARBITER
from acc_ray.core.rules import Rule
from acc_ray.core.values import JsonObject, as_text, digest_of
from acc_ray.governance import induction
from acc_ray.governance.changes import adding_rule
from acc_ray.governance.induction import Case
from acc_ray.governance.proposals import ADD_RULE, propose
from acc_ray.governance.replay import Candidate, History, Past, replay
from acc_ray.journal import news
from acc_ray.journal.journal import Journal

LOOK_BACK = 50_000  # events, for the evidence and for the replay
MOST_CASES = 2000


class RuleLearner:
    def __init__(self, journal: Journal) -> None:
        self._journal, self._cursor, self._refusals = journal, max(journal.head().seq - LOOK_BACK, 0), 0

    def look(self) -> None:
        """History is read only after new refusals."""
        head = self._journal.head().seq
        self._refusals += (new := len(news.refusals(self._journal, self._cursor, head)))
        self._cursor = head
        if new and self._refusals >= induction.ENOUGH:
            self._learn(self._journal.control(), max(head - LOOK_BACK, 0))

    def _learn(self, control: Control, after: int) -> None:
        cases: dict[tuple[str, str], dict[str, deque[Case]]] = defaultdict(
            partial(defaultdict, partial(deque, maxlen=MOST_CASES))
        )
        calls: dict[str, tuple[tuple[str, str], Case]] = {}
        for past in History(self._journal, Candidate()).decisions(after):
            if found := _call_in(past):
                outcome, tool, case = found
                cases[key := (past.task.request.role, tool)][outcome].append(case)
                if isinstance(past.event, ev.DecisionRequested):
                    calls[past.event.id] = key, case
        for record in self._journal.records(after, kinds=["decision.answered"]):
            match record.body:
                case ev.DecisionAnswered(id=id, answer="rejected", signature=by_a_person) if (
                    by_a_person and id in calls
                ):
                    cases[calls[id][0]]["rejected"].append(calls[id][1])
        for (role, tool), of in cases.items():
            if role in control.roles and not self._has_open_proposal(role, tool):
                new = partial(self._unproposed, role, tool)
                if learned := induction.separating(new([*of["rejected"]]), of["allow"]):
                    self._propose(control, role, tool, "deny", "People rejected", *learned, after)
                elif learned := induction.shared_by(new([*of["deny"]]), of["allow"]):
                    self._propose(control, role, tool, "ask", "The gate denied", *learned, after)

    def _earlier(self, role: str, tool: str) -> list[tuple[int, bool]]:
        """The event of each proposal of a rule for this tool, and whether it is open."""
        asked = ((row, self._journal.records_at([row.seq])) for row in self._journal.proposals())
        args = (
            (row, found[0].body.args) for row, found in asked if found and type(found[0].body) is ev.DecisionRequested
        )
        return [
            (row.seq, not row.answer)
            for row, a in args
            if (a.get("role"), a.get("rule", {}).get("tool")) == (role, tool)
        ]

    def _has_open_proposal(self, role: str, tool: str) -> bool:
        return any(is_open for _, is_open in self._earlier(role, tool))

    def _unproposed(self, role: str, tool: str, cases: list[Case]) -> list[Case]:
        """What a person has had put before them is no ground for asking again."""
        last = max((seq for seq, _ in self._earlier(role, tool)), default=0) if cases else 0
        fresh = {row.id for row in self._journal.task_rows([case.task_id for case in cases]) if row.seq > last}
        return [case for case in cases if case.task_id in fresh]

    def _propose(
        self,
        control: Control,
        role: str,
        tool: str,
        then: Literal["ask", "deny"],
        who: str,
        when: JsonObject,
        cases: list[Case],
        after: int,
    ) -> None:
        try:
            rule = Rule(f"C-{tool[:40]}-{digest_of([when, then])[:6]}", tool=tool, when=when, then=then)
            signed = adding_rule(control, role, rule, ARBITER)
        except BadInput:  # the role has changed since
            return
        replayed = replay(self._journal, Candidate(amend=lambda old: old.with_rules([rule])), after, role)
        evidence = [*dict.fromkeys(case.task_id for case in cases)]
        which = f" where {as_text(when)}" if when else ""
        summary = f"{who} {len(cases)} calls of {tool}{which}. The rule would {then} such calls for {role}. {replayed}"
        args = {"role": role, "rule": signed.rule, "evidence": evidence[-20:], "replay": dict(replayed.counts)}
        propose(self._journal, ADD_RULE, args, summary, [role, signed.rule])


def _call_in(past: Past) -> tuple[str, str, Case] | None:
    event, verdict = past.event, past.ruling.verdict
    if isinstance(event, ev.DecisionRequested) and event.pin:
        return verdict, event.tool, Case(past.task.id, event.args)
    if isinstance(event, ev.ToolIntended) or (isinstance(event, ev.ToolFinished) and event.outcome == "denied"):
        call = next(state.call for state in past.task.turns[-1].calls if state.call.id == event.call)
        return verdict, call.tool, Case(past.task.id, call.args)
    return None
