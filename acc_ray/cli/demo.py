"""`acc demo`: a support desk on the embedded model. The model's replies are its own."""

import os
import signal
import tempfile
import time
from pathlib import Path
from typing import Literal

import typer

import acc_ray as acc
from acc_ray.cli.output import say
from acc_ray.core.errors import AccError

PATIENCE = 180  # seconds for one task, on a slow machine
ORDERS = {"A17": "shipped on Monday and arrives tomorrow", "B42": "was delivered", "C08": "is being packed"}
INSTRUCTIONS = """\
Use one tool, then tell the customer its result in one short sentence.

Example:
Where is order Z9?
{"tool": "order_status", "arguments": {"order": "Z9"}}
Result of order_status: Order Z9 has left our store.
{"answer": "Your order Z9 has left our store."}

Example:
Refund 30 dollars for order Y3, it is torn.
{"tool": "refund", "arguments": {"order": "Y3", "dollars": 30}}
Result of refund: Refunded 30 dollars for order Y3.
{"answer": "We have refunded 30 dollars for order Y3."}"""


def demo(context: typer.Context) -> None:
    """See tools, an approval, a crash and the journal at work. Needs no input."""
    from acc_ray.config.project import Project

    began, model = time.monotonic(), acc.Model(model=Project.load().embedded_model(), max_tokens=80)
    with tempfile.TemporaryDirectory(prefix="acc-demo-") as folder:
        bank, home = Path(folder, "bank"), context.obj.home or Path(folder, "home")  # not ACC_HOME: that is in use
        bank.mkdir()
        say("Starting Ray, an arbiter, an observer, a support agent and a small model on this machine's processor.")
        with acc.start("demo", [_support(bank)], model, home=home, config=os.devnull, headless=False) as team:
            _question(team)
            _refund(team, bank)
            _crash(team)
            say("\n4. Every step is in a signed, hash-linked journal.")
        verification = team.verify()
        say(f"   {verification}")
    if not verification.ok:
        raise typer.Exit(1)
    say(f'\nDone in {time.monotonic() - began:.0f} s. Next: acc init, then acc run assistant "Say hello"')


def _support(bank: Path) -> "acc.Role":
    @acc.tool(effect="read")
    def order_status(order: Literal["A17", "B42", "C08"]) -> str:
        """Find where an order is."""
        time.sleep(1)  # a slow warehouse, which leaves time to kill the agent
        return f"Order {order} {ORDERS[order]}."

    @acc.tool(effect="write", idempotent=True)
    def refund(ctx: acc.Context, order: Literal["A17", "B42", "C08"], dollars: int) -> str:
        """Give money back."""
        (bank / ctx.idempotency_key).write_text(f"{order} {dollars}")
        return f"Refunded {dollars} dollars for order {order}."

    return acc.Role(
        "support",
        purpose="You are a shop's support agent.",
        instructions=INSTRUCTIONS,
        tools=[order_status, refund],
        rules=[acc.Rule("big-refund", tool="refund", when={"dollars": {"gt": 100}}, then="ask")],
        budget=acc.Budget(steps=6),
    )


def _question(team: "acc.Collective") -> None:
    say("\n1. The agent answers with a tool.")
    _show(_ask(team, "Where is order A17?", "order_status").result(PATIENCE))


def _refund(team: "acc.Collective", bank: Path) -> None:
    say("\n2. A large refund waits for a person.")
    task = _ask(team, "Refund 450 dollars for order B42, it arrived broken.", "refund")
    _until(task, "decision.requested")
    decision = team.decisions()[0]
    say(f"   gate      {decision.summary} Arguments: {decision.args}")
    say(f"   bank      refunds paid: {len(list(bank.iterdir()))}")
    say("   operator  approves (the demo does it for you; you would run `acc oversight approve`)")
    team.approve(decision, by="demo")
    _show(task.result(PATIENCE))
    say(f"   bank      refunds paid: {len(list(bank.iterdir()))}")


def _crash(team: "acc.Collective") -> None:
    say("\n3. The agent is killed in the middle of a task.")
    task = _ask(team, "Where is order C08?", "order_status")
    _until(task, "tool.intended")
    (victim,) = team.agents()
    assert victim.pid
    os.kill(victim.pid, signal.SIGKILL)
    say(f"   kill -9   {victim.id}, process {victim.pid}, while its tool runs")
    _until(task, "task.claimed")
    say(f"   restart   {victim.id}, now process {team.agents()[0].pid}, reads the journal and carries on")
    _show(task.result(PATIENCE))


def _ask(team: "acc.Collective", message: str, tool: str) -> "acc.Task":
    say(f"   customer  {message}")
    return team.submit("support", message, require=[tool])


def _until(task: "acc.Task", kind: str) -> None:
    if not any(record.kind == kind for record in task.follow()):
        raise AccError(f"The demo expected {kind}, and the model took another way: {task.peek()}")


def _show(result: "acc.Result") -> None:
    for call in result.tool_calls:
        say(f"   tool      {call.tool} {call.args} -> {call.result}")
    say(f"   agent     {result.output}")
