"""`plan validate`, `run` and `watch`."""

import sys
import time
from pathlib import Path
from typing import Annotated

import typer

import acc_ray as acc
from acc_ray.cli.output import AsJson, Redrawn, note, say, say_json
from acc_ray.cli.work import Mode, Principal, TaskId, Untrusted, Wait, checked_options, report, text_of, with_agents
from acc_ray.core.errors import BadInput, NotFound, suggest

File = Annotated[Path, typer.Argument(help="The plan, as YAML or JSON.")]
Input = Annotated[str | None, typer.Option(help="For the first steps: text, a JSON list or object, or - to read it.")]


def validate(file: File) -> None:
    """Check a plan and its roles, and draw it. Nothing runs."""
    from acc_ray.client.plans import load_plan
    from acc_ray.client.setup import signed_roles
    from acc_ray.config.project import Project
    from acc_ray.core.drawing import lines

    plan, project = load_plan(file), Project.load()
    known = {*signed_roles(project.home(None, None)), *project.role_names(), *project.startable_roles()}
    for name in (name for name in plan.roles - known if "/" not in name):
        raise NotFound(f"{file}: there is no role {name!r}. {suggest(name, known)}")
    for name in (name for name in plan.roles & project.startable_roles() if not project.role(name).replicas):
        raise BadInput(f"{file}: role {name!r} has no agents. Raise its replicas.")
    say("\n".join([*lines(plan.nodes()), f"{file} is valid."]))


def run(
    file: File,
    input: Input = None,
    id: Annotated[str | None, typer.Option(help="With the same id, it goes on where it was.")] = None,
    principal: Principal = None,
    mode: Mode = None,
    untrusted: Untrusted = False,
    wait: Wait = False,
    as_json: AsJson = False,
) -> None:
    """Run a plan, show its progress and print its output."""
    from acc_ray.client.channel import new_id
    from acc_ray.client.plans import check_inputs, load_plan

    plan, value, plan_id = load_plan(file), value_of(input), new_id() if id is None else id
    options = checked_options(principal, mode, untrusted)
    check_inputs(plan, value)

    def work(team: "acc.Collective") -> int:
        running = team.submit_plan(plan, value, id=plan_id, **options)
        try:
            return _watch(running, wait, as_json)
        except KeyboardInterrupt:
            running.cancel()
            note(f"Plan {running.id} is {running.state}.")
            raise

    raise typer.Exit(with_agents(plan.roles, work))


def watch(task_id: TaskId, wait: Wait = False, as_json: AsJson = False) -> None:
    """Show a plan's progress until it ends, and print its output."""
    from acc_ray.core.events import ENDED

    def work(team: "acc.Collective") -> int:
        if not isinstance(task := team.task(task_id), acc.PlanRun):
            raise BadInput(f"Task {task_id} is no plan. `acc result {task_id}` prints its answer.")
        return _watch(task, wait, as_json)

    team = acc.connect(attach=False)
    task = team.task(task_id)
    raise typer.Exit(with_agents((), work) if isinstance(task, acc.PlanRun) and task.state not in ENDED else work(team))


def value_of(given: str | None) -> object:
    from acc_ray.core.values import parse_json

    text = None if given is None else text_of(given)
    try:
        return parse_json(text) if text and text.lstrip().startswith(("[", "{")) else text
    except ValueError:
        return text


def _watch(plan: "acc.PlanRun", wait: bool, as_json: bool) -> int:
    note(f"Plan {plan.id}")
    screen, pause, is_settled = Redrawn(), 0.05, False
    while not is_settled:
        is_settled, began = plan.wait(pause, through_approvals=wait), time.monotonic()
        if is_settled or sys.stderr.isatty():
            screen.draw(plan.picture())
        pause = max(0.25, 10 * (time.monotonic() - began))
    if as_json:
        import msgspec

        say_json(msgspec.to_builtins(plan.peek()) | {"steps": plan.steps})
    return report(plan, wait, as_json, is_printed=as_json)
