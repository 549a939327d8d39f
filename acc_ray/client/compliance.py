"""`acc scan`: which controls of a framework the collective can show to be covered."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from html import escape
from pathlib import Path
from typing import Annotated, ClassVar

from pydantic import BeforeValidator, Field

from acc_ray.config.files import read_mapping
from acc_ray.core.display import Displayed, Table, clock
from acc_ray.core.errors import BadInput, NotFound, suggest
from acc_ray.core.rules import Rule
from acc_ray.core.spec import NAMES, Spec
from acc_ray.governance import measures
from acc_ray.governance.measures import Measures, Outcome, unwatched_tools
from acc_ray.governance.proposals import ADD_RULE, NOTE_GAP, propose
from acc_ray.journal.journal import Journal
from acc_ray.shipped import SHIPPED

_GRAVE = ("oversight", "robustness", "logging", "risk", "security", "data")
_CAVEAT = "This shows technical measures and their traces in the journal. It is no audit, and no certificate."
Text = Annotated[str, BeforeValidator(lambda given: str(given) if isinstance(given, int | float) else given)]


class _Control(Spec):
    unused_keys: ClassVar = frozenset(["description"])

    control_id: Text
    title: str = ""
    category: str = ""
    covered_by: Annotated[Sequence[str], NAMES] = ()


class _Framework(Spec):
    unused_keys: ClassVar = frozenset(["source"])

    framework_id: Text
    controls: Annotated[Sequence[_Control], Field(min_length=1)]
    name: str = ""
    version: Text = ""


@dataclass(frozen=True)
class Coverage:
    framework: str
    control: str
    title: str
    covered: bool
    severity: str  # of a gap
    why: str
    measures: list[Outcome]


@dataclass(frozen=True)
class Scan(Displayed):
    collective: str
    events: int
    at: float
    controls: list[Coverage]
    proposals: list[str] = field(default_factory=list)  # their decisions

    @property
    def gaps(self) -> list[Coverage]:
        return [each for each in self.controls if not each.covered]

    def tables(self) -> list[Table]:
        found = []
        for framework in dict.fromkeys(each.framework for each in self.controls):
            own = [each for each in self.controls if each.framework == framework]
            rows = [(c.control, c.title, "covered" if c.covered else f"{c.severity} gap", c.why) for c in own]
            title = f"{framework}: {sum(each.covered for each in own)} of {len(own)} covered"
            found.append(Table(title, ("control", "title", "state", "evidence, or what is lacking"), rows))
        return found

    def html(self) -> str:
        title = escape(f"Compliance scan of {self.collective}")
        style = "body{font:15px sans-serif;max-width:70em;margin:2em auto}table{width:100%;margin:2em 0}"
        style += "table{border-collapse:collapse}td,th{border-top:1px solid #ccc;padding:.4em}"
        head = f'<!doctype html><html lang="en"><meta charset="utf-8"><title>{title}</title><style>{style}</style>'
        about = f"<p>{clock(self.at)}, up to event {self.events}. {_CAVEAT}</p>"
        return f"{head}<h1>{title}</h1>{about}{self._repr_html_()}</html>"


def scan(journal: Journal, frameworks: Sequence[str | Path], with_proposals: bool) -> Scan:
    shipped = {path.stem: path for path in sorted((SHIPPED / "policies" / "frameworks").glob("*.yaml"))}
    loaded, found = [_load(name, shipped) for name in frameworks or shipped], Measures(journal)
    controls = [_judge(found, framework, control) for framework in loaded for control in framework.controls]
    result = Scan(found.control.name, journal.head().seq, time.time(), controls)
    if with_proposals and not found.problem:
        ids = (id for gap in result.gaps for id in _propose(journal, found, gap))
        result.proposals.extend(id for id in dict.fromkeys(ids) if journal.decision(id).answer is None)
    return result


def _load(name: str | Path, shipped: dict[str, Path]) -> _Framework:
    known = {key.replace("_", ""): path for key, path in shipped.items()}
    path = known.get("".join(filter(str.isalnum, str(name).lower()))) or Path(name)
    if not path.is_file():
        raise NotFound(f"{name} is neither a file nor a framework that is shipped. {suggest(str(name), shipped)}")
    written = read_mapping(path)
    try:
        framework = _Framework(**written)
    except BadInput as error:
        raise BadInput(f"{path}: {error}") from None
    for control in framework.controls:
        if wrong := [
            each for each in control.covered_by if each not in measures.NAMES and not each.startswith(measures.RULE)
        ]:
            raise BadInput(
                f"{path}: {control.control_id} names no measure {wrong[0]!r}. {suggest(wrong[0], measures.NAMES)}"
            )
    return framework


def _judge(found: Measures, framework: _Framework, control: _Control) -> Coverage:
    outcomes = [*map(found.of, control.covered_by)]
    lacking = [f"{each.measure}: {each.lacking}" for each in outcomes if each.lacking]
    lacking += ["No measure is mapped to it."] * (not outcomes)
    evidence = (f"{each.measure}: {each.events:,} events, the newest {each.newest}." for each in outcomes)
    severity = "" if not lacking else "high" if any(word in control.category.lower() for word in _GRAVE) else "medium"
    name = f"{framework.name or framework.framework_id} {framework.version}".strip()
    return Coverage(
        name, control.control_id, control.title, not lacking, severity, " ".join(lacking or evidence), outcomes
    )


def _propose(journal: Journal, found: Measures, gap: Coverage) -> list[str]:
    """A rule where one would help. Else a person is asked to take note."""
    about, ids = f"{gap.framework} {gap.control} is not covered. {gap.why}", []
    for role in found.roles if any(each.measure == "human-approval" for each in gap.measures) else ():
        for tool in unwatched_tools(role):
            rule = Rule(f"C-ask-{tool}"[:64], tool=tool, then="ask").model_dump(mode="json", exclude_defaults=True)
            summary = f"{about} The rule would ask before each call of {tool} by {role.name}."
            ids.append(propose(journal, ADD_RULE, {"role": role.name, "rule": rule}, summary, [role.name, rule]))
    args = {"framework": gap.framework, "control": gap.control}
    return ids or [propose(journal, NOTE_GAP, args, f"{about} Approving records that it is known.", args)]
