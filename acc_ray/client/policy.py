"""Trying a change on history, and explaining what the gate did."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec

from acc_ray.client.channel import operator_name
from acc_ray.core import events as ev
from acc_ray.core.errors import BadInput
from acc_ray.core.roles import PinnedRole
from acc_ray.core.rules import Rule
from acc_ray.core.setpoints import BUDGET, with_values
from acc_ray.core.values import JsonObject
from acc_ray.governance import rego
from acc_ray.governance.changes import change
from acc_ray.governance.gate import check_patterns, reasons
from acc_ray.governance.replay import Candidate, History, Replay, action_of, question_of, replay
from acc_ray.governance.wasm import USERS_ENTRY, Instance, Policy, PolicyError
from acc_ray.journal.chain import artifact_digest
from acc_ray.journal.journal import Journal


@dataclass(frozen=True)
class Explanation:
    event: int
    agent: str
    action: str
    verdict: str
    why: str
    input: JsonObject | None
    data: JsonObject | None


def try_on_history(
    journal: Journal,
    role: str | None,
    rules: Sequence[Rule],
    setpoints: Mapping[str, object],
    policy: Path | None,
    after: int,
) -> Replay:
    control, cache = journal.control(), journal.home.path / "cache"
    roles = [control.declared_role(name) for name in ([role] if role else control.roles)]
    for rule in rules:
        _check_fits(rule, roles, cache)
    for each in roles[:1]:
        with_values(each, setpoints)
    if unread := [name for name in setpoints if name != "max_hops" and not name.startswith(BUDGET)]:
        raise BadInput(
            f"The gate does not read {unread[0]}, so no replay shows its effect. It reads budget.* and max_hops."
        )

    def amend(old: PinnedRole) -> PinnedRole:
        kept = old.but(rules=[rule for rule in old.rules if all(rule.id != new.id for new in rules)])
        return with_values(kept, setpoints).with_rules(rules)

    module, is_users = _module(policy, cache) if policy else (None, False)
    candidate = Candidate(amend if rules or setpoints else None, *((None, module) if is_users else (module, None)))
    return replay(journal, candidate, after, role)


def explain(journal: Journal, task_id: str) -> list[Explanation]:
    journal.task(task_id)
    history, found = History(journal, Candidate()), []
    for past in history.decisions(0, task_id):
        role, gate = history.gate(history.version_at(past.ruling.control), past.agent, past.task.request.role)
        action, given, ruling = action_of(role, past), question_of(role, past), past.ruling
        what = {"input": "model call", "output": "answer"}.get(action.kind, action.tool) if action else "answer"
        why = reasons(ruling) + ", and approved" * (ruling.verdict == "allow") if ruling.rule_ids else "no rule applies"
        found.append(
            Explanation(
                past.seq, past.agent, what, ruling.verdict, why, msgspec.to_builtins(given), gate.data if gate else None
            )
        )
    return found


def apply(journal: Journal, wasm: bytes | None, by: str | None) -> None:
    """None takes the user's policy out of force."""
    if wasm:
        rego.check_is_users(wasm, journal.home.path / "cache")
    signed = ev.PolicySigned(artifact_digest(wasm) if wasm else None, operator_name(by))
    change(journal, lambda control: [signed] * (control.users_policy != signed.artifact), [wasm] if wasm else [])


def _check_fits(rule: Rule, roles: Sequence[PinnedRole], cache: Path) -> None:
    """A rule that fits no role would seem to change nothing."""
    problems = []
    for role in roles:
        try:
            return check_patterns(Policy.load(cache), role.but(rules=[rule]))
        except BadInput as error:
            problems.append(f"{role.name}: {error}")
    raise BadInput(" ".join(problems[:3]) or "The collective has no role.")


def _module(path: Path, cache: Path) -> tuple[Policy, bool]:
    """And whether it is a user's policy, or else a whole constitution."""
    try:
        module = Policy.of(rego.built(path) or b"" if path.is_dir() else path.read_bytes(), cache)
        entries = Instance(module, {}).entry_points
    except (OSError, PolicyError, KeyError) as error:
        raise BadInput(f"{path} cannot be used: {error}") from None
    if entries.keys().isdisjoint([USERS_ENTRY, "acc/decision"]):
        raise BadInput(
            f"{path} is neither from `acc policy build` nor a constitution, with the entry point acc/decision."
        )
    return module, USERS_ENTRY in entries
