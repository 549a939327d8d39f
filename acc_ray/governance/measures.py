"""The measures that a framework's control can be mapped to. Each must be in force, and have left a trace."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

from acc_ray.core.control import Control
from acc_ray.core.roles import PinnedRole
from acc_ray.governance.gate import USERS
from acc_ray.journal import news
from acc_ray.journal.journal import Journal
from acc_ray.journal.seals import Seal
from acc_ray.journal.verify import verify

RULE = "rule:"


@dataclass(frozen=True)
class Outcome:
    measure: str
    lacking: str  # what keeps it from counting
    events: int = 0
    newest: int | None = None


class Measures:
    def __init__(self, journal: Journal) -> None:
        self.journal, self.control = journal, journal.control()
        self.roles = [role for role in map(self.control.role, self.control.roles) if role.replicas]
        self._found: dict[str, Outcome] = {}

    def of(self, name: str) -> Outcome:
        if name not in self._found:
            if name.startswith(RULE):
                lacking, (count, newest), how = self._of_rule(name.removeprefix(RULE))
            else:
                lacking, kinds, text, how = _MEASURES[name](self)
                count, newest = news.count(self.journal, kinds, text.encode())
            lacking = self.problem or lacking or ("" if count else f"The journal has no evidence of it: {how}.")
            self._found[name] = Outcome(name, lacking, count, newest)
        return self._found[name]

    @cached_property
    def problem(self) -> str:
        """A journal that does not verify is evidence of nothing."""
        found = verify(self.journal)
        return "" if found.ok else str(found)

    def unless_all(self, holds: Callable[[PinnedRole], object], what: str) -> str:
        names = [role.name for role in self.roles if not holds(role)]
        return f"{what}: {', '.join(names)}." if names else "" if self.roles else "No role has agents."

    @cached_property
    def _fired(self) -> dict[str, tuple[int, int | None]]:
        found: dict[str, tuple[int, int | None]] = {}
        for record in self.journal.records(kinds=_RULED):
            for id in ruling.rule_ids if (ruling := getattr(record.body, "ruling", None)) else ():
                found[id] = found.get(id, (0,))[0] + 1, record.seq
        return found

    def _of_rule(self, id: str) -> tuple[str, tuple[int, int | None], str]:
        ids = {rule.id for role in self.roles for rule in role.rules}
        is_in_force = id in ids or id[:2] in ("A-", "B-") or (id.startswith(USERS) and self.control.users_policy)
        return "" if is_in_force else f"No role has the rule {id}.", self._fired.get(id, (0, None)), f"{id} never fired"


def unwatched_tools(role: PinnedRole) -> list[str]:
    """Those with an effect outside, about which no person is ever asked."""
    asked = {tool for rule in role.rules if rule.on == "tool" for tool in role.subjects_of(rule)}
    writing = (tool for tool in role.tools if tool.effect == "write" and tool.risk not in ("high", "critical"))
    return [tool.name for tool in writing if role.mode == "AUTO" and tool.name not in asked]


def _headless(control: Control) -> str:
    return "The collective is headless." if control.settings and control.settings.headless else ""


_Spec = tuple[
    str, Sequence[str], str, str
]  # what it lacks, the kinds and text of its evidence, and what is missing then
_RULED = ("tool.intended", "tool.finished", "decision.requested", "task.ended")
_ENDED = ("task.ended",), "", "no task has ended"
_MEASURES: dict[str, Callable[[Measures], _Spec]] = {
    "journal": lambda m: ("" if Seal.newest(m.journal) else "The journal has no seal.", *_ENDED),
    "gate": lambda m: ("", _RULED, '"ruling":', "the gate has ruled on nothing"),
    "signed-roles": lambda m: (m.unless_all(bool, ""), ("role.signed",), "", "no role was signed"),
    "purposes": lambda m: (m.unless_all(lambda r: r.purpose, "These roles state no purpose"), ("role.signed",), "", ""),
    "budgets": lambda m: ("", ("model.replied",), "", "no model was called under a budget"),
    "rules": lambda m: (m.unless_all(lambda r: r.rules or r.has_policy, "These roles have no rule"), *_ENDED),
    "human-approval": lambda m: (
        _headless(m.control) or m.unless_all(lambda r: not unwatched_tools(r), "These roles write and never ask"),
        ("tool.intended",),
        '"verdict":"allow","rule_ids":["',  # only an approval lets a call run that a rule has spoken of
        "no person has approved a call",
    ),
    "stop-all": lambda m: ("", ("stop.changed",), '"stopped":true', "try `acc stop` and `acc resume` as a drill"),
    "rogue-detection": lambda m: (
        m.unless_all(lambda r: r.setpoints.max_level, "These roles have the ladder off"),
        *_ENDED,
    ),
    "runtime-evidence": lambda m: (
        "",
        ("evidence.signed",),
        '"hook":',
        "feed a monitor's events to `acc evidence ingest`",
    ),
    "personal-data": lambda m: (
        m.unless_all(lambda r: (r.pii.input, r.pii.output) != ("allow", "allow"), "These roles have no `pii` setting"),
        *_ENDED,
    ),
    "retention": lambda m: (
        m.unless_all(lambda r: r.retention_days, "These roles have no retention_days"),
        ("memory.forgotten",),
        "",
        "nothing has been erased",
    ),
    "feedback": lambda m: ("", ("feedback.given",), "", "nobody has given feedback"),
}
NAMES = tuple(_MEASURES)
