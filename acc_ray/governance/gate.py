"""The gate: (action, task) -> allow, ask or deny, with the rules that said so."""

import asyncio
import re
from collections.abc import Sequence
from functools import lru_cache

import msgspec
from msgspec.structs import astuple, replace

from acc_ray.core import events as ev
from acc_ray.core.budgets import SPENT, share_of
from acc_ray.core.control import Control
from acc_ray.core.decisions import Action
from acc_ray.core.errors import BadInput
from acc_ray.core.hosts import is_listed
from acc_ray.core.roles import READ_RESULT, RUN_PLAN, PinnedRole
from acc_ray.core.task import TaskState, cost
from acc_ray.core.values import JsonObject
from acc_ray.governance.wasm import USERS_ENTRY, Instance, Policy
from acc_ray.journal.journal import Journal

STOP, PLAN, ERROR = "A-stop", "A-plan", "A-error"
USERS = "U-"

MEANINGS = {
    "A-input": "the gate's input was malformed",
    ERROR: "the gate failed, which is a denial",
    STOP: "STOP ALL is in force",
    "A-grant": "the role has no such tool",
    PLAN: "PLAN mode describes actions and runs none",
    "A-mode": "the mode asks before this kind of effect",
    "A-risk": "the tool's risk is high",
    "A-taint": "the task has read untrusted text",
    "A-destination": "the task has read untrusted text, and the role does not list this destination",
    "A-egress": "the role's destinations do not list this one",
    "A-cycle": "that role has already worked on this task",
    "A-hops": "the work has been handed on as often as max_hops allows",
    SPENT: "its share of the task tree's budget does not cover this call",
    "K-001": "runtime evidence shows a program that may not run in the agent's pod",
    "K-002": "runtime evidence shows that a process's memory was opened in the agent's pod",
    "B-timeout": "the step's time is up",
    "B-steps": "the budget of steps is spent",
    "B-tokens": "the budget of tokens is spent",
    "B-seconds": "the budget of time is spent",
}


class GateInput(msgspec.Struct, frozen=True, gc=False, omit_defaults=True):
    kind: str
    tool: str
    args: JsonObject
    listed: bool  # the role's destinations list where the call goes
    mode: str
    tainted: bool
    approved: bool
    steps: int
    tokens: int
    millis: int
    now: int
    left: tuple[int, ...] = ()  # of each part of its share, once this call's prompt is paid for
    timeout: int | None = None
    cycle: bool | None = None  # these two for a call that hands work on
    hops: int | None = None
    upfront: int = 0
    principal: str | None = None  # only a user's own policy reads it


class _Decision(msgspec.Struct, gc=False):
    verdict: ev.Verdict
    rules: tuple[str, ...]


class _Found(msgspec.Struct, gc=False):
    result: _Decision


class _Wishes(msgspec.Struct, gc=False):
    deny: list[str]
    ask: list[str]


class _FoundWishes(msgspec.Struct, gc=False):
    result: _Wishes


_decode_wishes = msgspec.json.Decoder(tuple[_FoundWishes]).decode_lines
_decode = msgspec.json.Decoder(tuple[_Found]).decode_lines  # exactly one well-typed result each, or an error


class Gate:
    """For one role at one control version."""

    def __init__(
        self, policy: Policy, role: PinnedRole, control: Control, agent: str = "", users: Policy | None = None
    ) -> None:
        self._policy, self._users, self._version = policy, users, control.version
        self.data = gate_data(role, stopped=control.stop is not None)
        if evidence := control.evidence.get(agent):
            findings = msgspec.to_builtins(evidence.findings)
            self.data["evidence"] = {"findings": findings, "enforced": control.broken_by(agent) * evidence.enforced}
        self._instance: Instance | None = None
        self._users_instance: Instance | None = None
        self._queue: list[tuple[GateInput, asyncio.Future[ev.Ruling]]] = []

    def decide(self, given: GateInput) -> asyncio.Future[ev.Ruling]:
        """The questions of one turn of the event loop share one call into WASM."""
        loop = asyncio.get_running_loop()
        if not self._queue:
            loop.call_soon(self._decide_queue)
        self._queue.append((given, ruling := loop.create_future()))
        return ruling

    def decide_all(self, inputs: Sequence[GateInput]) -> list[ev.Ruling]:
        try:
            self._instance = self._instance or Instance(self._policy, self.data)
            results = _decode(self._instance.evaluate("acc/decision", inputs))
            rulings = [
                ev.Ruling(found.result.verdict, found.result.rules, given.now / 1000, self._version, "", given.upfront)
                for given, (found,) in zip(inputs, results, strict=True)
            ]
            if self._users is None:
                return rulings
            self._users_instance = self._users_instance or Instance(self._users, self.data)
            wishes = _decode_wishes(self._users_instance.evaluate(USERS_ENTRY, inputs))
            return [
                _narrowed(ruling, given, found.result)
                for ruling, given, (found,) in zip(rulings, inputs, wishes, strict=True)
            ]
        except Exception as error:  # noqa: BLE001 - any error is a denial, and the ruling is journaled
            self._instance = self._users_instance = None
            if len(inputs) > 1:  # of the input that caused it, and of no other
                return [self.decide_all([given])[0] for given in inputs]
            return [
                ev.Ruling("deny", (ERROR,), inputs[0].now / 1000, self._version, f"{type(error).__name__}: {error}")
            ]

    def _decide_queue(self) -> None:
        queue, self._queue = self._queue, []
        for (_, waiting), ruling in zip(queue, self.decide_all([given for given, _ in queue]), strict=True):
            if not waiting.cancelled():
                waiting.set_result(ruling)


