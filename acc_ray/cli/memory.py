"""`memory search`, `remember`, `ingest`, `stats`, `learn`, `forget` and `rebuild`, and `feedback`."""

from pathlib import Path
from typing import Annotated

import typer

import acc_ray as acc
from acc_ray.cli.output import AsJson, note, say, say_json, show
from acc_ray.cli.oversight import By, Reason
from acc_ray.core.errors import BadInput, NotFound, NotRunning

Principal = Annotated[str | None, typer.Option(help="Whose memory.")]
Shared = Annotated[bool, typer.Option("--shared", help="For every principal of the role.")]


def search(
    role: str,
    query: str,
    principal: Principal = None,
    k: Annotated[int, typer.Option("-k", help="How many.")] = 10,
    documents: Annotated[bool, typer.Option("--documents", help="Search the documents instead.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show what a role's memory has on a query."""
    with _running() as team:
        team.index_memory()
        found = team.memory(role, principal).recall(query, k, documents=documents)
    if as_json:
        say_json([*found])
    else:
        show(found.tables()) if found else say("Nothing was found.")


def remember(
    role: str,
    texts: list[str],
    principal: Principal = None,
    source: Annotated[str, typer.Option(help="A name by which to forget them.")] = "remembered",
    shared: Shared = False,
) -> None:
    """Tell a role things that its tasks can recall."""
    with _running() as team:
        team.memory(role, principal).remember(texts, source=source, shared=shared)
    say(f"Remembered {len(texts)}.")


def ingest(role: str, files: list[Path], principal: Principal = None, shared: Shared = False) -> None:
    """Add text, Markdown, HTML or PDF files to a role's documents."""
    with _running() as team:
        for file in files:
            say(f"{file}: {team.memory(role, principal).ingest(file, shared=shared)} passages.")


def stats(role: Annotated[str | None, typer.Argument()] = None, as_json: AsJson = False) -> None:
    """Show the calls and tokens that each role's learning has saved."""
    team = acc.connect(attach=False)
    found = [team.memory(name).stats() for name in ([role] if role else team.roles())]
    say_json(found) if as_json else show(table for each in found for table in each.tables())


def learn(role: str, as_json: AsJson = False) -> None:
    """Consolidate notes and calibrate the role's reflex now."""
    with _running() as team:
        found = team.learn(role)
    say_json(found) if as_json else show(found.tables())


def forget(
    task: Annotated[list[str] | None, typer.Option(help="This task.")] = None,
    id: Annotated[list[int] | None, typer.Option(help="This memory, by the id that search shows.")] = None,
    principal: Annotated[str | None, typer.Option(help="All of this principal's, in every role.")] = None,
    source: Annotated[str | None, typer.Option(help="A document, a named source or a host.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would go.")] = False,
    reason: Reason = "",
    by: By = None,
    as_json: AsJson = False,
) -> None:
    """Erase tasks and memories for good, with all that was made of them."""
    try:
        team = acc.connect(attach=not dry_run)
    except NotRunning:
        team = acc.connect(attach=False)
    with team:
        found = team.forget(
            task=task or (), ids=id or (), principal=principal, source=source, reason=reason, by=by, dry_run=dry_run
        )
    if as_json:
        say_json(found)
    else:
        counts = (
            f"{len(found.tasks)} tasks, {len(found.derived)} that repeat them and {len(found.memories)} other memories"
        )
        say(f"{'Would forget' if dry_run else 'Forgot'} {counts}.")
        say(
            "\n".join([*found.tasks, *found.derived] if dry_run else found.derived),
            end="\n" * bool(found.derived or dry_run),
        )
    if not (found.tasks or found.memories or found.still_open):
        note("Nothing matched. `acc memory search` shows ids and sources.")
    if found.only_saw:
        note(f"{len(found.only_saw)} more tasks saw it without repeating it, and are kept. --json lists them.")
    if found.still_open:
        note(f"Still open, and kept: {', '.join(found.still_open)}. Cancel them, and run this again.")
        raise typer.Exit(1)


def rebuild() -> None:
    """Build the index afresh from the journal, with the store and embedder that are now configured."""
    with acc.start(rebuild_index=True) as team:
        team.index_memory()
    say("The index is rebuilt.")


def feedback(
    task_id: Annotated[str | None, typer.Argument(metavar="TASK")] = None,
    output: Annotated[str | None, typer.Option(help="The right answer.")] = None,
    good: Annotated[bool | None, typer.Option("--good/--bad", help="Whether its answer was right.")] = None,
    comment: Annotated[str, typer.Option(help="What the role should know.")] = "",
    file: Annotated[Path | None, typer.Option(help="Many: rows with task_id, and feedback or good.")] = None,
    by: By = None,
) -> None:
    """Say whether an answer was right, or what it should have been."""
    from acc_ray.client.feedback import in_file

    if (task_id is None) == (file is None):
        raise BadInput("Give either a task's id or --file.")
    given = [*in_file(file)] if file else [{"task_id": task_id, "output": output, "good": good, "comment": comment}]
    stored = acc.connect(attach=False).feedback(given, by=by)
    say(
        f"Stored feedback on {stored} tasks."
        + (f" {len(given) - stored} had it already." if stored < len(given) else "")
    )


def _running() -> "acc.Collective":
    try:
        return acc.connect()
    except (NotRunning, NotFound):
        return acc.start()
