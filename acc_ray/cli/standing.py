"""`schedule` and `objective`."""

from collections.abc import Callable, Collection
from pathlib import Path
from typing import Annotated

import typer

import acc_ray as acc
from acc_ray.cli.output import AsJson, note, say, say_json, say_rows, show
from acc_ray.cli.plans import value_of
from acc_ray.cli.work import Mode, Principal, Wait, checked_options, journal_with, report, text_of, with_agents
from acc_ray.core.errors import BadInput

Name = Annotated[str, typer.Argument(metavar="NAME")]
Commands = dict[str, Callable[..., None]]


def add(
    name: Name,
    cron: Annotated[str, typer.Argument(help="Minute, hour, day, month and weekday, in quotes: '0 7 * * 1-5'.")],
    role: Annotated[str | None, typer.Argument(help="The role that does each run.")] = None,
    text: Annotated[str | None, typer.Argument(metavar="[INPUT]", help="Its input.")] = None,
    plan: Annotated[Path | None, typer.Option(help="Run this plan instead.")] = None,
    input: Annotated[str | None, typer.Option(help="The plan's input.")] = None,
    timezone: Annotated[str, typer.Option(help="Such as Europe/Oslo.")] = "UTC",
    principal: Principal = None,
    mode: Mode = None,
) -> None:
    """Run a task or a plan at set times. It replaces a schedule of that name."""
    from acc_ray.client.plans import load_plan
    from acc_ray.client.standing import on_cron

    on_cron(name, cron, timezone)
    if (role or text) if plan else (input or not (role and text)):
        raise BadInput("Give either a role and its input, or --plan and perhaps --input.")
    work, value = load_plan(plan) if plan else role or "", value_of(input) if plan else text_of(text or "")
    options = checked_options(principal, mode, False)
    roles = [work] if isinstance(work, str) else work.roles
    _establish(roles, lambda team: team.schedule(name, cron, work, value, timezone=timezone, **options))


def new(
    goal: Annotated[str, typer.Argument(help="What is to be reached.")],
    name: Annotated[str | None, typer.Option(help="It replaces an objective of this name.")] = None,
    role: Annotated[str, typer.Option(help="Who pursues it.")] = "assistant",
    every: Annotated[float, typer.Option(help="Seconds between two runs.")] = 300,
    steps: Annotated[int | None, typer.Option(help="Model calls, over all runs. [default: 100]")] = None,
    tokens: Annotated[int | None, typer.Option(help="Over all runs. [default: 200000]")] = None,
    principal: Principal = None,
    mode: Mode = None,
) -> None:
    """Have a role work towards a goal again and again, until it is met or its budget is spent."""
    budget = acc.Budget().but(
        **{key: limit for key, limit in (("steps", steps), ("tokens", tokens)) if limit is not None}
    )
    options = checked_options(principal, mode, False)
    _establish([role], lambda team: team.objective(goal, name=name, role=role, every=every, budget=budget, **options))


def run_once(name: Name, wait: Wait = False, as_json: AsJson = False) -> None:
    """Do one more run now, and print its answer."""
    task = acc.connect(attach=False).schedules()[name].run_once()
    raise typer.Exit(with_agents((), lambda team: report(team.task(task.id), wait, as_json)))


def steering(kind: str, ending: str) -> Commands:
    """The commands that both kinds have."""

    def known() -> "dict[str, acc.StandingTask]":
        team = acc.connect(attach=False)
        return team.schedules() if kind == "schedule" else team.objectives()

    def list_all(as_json: AsJson = False) -> None:
        """List them."""
        say_rows(f"{kind.title()}s", [task.status() for task in known().values()], as_json, f"There is no {kind}.")

    def show_one(name: Name, as_json: AsJson = False) -> None:
        """Show one, with its last runs."""
        task = known()[name]
        say_json(vars(task.status()) | {"last_runs": task.runs()}) if as_json else show(task.tables())

    def pause(name: Name) -> None:
        """Start no more runs for now."""
        known()[name].pause()
        say(f"{name} is paused.")

    def resume(name: Name) -> None:
        """Go on after a pause, or with a fresh budget."""
        known()[name].resume()
        say(f"{name} goes on.")

    def end(name: Name) -> None:
        """End it, and cancel a run that is under way."""
        (task := known()[name]).cancel()
        say(f"{name} has ended as {task.status().state}.")

    return {"list": list_all, "show": show_one, "pause": pause, "resume": resume, ending: end}


def _establish(roles: Collection[str], make: Callable[["acc.Collective"], "acc.StandingTask"]) -> None:
    status = make(team := journal_with(roles)).status()
    say(f"{status.name} is {status.state}" + (f", next at {status.next_run}." if status.next_run else "."))
    if not team.status().running:
        note("It runs only while the collective is up. Start that with `acc up`.")
