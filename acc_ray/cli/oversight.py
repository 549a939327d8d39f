"""`oversight`, `stop` and `resume`. They write to the journal, and need nothing running."""

from typing import Annotated, Literal

import typer

import acc_ray as acc
from acc_ray.cli.output import AsJson, say, say_json, show

DecisionId = Annotated[str, typer.Argument(metavar="DECISION")]
Reason = Annotated[str, typer.Option(help="Why. It is journaled.")]
By = Annotated[str | None, typer.Option(help="Your name, instead of the system's user name.")]


def overview(context: typer.Context, as_json: AsJson = False) -> None:
    if context.invoked_subcommand is None:
        pending(as_json)


def pending(as_json: AsJson = False) -> None:
    """List the open decisions, with their arguments in full."""
    decisions = acc.connect(attach=False).decisions()
    if as_json:
        say_json(list(decisions))
    elif decisions:
        show(decisions.tables())
        say("\nAnswer with `acc oversight approve ID`, `reject ID` or, if in doubt, `resolve ID retry|done|fail`.")
    else:
        say("No decision is open.")


def approve(decision: DecisionId, reason: Reason = "", by: By = None) -> None:
    """Let the action go ahead, once."""
    team = acc.connect(attach=False)
    _confirm(team, "Approved", team.approve(decision, reason, by=by))


def reject(decision: DecisionId, reason: Reason = "", by: By = None) -> None:
    """Refuse the action. The model is told the reason."""
    team = acc.connect(attach=False)
    _confirm(team, "Rejected", team.reject(decision, reason, by=by))


def resolve(
    decision: DecisionId, outcome: Literal["retry", "done", "fail"], reason: Reason = "", by: By = None
) -> None:
    """Settle a call in doubt: run it again, take it as done, or fail its task."""
    team = acc.connect(attach=False)
    _confirm(team, "Resolved", team.resolve(decision, outcome, reason, by=by))


def stop(reason: Reason = "", by: By = None) -> None:
    """STOP ALL: hold every task where it is, until `acc resume`."""
    team = acc.connect(attach=False)
    team.stop_all(reason, by=by)
    say(f"STOP ALL is in force for {team.name}. Calls that had begun finish; no other starts until `acc resume`.")


def resume(by: By = None) -> None:
    """Lift STOP ALL."""
    team = acc.connect(attach=False)
    team.resume(by=by)
    say(f"STOP ALL is lifted for {team.name}.")


def _confirm(team: "acc.Collective", done: str, task: "acc.Task") -> None:
    when = "goes on" if team.status().running else f"goes on at the next start, such as `acc result {task.id}`"
    say(f"{done}. Task {task.id} {when}.")
