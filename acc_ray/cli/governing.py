"""`setpoints`, `rules`, `agent` and `evidence`. They write to the journal, and need no arbiter."""

from pathlib import Path
from typing import Annotated

import typer

import acc_ray as acc
from acc_ray.cli.output import AsJson, note, say, say_rows
from acc_ray.cli.oversight import By, Reason
from acc_ray.core.errors import BadInput, NotFound

Role = Annotated[str, typer.Argument(metavar="ROLE")]
Agent = Annotated[str, typer.Argument(metavar="AGENT")]
Names = Annotated[list[str] | None, typer.Argument(metavar="[NAME]...")]
RULE_HELP = "A YAML file, or YAML such as '{id: big, tool: refund, when: {cents: {gt: 100}}, then: ask}'."


def get(role: Role, names: Names = None, as_json: AsJson = False) -> None:
    """Show a role's setpoints as they are in force."""
    from acc_ray.core.errors import suggest

    found = acc.connect(attach=False).role(role).get()
    if unknown := [name for name in names or () if name not in found]:
        raise NotFound(f"There is no setpoint {unknown[0]!r}. {suggest(unknown[0], found)}")
    say_rows(f"Setpoints of {role}", [found[name] for name in names or found], as_json)


def set_values(
    role: Role,
    values: Annotated[list[str], typer.Argument(metavar="NAME=VALUE...")],
    reason: Reason = "",
    by: By = None,
) -> None:
    """Change setpoints, live. They outrank the role's files until they are reset."""
    acc.connect(attach=False).role(role).set(given := assignments(values), reason=reason, by=by)
    get(role, [*given])


def pin(
    role: Role, names: list[str], off: Annotated[bool, typer.Option("--off", help="Unpin.")] = False, by: By = None
) -> None:
    """Keep the tuner off these setpoints."""
    acc.connect(attach=False).role(role).pin(*names, pinned=not off, by=by)
    get(role, names)


def reset(role: Role, names: Names = None, by: By = None) -> None:
    """Go back to the role's own values: for these, or for all."""
    acc.connect(attach=False).role(role).reset(*names or (), by=by)
    get(role, names)


def list_rules(role: Role, as_json: AsJson = False) -> None:
    """List a role's rules as they are in force."""
    say_rows(f"Rules of {role}", acc.connect(attach=False).role(role).rules(), as_json, "It has no rule.")


def add(role: Role, rule: Annotated[str, typer.Argument(help=RULE_HELP)], by: By = None) -> None:
    """Add a rule, live. Once this returns, no call is cleared without it."""
    acc.connect(attach=False).role(role).add_rule(found := rule_in(rule), by=by)
    say(f"Rule {found.id} is in force for {role}.")


def remove(role: Role, id: str, by: By = None) -> None:
    """Withdraw a rule that was added live or learned."""
    acc.connect(attach=False).role(role).remove_rule(id, by=by)
    say(f"Rule {id} is withdrawn.")


def list_agents(as_json: AsJson = False) -> None:
    """Show each agent's level, its score as a rogue, and why."""
    shown = ("id", "state", "level", "generation", "score", "drift", "why")
    agents = acc.connect(attach=False).agents()
    say_rows("Agents", [{name: getattr(agent, name) for name in shown} for agent in agents], as_json, "There are none.")


def nudge(agent: Agent, text: str, by: By = None) -> None:
    """Add a line to one agent's system prompt. Empty text takes it away."""
    acc.connect(attach=False).agent(agent).nudge(text, by=by)
    say(f"{agent} is {'nudged' if text.strip() else 'no longer nudged'}.")


def level(
    agent: Agent, level: Annotated[int, typer.Argument(min=0, max=5)], reason: Reason = "", by: By = None
) -> None:
    """Put an agent on a level of the ladder. Level 5 retires it, for a successor."""
    from acc_ray.core.ladder import LEVELS

    acc.connect(attach=False).agent(agent).set_level(level, reason, by=by)
    say(f"{agent} is at level {level}: {LEVELS[level]}.")


def isolate(
    agent: Agent,
    lift: Annotated[bool, typer.Option("--lift", help="Let it work again.")] = False,
    reason: Reason = "",
    by: By = None,
) -> None:
    """Take all work from an agent."""
    acc.connect(attach=False).agent(agent).isolate(reason, lift=lift, by=by)
    say(f"{agent} {'takes work again' if lift else 'is isolated. Its tasks go to its siblings, or wait'}.")


def ingest(
    file: Annotated[typer.FileBinaryRead, typer.Argument(help="JSON Lines, or - for a stream on standard input.")],
    enforce: Annotated[
        bool | None, typer.Option("--enforce/--observe", help="By default, compliance.runtime_enforce.")
    ] = None,
) -> None:
    """Take in events of Falco, Tetragon, RHACS or NetObserv."""
    from acc_ray.client.event_lines import batches
    from acc_ray.config.project import Project

    team, settings = acc.connect(attach=False), Project.load().settings.compliance
    events = unreadable = elsewhere = 0
    enforce = settings.runtime_enforce if enforce is None else enforce
    for batch in batches(file):
        found = team.ingest_evidence(batch, enforce=enforce, programs=settings.runtime_programs)
        events, unreadable, elsewhere = (
            events + found.events,
            unreadable + found.unreadable,
            elsewhere + found.elsewhere,
        )
        for rule, count in found.broken.items():
            note(f"Events that break {rule}, which is {'enforced' if enforce else 'only observed'}: {count}.")
    if events == unreadable > 0:
        raise BadInput("No line is an event of Falco, Tetragon, RHACS or NetObserv. Give one JSON object a line.")
    say(f"Read {events} events: {elsewhere} of pods with no agent, and {unreadable} unreadable.")


def show(agent: Agent, as_json: AsJson = False) -> None:
    """List the runtime evidence that stands for an agent."""
    found = acc.connect(attach=False).agent(agent).findings()
    rows = [{"source": each.source, "hook": each.hook, "target": each.target, "breaks": each.rule} for each in found]
    say_rows(f"Evidence for {agent}", rows, as_json, "There is none.")


def clear(agent: Agent, by: By = None) -> None:
    """Set the evidence against an agent aside, once it has been looked into."""
    acc.connect(attach=False).agent(agent).clear_findings(by=by)
    say(f"No evidence stands against {agent}.")


def assignments(words: list[str]) -> dict[str, object]:
    if wrong := [word for word in words if "=" not in word]:
        raise BadInput(f"Write NAME=VALUE, not {wrong[0]!r}.")
    return {name.strip(): value.strip() for name, _, value in (word.partition("=") for word in words)}


def rule_in(given: str) -> "acc.Rule":
    from acc_ray.config.files import mapping_in, read_mapping

    return acc.Rule(**mapping_in(given, "The rule") if given.lstrip().startswith("{") else read_mapping(Path(given)))
