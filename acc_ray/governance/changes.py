"""Live changes to a collective, signed with its key. The arbiter makes them, and so can an operator without it."""

import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress

from msgspec.structs import replace

from acc_ray.core import events as ev
from acc_ray.core import ladder
from acc_ray.core.control import Control, Signed
from acc_ray.core.errors import BadInput, Refused
from acc_ray.core.keys import ARBITER
from acc_ray.core.roles import MAX_REPLICAS
from acc_ray.core.rules import Rule
from acc_ray.core.values import JsonObject
from acc_ray.journal import news
from acc_ray.journal.commit import Write
from acc_ray.journal.journal import Journal

GOOD_AFTER = 20  # completed tasks, after which a version of a role counts as good


def change(journal: Journal, make: Callable[[Control], Sequence[ev.Event]], artifacts: Sequence[bytes] = ()) -> None:
    """Once this returns, no intent commits under the state before. `make` runs again if that state moves on."""
    while True:
        control, key = journal.control(), journal.key(ARBITER)
        events = [control.sign(key, event) if isinstance(event, Signed) else event for event in make(control)]
        with suppress(Refused):
            return journal.write(key, Write(None, events, control=control.version, artifacts=artifacts))


def new_keys(journal: Journal, control: Control, names: Iterable[str]) -> list[ev.KeyRegistered]:
    keys = {name: journal.key(name, create=True).public for name in names}
    return [ev.KeyRegistered(name, key) for name, key in keys.items() if control.keys.get(name) != key]


def adding_rule(control: Control, role: str, rule: Rule, by: str, decision: str = "") -> ev.RuleSigned:
    if (signed := control.rules.get((role, rule.id))) and signed.rule:
        raise BadInput(f"{role} has a live rule {rule.id!r} already. Give this one another id, or remove that one.")
    declared = control.declared_role(role)
    declared.but(rules=[*declared.rules, rule])  # which raises if it could never apply, or its id is taken
    return ev.RuleSigned(role, rule.id, rule.model_dump(mode="json", exclude_defaults=True), by, decision)


def moving(journal: Journal, control: Control, agent: str, level: int, by: str, reason: str) -> list[ev.Event]:
    if level not in range(ladder.RETIRED + 1) or isinstance(level, bool):
        raise BadInput(f"A level is 0 to {ladder.RETIRED}, not {level!r:.40}.")
    before, role = control.place_of(agent), agent.rpartition("-")[0]
    place = ladder.moved(before, level, by, reason, time.time(), control.version)
    if place.generation > before.generation:
        place = replace(place, behaviour=_last_good(journal, role), role_version=control.roles[role].version)
    if level < ladder.RETIRED:
        return [place]
    successor = f"{role}-{MAX_REPLICAS + 1 + len(control.role(role).successors)}"
    evidence = [replace(control.evidence[agent], agent=successor)] if agent in control.evidence else []  # of its pod
    return [replace(place, successor=successor), *evidence, *new_keys(journal, control, [successor])]


def _last_good(journal: Journal, role: str) -> JsonObject | None:
    """The words of the newest version under which enough tasks completed before any agent had to climb."""
    found, words, since = None, None, 0
    for record in journal.records(kinds=("role.signed", "agent.moved")):
        event = record.body
        is_new = isinstance(event, ev.RoleSigned) and event.name == role
        if is_new or (isinstance(event, ev.AgentMoved) and event.level and event.agent.rpartition("-")[0] == role):
            if words and len(news.completions(journal, role, since, record.seq, GOOD_AFTER)) == GOOD_AFTER:
                found = words
            words, since = None, record.seq
        if is_new and isinstance(event, ev.RoleSigned):
            words = {key: event.definition[key] for key in ("purpose", "instructions")}
    return found
