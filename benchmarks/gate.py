"""Microseconds for one decision of the gate, from the action to the ruling."""

import json
import statistics
import time

from acc_ray.core import events as ev
from acc_ray.core.control import Control
from acc_ray.core.decisions import Action
from acc_ray.core.models import Model
from acc_ray.core.roles import PinnedRole, ToolSpec
from acc_ray.core.rules import Rule
from acc_ray.core.task import begin
from acc_ray.governance.gate import Gate, gate_input
from acc_ray.governance.wasm import Policy


def tool(name, effect, **properties):
    return ToolSpec(name, effect=effect, parameters={"properties": properties})


ROLE = PinnedRole(
    "clerk",
    model=Model(),
    tools=[tool("lookup", "read", key={}), tool("refund", "write", order={}, cents={}), tool("mail", "write", to={})],
    rules=[
        Rule("big-refund", tool="refund", when={"cents": {"gt": 10_000}}, then="ask"),
        Rule("outsiders", tool="mail", when={"to": {"matches": r"@(gmail|yahoo)\.com$"}}, then="deny"),
    ],
)
CASES = {
    "model call": (Action("input", "input", "input", {}), "allow"),
    "tool call": (Action("tool", "1.0", "lookup", {"key": "k17"}), "allow"),
    "answer": (Action("output", "output#2", "output", {}), "allow"),
    "tool call, numeric rule": (Action("tool", "1.0", "refund", {"order": "A1", "cents": 25_000}), "ask"),
    "tool call, pattern rule": (Action("tool", "1.0", "mail", {"to": "someone@gmail.com"}), "deny"),
}


def measure(rounds=9, decisions=2048, together=1):
    gate = Gate(Policy.load(), ROLE, Control())
    task = begin("t", ev.TaskAccepted(ev.Request("clerk", "Please look up k17")))
    figures = {}
    for name, (action, verdict) in CASES.items():
        times = []
        for _ in range(rounds):
            began = time.perf_counter()
            for _ in range(decisions // together):
                ruling, *_ = gate.decide_all(
                    [gate_input(ROLE, action, task, False, time.time()) for _ in range(together)]
                )
            times.append((time.perf_counter() - began) / decisions * 1e6)
        assert ruling.verdict == verdict, ruling
        figures[name] = round(statistics.median(times), 1)
    return figures


if __name__ == "__main__":
    print(json.dumps({"alone": measure(), "16 together": measure(together=16)}, indent=2))
