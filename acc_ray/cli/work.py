"""`run`, `map`, `result`, `retry` and `cancel`."""

import os
import sys
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import acc_ray as acc
from acc_ray.cli import specs
from acc_ray.cli.output import AsJson, note, say, say_json
from acc_ray.core.errors import AccError, BadInput, JournalError, NotFound, NotRunning

if TYPE_CHECKING:
    from acc_ray.client.channel import PlanOptions

STOPPED = "stopped"  # a file beside the journal, which changes whenever a person stops the collective

Role = Annotated[str, typer.Argument(help="The role that does the work, or auto to have one picked.")]
TaskType = Annotated[
    str | None, typer.Option(help="With auto: prefer the roles that list this among their task_types.")
]
TaskId = Annotated[str, typer.Argument(metavar="TASK")]
Principal = Annotated[str | None, typer.Option(help="On whose behalf.")]
Mode = Annotated[str | None, typer.Option(help="Narrow the role's mode: PLAN, ASK_PERMISSIONS or ACCEPT_EDITS.")]
Untrusted = Annotated[bool, typer.Option("--untrusted", help="The input taints the task.")]
Wait = Annotated[bool, typer.Option("--wait", help="Wait through approvals instead of exiting.")]


def run(
    role: Annotated[str, typer.Argument(help="The role that does the work, auto, or an ADL spec's file.")],
    input: Annotated[str | None, typer.Argument(help="The text, or - for standard input.")] = None,
    id: Annotated[str | None, typer.Option(help="The same id and input give the same task, done once.")] = None,
    session: Annotated[str | None, typer.Option(help="Continue this conversation.")] = None,
    image: Annotated[list[Path] | None, typer.Option(help="Attach a PNG, JPEG, GIF or WebP file.")] = None,
    task_type: TaskType = None,
    principal: Principal = None,
    mode: Mode = None,
    untrusted: Untrusted = False,
    wait: Wait = False,
    as_json: AsJson = False,
    task: Annotated[str | None, typer.Option(help="For a spec: in place of its task.")] = None,
    inputs: Annotated[list[str] | None, typer.Option("--input", help="For a spec: KEY=VALUE or KEY=@FILE.")] = None,
    input_file: Annotated[Path | None, typer.Option(help="For a spec: inputs as a JSON object.")] = None,
    output_file: Annotated[Path | None, typer.Option(help="For a spec: gets the answer, on success.")] = None,
    skip: Annotated[bool, typer.Option("--skip-if-output-exists", help="For a spec.")] = False,
    resume: specs.Resume = None,
    binding: specs.Binding = None,
    workspace: Annotated[str | None, typer.Option(help="For a spec: a folder that a run's steps share.")] = None,
    raw_out: Annotated[Path | None, typer.Option(help="For a spec: a file to add its events to.")] = None,
    ndjson: Annotated[bool, typer.Option("--ndjson-stdout", help="For a spec: print whole events.")] = False,
    _: Annotated[bool, typer.Option("--no-staleness-check", hidden=True)] = False,
) -> None:
    """Do one task and print its answer."""
    from acc_ray.client.channel import new_id
    from acc_ray.client.images import read_images
    from acc_ray.core.values import checked_input

    files = (input_file, output_file, skip, resume or session, binding, workspace, raw_out)
    if specs.is_spec(role):
        if input or image:
            raise BadInput("A spec has its own task, and takes no image. Use --input KEY=VALUE, or --task.")
        spec_run = specs.Run(Path(role), task, inputs or (), *files, ndjson or as_json)
        raise typer.Exit(spec_run.perform(id, {**checked_options(principal, mode, untrusted)}, wait))
    if input is None or any([task, inputs, input_file, output_file, skip, resume, binding, workspace, raw_out, ndjson]):
        raise BadInput("Give a role and its input, or a spec's .yaml file and the options for a spec.")
    text = text_of(input)
    task_id, options = new_id() if id is None else id, checked_options(principal, mode, untrusted)
    checked_input(text)
    images = read_images(image or ())

    def work(team: "acc.Collective") -> int:
        states = {agent.state for agent in team.agents() if agent.role == role}
        if role in team.roles() and not states:
            raise BadInput(team._channel.role(role).why_idle)
        if states == {"isolated"}:
            note(f"Every agent of {role} is isolated, so this waits for `acc agent isolate --lift`.")
        task = team.submit(role, text, id=task_id, session=session, images=images, task_type=task_type, **options)
        if (chosen := task.peek().role) != role:
            note(f"Routed to {chosen}.")
        try:
            return report(task, wait, as_json)
        except KeyboardInterrupt:
            task.cancel()
            note(f"Task {task.id} is {task.state}. {task.peek().detail}")
            raise

    raise typer.Exit(with_agents([role], work))