def _narrowed(ruling: ev.Ruling, given: GateInput, wishes: _Wishes) -> ev.Ruling:
    """The user's policy has no way to say allow, and so none to weaken the constitution."""
    if ruling.verdict == "deny" or not (wishes.deny or wishes.ask):
        return ruling
    ids = tuple(sorted(USERS + re.sub(r"[^\w.-]", "_", id[:62]) for id in wishes.deny or wishes.ask))
    if wishes.deny:
        return replace(ruling, verdict="deny", rule_ids=ids)
    return replace(ruling, verdict="allow" if given.approved else "ask", rule_ids=(*ruling.rule_ids, *ids))


def users_policy(journal: Journal, control: Control) -> Policy | None:
    return _loaded(journal.artifact(digest), journal.home.path / "cache") if (digest := control.users_policy) else None


_loaded = lru_cache(4)(Policy.of)


def gate_input(
    role: PinnedRole, action: Action, task: TaskState, approved: bool, now: float, upfront: int = 0
) -> GateInput:
    tool = role.tool_named.get(action.tool) if action.kind == "tool" else None
    spent, timeout, hands_on = task.spent, task.request.timeout, tool is not None and bool(tool.to)
    return GateInput(
        action.kind,
        action.tool,
        action.args if action.kind in role.ruled else {},  # only rules read them, and they may be large
        bool(tool and tool.destination and is_listed(tool.place(action.args), role.destinations)),
        task.request.mode or role.mode,
        bool(task.taint),
        approved,
        spent.steps,
        spent.input_tokens + spent.output_tokens,
        int(spent.seconds * 1000),
        int(now * 1000),
        astuple(share - cost(spent) - ev.Share(tokens=upfront)) if (share := share_of(task, role)) else (),
        int(timeout * 1000) if timeout else None,
        not {*task.path}.isdisjoint(_roles_in(role, action)) if hands_on else None,
        task.hops(role.setpoints.max_hops) if hands_on else None,
        upfront,
        task.request.principal if role.has_policy else None,
    )


def _roles_in(role: PinnedRole, action: Action) -> Sequence[str]:
    if action.tool == RUN_PLAN:
        return [step["role"] for step in action.args["steps"]]
    return role.tool_named[action.tool].to or ()


def gate_data(role: PinnedRole, stopped: bool) -> JsonObject:
    rules: dict[str, dict[str, list[JsonObject]]] = {"tool": {}, "input": {}, "output": {}}
    for rule in role.rules:
        tests = [
            {"path": path.split("."), "op": operator, "operand": operand}
            for path, conditions in rule.when.items()
            for operator, operand in conditions.items()
        ]
        for subject in role.subjects_of(rule):
            rules[rule.on].setdefault(subject, []).append({"id": rule.id, "then": rule.then, "tests": tests})
    tools = {
        tool.name: {
            "effect": tool.effect,
            "risk": tool.risk,
            "network": tool.destination is not None,
            "hands_on": bool(tool.to),
            "fenced": tool.is_builtin and bool(tool.destination and role.destinations),
        }
        for tool in role.tools
    }
    budget = role.budget
    return {
        "stopped": stopped,
        "role": {
            "name": role.name,
            "mode": role.mode,
            "tools": tools | {READ_RESULT: {"effect": "read", "risk": "low", "network": False}},
            "budget": {"steps": budget.steps, "tokens": budget.tokens, "millis": int(budget.seconds * 1000)},
            "trust_workspace": role.trust_workspace,
            "rules": rules,
        },
    }


def check_patterns(policy: Policy, role: PinnedRole) -> None:
    for rule in role.rules:
        for pattern in (tests["matches"] for tests in rule.when.values() if "matches" in tests):
            found = Instance(policy, {}).evaluate("acc/valid_pattern", [pattern])
            if msgspec.json.decode(found) != [{"result": True}]:
                raise BadInput(
                    f"Rule {rule.id!r} of role {role.name!r}: {pattern!r} is not an RE2 pattern. "
                    "RE2 has no look-around and no back-references."
                )


def reasons(ruling: ev.Ruling) -> str:
    """Each rule by its id, with the meaning of the constitution's own."""
    named = ", ".join(f"rule {id} ({MEANINGS[id]})" if id in MEANINGS else f"rule {id}" for id in ruling.rule_ids)
    return f"{named}: {ruling.error}" if ruling.error else named