def map_file(
    role: Role,
    file: Annotated[Path, typer.Argument(help="CSV, JSON Lines or Parquet.")],
    column: Annotated[str, typer.Option(help="The column that holds each task's input.")],
    output: Annotated[Path, typer.Option(help="Gets every row with its result; the ending picks the format.")],
    concurrency: Annotated[int, typer.Option(min=1, max=10_000, help="Tasks in flight.")] = 64,
    name: Annotated[str | None, typer.Option(help="The batch's name. A new name does every row afresh.")] = None,
    retry_failed: Annotated[bool, typer.Option("--retry-failed", help="Reopen rows that failed before.")] = False,
    principal: Principal = None,
    mode: Mode = None,
    untrusted: Untrusted = False,
) -> None:
    """Do one task for each row of a file. Run it again to resume."""
    from acc_ray.client.map_file import FileJob
    from acc_ray.config.storage import job_folder

    job, options = FileJob.read(role, file, column, output, name), checked_options(principal, mode, untrusted)

    def work(team: "acc.Collective") -> int:
        batch = team.map(role, job.inputs.values(), ids=job.inputs, name=job.name, concurrency=concurrency, **options)
        job.write(batch.retry_failed(concurrency) if retry_failed else batch)
        empty = f", {count} skipped as empty" if (count := job.ids.count(None)) else ""
        say(f"Wrote {output}: {batch.summary()}{empty}.")
        if job_folder(output):
            note("Ray removes that file with the job. Submit again with a lasting --output: no row is done twice.")
        if batch.reused:
            note(f"{batch.reused} rows come from an earlier run. To do them afresh, give a new --name.")
        if first := next((result for result in batch if result.state != "completed"), None):
            advice = "See `acc oversight`, then run this again" if first.state == "waiting" else "Try --retry-failed"
            note(f"Task {first.task_id} is {first.state}. {first.detail} {advice}.")
        return 1 if first else 0

    try:
        raise typer.Exit(with_agents([role], work))
    except (KeyboardInterrupt, JournalError):
        note("Interrupted. Finished rows are kept: run the same command again to go on.")
        raise


def result(task_id: TaskId, wait: Wait = False, as_json: AsJson = False) -> None:
    """Print a task's answer. An open task is seen through first."""
    from acc_ray.core.events import ENDED

    task = acc.connect(attach=False).task(task_id)
    if task.state not in ENDED:
        raise typer.Exit(with_agents((), lambda team: report(team.task(task_id), wait, as_json)))
    raise typer.Exit(report(task, wait, as_json))


def retry(task_id: TaskId, wait: Wait = False, as_json: AsJson = False) -> None:
    """Reopen a failed or blocked task, and print its answer."""
    acc.connect(attach=False).task(task_id).retry()
    result(task_id, wait, as_json)


def cancel(task_id: TaskId) -> None:
    """Cancel a task and all below it, and close their approvals."""
    from acc_ray.core.events import ENDED

    task = acc.connect(attach=False).task(task_id)
    task.cancel()
    later = task.state not in ENDED
    say(f"Task {task.id} is {task.state}" + (", and will end as cancelled." if later else "."))


def text_of(given: str) -> str:
    from acc_ray.core.values import MAX_INPUT_BYTES

    return sys.stdin.buffer.read(MAX_INPUT_BYTES + 1).decode(errors="surrogateescape") if given == "-" else given


def checked_options(principal: str | None, mode: str | None, untrusted: bool) -> "PlanOptions":
    from acc_ray.core.roles import checked_mode

    return {"principal": principal, "mode": mode and checked_mode(mode), "untrusted": untrusted}


def with_agents(roles: Collection[str], work: Callable[["acc.Collective"], int]) -> int:
    """Use the running collective, else start it for the duration. Work has fixed ids, so it can begin twice."""
    from acc_ray.config.project import DEFAULT_ROLE, Project
    from acc_ray.core.roles import ANY_ROLE

    roles = [role for role in roles if "/" not in role]
    try:
        known = acc.connect(attach=False)
    except NotFound:
        known = None
    if known and (status := known.status()).running:
        if (absent := {*roles} - {*known.roles(), ANY_ROLE}) and absent <= Project.load().startable_roles():
            acc.start(roles=sorted(absent)).close()
        stopped = known._journal.db.read_file(STOPPED)
        with known:
            try:
                return work(known)
            except NotRunning:  # go on only if it was another command's, and ended with that one
                if not status.ends_with_its_starter or known._journal.db.read_file(STOPPED) != stopped:
                    raise
    project = Project.load()
    names = project.role_names()
    signed = known.roles() if known else []
    names += [
        role for role in roles if role not in names and (project.has_role(role) or role not in [*signed, ANY_ROLE])
    ]
    if not (names or signed):
        names = [DEFAULT_ROLE]
    with acc.start(roles=names) as team:
        return work(team)


def stop_for_good(team: "acc.Collective", drain: float) -> None:
    """A command that waits for it does not start it again."""
    with suppress(OSError, AccError):  # a full disk must not prevent a stop
        team._journal.db.write_file(STOPPED, os.urandom(8))
    team.stop(drain)


def journal_with(roles: Collection[str]) -> "acc.Collective":
    """A handle on the journal, after a start if the collective or one of these roles is new."""
    with suppress(NotFound):
        if {role for role in roles if "/" not in role} <= {*(team := acc.connect(attach=False)).roles()}:
            return team
    with_agents(roles, lambda team: 0)
    return acc.connect(attach=False)


def report(task: "acc.Task", wait: bool, as_json: bool, is_printed: bool = False, advise: bool = True) -> int:
    printed = ""
    with suppress(acc.TaskError, acc.TaskWaiting):
        try:
            for text in task.stream(wait=wait):
                say(printed := "" if as_json else text, end="")
        finally:
            if printed and not printed.endswith("\n"):
                say()
    found = task.peek()
    if as_json and not is_printed:
        say_json(found)
    try:
        if task.checked(found).detail:
            note(found.detail)
    except acc.TaskWaiting as waiting:
        where = "peers list" if "The link to" in found.detail else "oversight"
        note(f"{waiting}" + f"\nSee `acc {where}`. Afterwards, `acc result {task.id}` prints the answer." * advise)
    except acc.TaskError as error:
        note(str(error))
    return {"completed": 0, "cancelled": 130}.get(found.state, 1)
